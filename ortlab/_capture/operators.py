"""Records each operator that PyTorch runs where no trace shows it."""

import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch

from ortlab._base import interrupts
from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import autograd, dispatch, modules
from ortlab._engine.call_log import DETACH, CallLog, EagerOp, port_of
from ortlab._engine.op_log import Detail, nonfinite_kind, saved_in
from ortlab._ir.fragment import tensor_info

from .sources import user_line

_BOOKKEEPING = {"detach", "detach_", "alias", "lift_fresh", "is_same_size", "dim", "numel", "size", "stride"}
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # their schemas do not say so


class _Unfinished(NamedTuple):
    """The latest operator. A watcher sees it run before autograd has attached a node to its results."""

    event: EagerOp
    results: list[torch.Tensor]
    first_node: int
    call_log: CallLog
    module: torch.nn.Module | None


class OperatorLog:
    """A watcher that turns operators into events. A subclass says where they go, and why they are not in ORT.

    Watching costs tens of microseconds an operator.
    """

    def __init__(self, owner: Any = None) -> None:
        self.watcher = dispatch.Watcher(functools.partial(type(self).observe, weakref.proxy(self)), owner)
        self._unfinished: _Unfinished | None = None

    def call_log_for(self, frame: FrameType) -> CallLog | None:
        """None for an operator that is not to be listed."""
        raise NotImplementedError

    def module_at(self, frame: FrameType) -> str:
        raise NotImplementedError

    def reason_at(self, name: str, frame: FrameType) -> str:
        raise NotImplementedError

    def open(self) -> None:
        self.watcher.start()

    def close(self) -> None:
        self.watcher.stop()
        self.finish_latest()

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        paused = self.watcher.stop()
        try:
            self.finish_latest()
            return function(*args)
        finally:
            if paused:
                self.watcher.start()

    def finish_latest(self) -> None:
        """Reads what autograd saved for the latest operator, and follows its nodes into backward."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            event, results, first_node, call_log, module = unfinished
            nodes = autograd.nodes_since(first_node, results)
            buffers = {autograd.memory_of(each)[0] for each in module.buffers(False)} if module and nodes else ()
            event.log.differentiable = bool(nodes)
            event.log.saved = tuple(each for each in saved_in(nodes) if each[0] not in buffers)
            has_values = "empty" not in event.name  # what `empty_like` and its kin give is not worth measuring
            call_log.follow(event.log, nodes, results if has_values else [])

    def add(self, event: EagerOp, call_log: CallLog, frame: FrameType, result: Any, first_node: int) -> None:
        """`first_node` is the number of the first autograd node that can be this operator's."""
        results = tensors_in(result)
        event.outputs = tuple(map(tensor_info, results))
        call_log.add(event, results)
        if event.reason:
            self._unfinished = _Unfinished(event, results, first_node, call_log, modules.running_module(frame))

    def describe(self, name: str, reason: str, frame: FrameType, arguments: Any) -> EagerOp:
        operands = tensors_in(arguments)
        ports, shapes = tuple(map(port_of, operands)), tuple(map(tensor_info, operands))
        return EagerOp(name, self.module_at(frame), user_line(frame), reason, shapes, ports=ports)

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        interrupts.raise_if_pending()
        name, frame = dispatch.operator_name(operator), dispatch.operator_frame()
        if name == DETACH:
            return self._observe_detach(operator, args[0], frame)
        if name in _BOOKKEEPING or operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        self.finish_latest()
        is_view = operator.is_view or name in _VIEWS
        if is_view and port_of(args[0]) is None:  # other views link the events of the step
            return operator(*args, **kwargs)
        if (name == "item" and modules.is_guard(frame)) or (call_log := self.call_log_for(frame)) is None:
            return operator(*args, **kwargs)
        event = self.describe(name, "" if is_view else self.reason_at(name, frame), frame, (args, kwargs))
        is_in_place = name.endswith("_")
        if Detail.VALUES in call_log.detail and event.reason and not is_in_place:
            from_outside = (each for each in tensors_in((args, kwargs)) if port_of(each) is None)
            event.given_nonfinite = next(filter(None, map(nonfinite_kind, from_outside)), "")
        first_node = autograd.next_node_number()
        if _has_made_node(args, kwargs):
            first_node -= 1
        try:
            result = operator(*args, **kwargs)
        except Exception as error:
            event.reason = f"it raised {type(error).__name__}"
            call_log.add(event, ())
            raise
        written = 0 if is_view else sum(each.numel() for each in tensors_in(result)[:1])
        event.flops = dispatch.operator_flops(operator, args, result) or written
        self.add(event, call_log, frame, args[0] if result is None and is_in_place else result, first_node)
        return result

    def _observe_detach(self, operator: dispatch.Operator, tensor: torch.Tensor, frame: FrameType) -> torch.Tensor:
        """Autograd also detaches each result that it saves. Nothing reads those, and so they are never drawn."""
        result = operator(tensor)
        call_log = self.call_log_for(frame) if port_of(tensor) else None
        if call_log and call_log.detail is not Detail.NOTHING:
            self.add(self.describe(DETACH, "", frame, tensor), call_log, frame, result, 0)
        return result


def _has_made_node(args: Any, kwargs: Any) -> bool:
    """Autograd makes an operator's node just before it runs the operator."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in((args, kwargs)))
