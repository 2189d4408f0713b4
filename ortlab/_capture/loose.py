"""Records the operators that run outside every traced graph."""

import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ortlab._base import interrupts
from ortlab._base.errors import StrictError
from ortlab._base.torch_internals import dispatch, frames, modules
from ortlab._engine.recording import LooseOp, Recording
from ortlab._step.step import TensorInfo

from .sources import user_line
from .state import State

_BOOKKEEPING = {"detach", "detach_", "alias", "lift_fresh", "is_same_size", "dim", "numel", "size", "stride"}
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # their schemas do not say so
_UNTRACED = "it runs in Python code that cannot be traced"


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def holds_nested_tensor(value: Any, depth: int = 4) -> bool:
    """Dynamo would give up for good on each function that is given one."""
    if isinstance(value, torch.Tensor):
        return value.is_nested
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return depth > 0 and any(holds_nested_tensor(item, depth - 1) for item in items)  # a dict may hold itself


def tensor_info(tensor: torch.Tensor) -> TensorInfo:
    shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
    return TensorInfo(shape, str(tensor.dtype).removeprefix("torch."), tensor.element_size())


class LooseOps:
    """Watching costs tens of microseconds an operator, so it is done only for models whose traces have gaps."""

    def __init__(self, state: State, recording: Recording) -> None:
        self._state = state
        self._recording = recording
        self.watcher = dispatch.Watcher(functools.partial(LooseOps._observe, weakref.proxy(self)))

    def open(self) -> None:
        frames.oldest_first.hold(self, True)
        self.watcher.start()

    def close(self) -> None:
        self.watcher.stop()
        frames.oldest_first.hold(self, False)

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        paused = self.watcher.stop()
        try:
            return function(*args)
        finally:
            if paused:
                self.watcher.start()

    def refuse_if_strict(self, name: str, reason: str, frame: FrameType) -> None:
        if self._state.engine.options.strict:
            module = self._state.tracer.paths.running(frame) or type(self._state.model).__name__
            raise StrictError(f"{name} in {module} ({user_line(frame)}) would stay in PyTorch: {reason}")

    def record(self, name: str, reason: str, frame: FrameType, inputs: Any, result: Any, flops: int) -> None:
        recording, operands, outputs = self._recording, tensors_in(inputs), tensors_in(result)
        differentiable = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        event = LooseOp(
            name=name,
            module=self._state.tracer.paths.running(frame),
            source=user_line(frame),
            reason=reason,
            outputs=tuple(map(tensor_info, outputs)),
            differentiable=differentiable and any(out.is_floating_point() or out.is_complex() for out in outputs),
            inputs=tuple(map(recording.port_of, operands)),
            flops=flops,
        )
        recording.add(event, tuple(outputs))

    def _observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        interrupts.raise_if_pending()
        name = dispatch.operator_name(operator)
        is_view = operator.is_view or name in _VIEWS
        if name in _BOOKKEEPING or operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        if is_view and self._recording.port_of(args[0]) is None:  # other views link the events of the step
            return operator(*args, **kwargs)
        frame = modules.caller_frame()
        if name == "item" and modules.is_guard(frame.f_back):
            return operator(*args, **kwargs)
        reason = "" if is_view else self._reason(frame)
        if not is_view:
            self.refuse_if_strict(name, reason, frame)
        result = operator(*args, **kwargs)
        flops = dispatch.operator_flops(operator, args, kwargs, result)
        self.record(name, reason, frame, (args, tuple(kwargs.values())), result, flops)
        self._state.tracer.has_gaps = True
        if holds_nested_tensor(result):
            frames.set_cache(frames.EMPTY_CACHE)  # for the rest of this call
        return result

    def _reason(self, frame: FrameType | None) -> str:
        if frames.get_cache() == frames.EMPTY_CACHE:
            return "nothing is traced once a call has made a nested tensor"
        reasons = self._state.tracer.reasons
        while frame is not None:
            if frame.f_code is modules.RUN_BACKWARD:
                return "it is part of a backward pass that the forward pass starts"
            if reason := reasons.get(id(frame.f_code)):
                return reason
            frame = frame.f_back
        return _UNTRACED
