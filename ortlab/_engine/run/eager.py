"""Runs the steps of a program that PyTorch is to run, and notes what they save for backward."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from cachetools import FIFOCache

from ortlab._base.nested import leaves
from ortlab._base.torch_internals import autograd
from ortlab._engine.call_log import CallLog
from ortlab._engine.op_log import Detail, Meter, OpLog, Saved, buffers_of, saved_in
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import Fragment, Slot, tensor_info

_MOST_KNOWN = 4096


class EagerRunner:
    """Looking into autograd's nodes takes longer than a small operator, so equal runs share the first one's logs.

    In these logs, a buffer that other steps can see is a Slot: an index into the step's operands and then its result.
    """

    def __init__(self) -> None:
        self._known = FIFOCache[Hashable, tuple[OpLog, ...]](_MOST_KNOWN)

    def run_operator(
        self, key: Hashable, run: Callable[[], Any], operands: Sequence[Any], call_log: CallLog
    ) -> tuple[Any, OpLog]:
        """Runs with an equal `key`, other than None, save the same."""
        if known := self._find(key, call_log):
            return run(), known[0]
        result, log = _run_logged(run, call_log)
        return result, self._keep(key, [log], [*operands, result], call_log)[0]

    def run_fragment(
        self,
        key: Hashable,
        fragment: Fragment,
        inputs: Sequence[torch.Tensor],
        bindings: Bindings,
        call_log: CallLog,
    ) -> tuple[torch.Tensor, tuple[OpLog, ...]]:
        """With a log for each of its calls."""
        if known := self._find(key, call_log):
            return fragment.run(inputs, bindings), known
        logs = []
        steps = fragment.steps(inputs, bindings)
        with torch.autocast(fragment.device.type, enabled=False):  # its conversions are among the calls already
            for _ in fragment.calls:
                result, log = _run_logged(steps.__next__, call_log)
                logs.append(log)
        result = result.contiguous()
        return result, self._keep(key, logs, [*inputs, result], call_log)

    def _find(self, key: Hashable, call_log: CallLog) -> tuple[OpLog, ...] | None:
        return self._known.get((key, _hides_saves(call_log))) if call_log.detail is Detail.NOTHING else None

    def _keep(self, key: Hashable, logs: list[OpLog], visible: Sequence[Any], call_log: CallLog) -> tuple[OpLog, ...]:
        tensors = ((at, each) for at, each in enumerate(visible) if isinstance(each, torch.Tensor))
        slots: dict[Hashable, Slot] = {autograd.memory_of(tensor)[0]: Slot(at) for at, tensor in tensors}
        for log in logs:
            log.saved = _renamed(log.saved, slots)
            log.products = _renamed(log.products, slots)
        if key is not None and call_log.detail is Detail.NOTHING:
            self._known[key, _hides_saves(call_log)] = tuple(logs)
        return tuple(logs)


def _renamed(saved: Saved, slots: dict[Hashable, Slot]) -> Saved:
    return tuple((slots.get(buffer, buffer), size) for buffer, size in saved)


def _hides_saves(call_log: CallLog) -> bool:
    """Under a checkpoint of ortlab's own, a log still says what would be saved without it."""
    return autograd.saved_tensor_hooks() is not None and not call_log.recompute.is_checkpointing


def _run_logged(run: Callable[[], Any], call_log: CallLog) -> tuple[Any, OpLog]:
    first_node = autograd.next_node_number()
    dropped: list[torch.Tensor] = []
    log = OpLog()
    with autograd.noting_saves(dropped) if call_log.recompute.is_checkpointing else contextlib.nullcontext():
        result = Meter(log, call_log.detail).run(run)
    results = leaves(result, torch.Tensor)
    nodes = autograd.nodes_behind(results, first_node)
    log.shapes = tuple(map(tensor_info, results))
    log.saved = saved_in(nodes) + buffers_of(dropped)
    call_log.follow(log, nodes, results)
    return result, log
