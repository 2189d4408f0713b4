"""Runs the steps of a program that PyTorch is to run, and notes what they save for backward."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ortlab._base.torch_internals import autograd
from ortlab._base.torch_internals.tracing import has_saved_tensor_hooks
from ortlab._engine.pieces import PieceLog, Saved, saved_in
from ortlab._engine.recording import Recording, Watching
from ortlab._ir.dims import Bindings, evaluate
from ortlab._ir.fragment import Fragment, Slot, leaves, tensor_info

_MOST_KNOWN = 4096


class Logbook:
    """Looking into autograd's nodes takes longer than a small operator, so equal runs share the first one's logs.

    In these logs, a buffer that other steps can see is a Slot: an index into the step's operands and then its result.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[PieceLog, ...]] = {}

    def run_operator(
        self, key: Hashable, run: Callable[[], Any], operands: Callable[[], Sequence[Any]], recording: Recording
    ) -> tuple[Any, PieceLog]:
        """Runs with an equal `key`, other than None, save the same."""
        if known := self._find(key, recording):
            return run(), known[0]
        first_node = autograd.next_node_number()
        result = run()
        logs = [_log(first_node, result, recording)]
        return result, self._keep(key, logs, [*operands(), result], recording)[0]

    def run_fragment(
        self,
        key: Hashable,
        fragment: Fragment,
        inputs: Sequence[torch.Tensor],
        bindings: Bindings,
        recording: Recording,
    ) -> tuple[torch.Tensor, tuple[PieceLog, ...]]:
        """With a log for each of its calls."""
        if known := self._find(key, recording):
            return fragment.run(inputs, bindings), known
        logs, first_node = [], autograd.next_node_number()
        with torch.autocast("cpu", enabled=False):  # its conversions are among the calls already
            for result in fragment.steps(inputs, lambda size: evaluate(size, bindings)):
                logs.append(_log(first_node, result, recording))
                first_node = autograd.next_node_number()
        result = result.contiguous()
        return result, self._keep(key, logs, [*inputs, result], recording)

    def _find(self, key: Hashable, recording: Recording) -> tuple[PieceLog, ...] | None:
        return self._known.get((key, has_saved_tensor_hooks())) if recording.watching is Watching.NOTHING else None

    def _keep(
        self, key: Hashable, logs: list[PieceLog], visible: Sequence[Any], recording: Recording
    ) -> tuple[PieceLog, ...]:
        tensors = ((at, each) for at, each in enumerate(visible) if isinstance(each, torch.Tensor))
        slots: dict[Hashable, Slot] = {autograd.memory_of(tensor)[0]: Slot(at) for at, tensor in tensors}
        for log in logs:
            log.saved = _renamed(log.saved, slots)
        if key is not None and recording.watching is Watching.NOTHING:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[key, has_saved_tensor_hooks()] = tuple(logs)
        return tuple(logs)


def _renamed(saved: Saved, slots: dict[Hashable, Slot]) -> Saved:
    return tuple((slots.get(buffer, buffer), size) for buffer, size in saved)


def _log(first_node: int, result: Any, recording: Recording) -> PieceLog:
    results = leaves(result, torch.Tensor)
    nodes = autograd.nodes_since(first_node, results)
    log = PieceLog(bool(nodes), tuple(map(tensor_info, results)), saved_in(nodes))
    log.follow(nodes, results, recording)
    return log
