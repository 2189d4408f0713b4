"""Records code that runs as plain PyTorch, with nothing traced: a call that has to, or a cell around the calls."""

import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import autograd, dispatch, functions
from ortlab._base.torch_internals.checkpoints import running_checkpoint
from ortlab._engine.call_log import CallLog, PythonOpCall
from ortlab._engine.origins import ModulePaths

from .operators import OperatorLog
from .python_ops import begin_python_op, end_python_op, read_context
from .sources import user_line


@dataclass
class _RunningFunction:
    """A custom Function whose forward is running. In plain code, only the operators that run within it reveal it."""

    frame: FrameType
    event: PythonOpCall
    call_log: CallLog
    made: list[weakref.ref[torch.Tensor]] = field(default_factory=list)


class PlainCode(OperatorLog):
    """Lists the operators that untraced code runs in forward, or in the second run of a checkpoint.

    Those of backward are reported by the pieces that they belong to.
    """

    def __init__(self, owner: Any = None) -> None:
        super().__init__(owner)
        self._outer_pass = autograd.running_pass()
        self._function: _RunningFunction | None = None
        self._rerun: tuple[object, CallLog] | None = None

    def current_call_log(self) -> CallLog | None:
        raise NotImplementedError

    def call_log_for(self, frame: FrameType) -> CallLog | None:
        call_log = self.current_call_log()
        if call_log is None or autograd.is_seeding_backward(frame):
            return None
        if autograd.running_pass() == self._outer_pass:
            return call_log
        if (checkpoint := running_checkpoint()) is None:
            return None
        key = id(checkpoint), autograd.running_pass()
        if self._rerun is None or self._rerun[0] != key:
            self._rerun = key, call_log.rerun()
        return self._rerun[1]

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_forward = autograd.running_pass() == self._outer_pass
        found = functions.running_forward(dispatch.operator_frame()) if is_forward else None
        if found is None or (call_log := self.current_call_log()) is None:
            return super().observe(operator, args, kwargs)
        frame, function, arguments = found
        if self._function is None or self._function.frame is not frame:
            self.finish_latest()
            event = begin_python_op(function, arguments, self.module_at(frame), user_line(frame.f_back), call_log)
            self._function = _RunningFunction(frame, event, call_log)
        result = operator(*args, **kwargs)
        self._function.event.flops += dispatch.operator_flops(operator, args, result)
        self._function.made += map(weakref.ref, tensors_in(result))
        return result

    def finish_latest(self) -> None:
        """A Function's results are what it made and gave its own node to or, without gradients, what it made last."""
        super().finish_latest()
        running, self._function = self._function, None
        if running:
            alive = {id(tensor): tensor for each in running.made if (tensor := each()) is not None}
            results = [each for each in alive.values() if functions.function_of(each.grad_fn)]
            end_python_op(running.event, results or list(alive.values())[-1:], running.call_log)
            if results:
                context = results[0].grad_fn
                read_context(running.event, context, autograd.saved_by(context), running.call_log)


class PlainCall(PlainCode):
    """Lists the operators of one call of a wrapped model that must run in PyTorch, all with the same reason."""

    def __init__(self, call_log: CallLog, paths: ModulePaths, reason: str) -> None:
        super().__init__()
        self._call_log, self._paths, self._reason = call_log, paths, reason

    def current_call_log(self) -> CallLog:
        return self._call_log

    def module_at(self, frame: FrameType) -> str:
        return self._paths.running(frame)

    def reason_at(self, name: str, frame: FrameType) -> str:
        return self._reason
