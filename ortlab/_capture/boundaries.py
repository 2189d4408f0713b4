"""Calls at which tracing stops and capture steps in: custom autograd Functions, checkpoints and recurrent layers.

A handler runs in place of a function, and is given that function and its arguments.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

from cachetools import LRUCache
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from ortlab._base import interrupts
from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import autograd, dispatch, frames, modules
from ortlab._engine.call_log import PythonOpCall
from ortlab._engine.op_log import Detail, Meter, run_timed
from ortlab._engine.stopwatch import Lap

from .recorder import GapRecorder, begin_python_op, end_python_op, read_context
from .sources import user_line
from .tracer import TracedCall, run_plain, running
from .transitions import CHECKPOINT_RERUN

_RECURRENT_REASON = "PyTorch's recurrent layers are several times faster than ONNX Runtime's"


def handler_for(code: CodeType) -> frames.Handler | None:
    """None if the code is no boundary."""
    if code is modules.DYNAMO_DISABLED_CALL:
        return _call_hidden_function
    if any(code is recurrent for recurrent in modules.RECURRENT_CODES):
        return _run_recurrent
    found = autograd.find_function(code) if autograd.is_within_apply() else None
    if found is None:
        return None
    function, method = found
    return _set_up_context if method == "setup_context" else _PythonOp(function)


def _watched_call() -> tuple[TracedCall, GapRecorder]:
    call = running.call
    assert call is not None and call.recorder is not None  # a wrapper with a boundary has gaps, and is watched
    return call, call.recorder


class _PythonOp:
    """Runs the `forward` of a custom autograd Function as it is, and records it."""

    def __init__(self, function: type) -> None:
        # Subclasses share a forward, so this class serves only until a context tells the true one.
        self._function = weakref.ref(function)
        self._flops = LRUCache[Hashable, int](256)  # by the shapes of the arguments

    def __call__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, recorder = _watched_call()
        if not autograd.is_within_apply():  # a decorator's code also serves functions of other kinds
            return recorder.unwatched(call.run, forward, args, kwargs)
        function = autograd.function_of(args[0]) if args else None
        if function is CheckpointFunction:
            return recorder.unwatched(forward, args[0], _Checkpointed(call, args[1]), *args[2:])
        return recorder.unwatched(self._run_recorded, call, function, forward, args, kwargs)

    def _run_recorded(
        self, call: TracedCall, function: Any, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """`function` is None if `forward` takes no context, as in a Function with `setup_context`."""
        arguments = *(args[1:] if function else args), *kwargs.values()
        frame = modules.caller_frame()
        module = call.tracer.paths.running(frame)
        call_log = call.call_log
        event = begin_python_op(function or self._function() or Function, arguments, module, user_line(frame), call_log)
        with Lap(event.activity):
            # FLOPs are counted in the first call with these shapes. Later calls run at full speed, unless timed.
            if event.input_shapes in self._flops and Detail.TIMES not in call_log.detail:
                event.log.flops = self._flops[event.input_shapes]
                result = run_plain(forward, args, kwargs)
            else:
                result = Meter(event.log, call_log.detail).run(run_plain, forward, args, kwargs)
                self._flops[event.input_shapes] = event.log.flops
        end_python_op(event, tensors_in(result), call_log)
        if function:
            read_context(event, args[0], args[0].to_save, call_log)
        return result


def _set_up_context(setup_context: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call, recorder = _watched_call()
    result = recorder.unwatched(functools.partial(setup_context, *args, **kwargs))
    event = call.call_log.events[-1] if call.call_log.events else None
    if isinstance(event, PythonOpCall) and args and autograd.function_of(args[0]):
        read_context(event, args[0], args[0].to_save, call.call_log)
    return result


def _call_hidden_function(wrapper: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch hides many functions from Dynamo behind one wrapper. Of those, only `checkpoint` is a boundary."""
    if not args or not modules.hides_checkpoint(wrapper):
        return wrapper(*args, **kwargs)
    call, recorder = _watched_call()
    return recorder.unwatched(functools.partial(wrapper, _Checkpointed(call, args[0]), *args[1:], **kwargs))


class _Checkpointed:
    """A checkpoint's function. Its runs in backward go through the same traces, so they save the same tensors."""

    def __init__(self, call: TracedCall, function: Callable[..., Any]) -> None:
        self._tracer = call.tracer
        self._call_log = call.call_log
        self._first_call: TracedCall | None = call
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, self._first_call = self._first_call, None
        if call is not None:
            call.call_log.note_checkpoint(tensors_in(args))
            return call.run(self._function, args, kwargs)
        return interrupts.deferring(self._run_again, args, kwargs)

    def _run_again(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = TracedCall(self._tracer, self._call_log.rerun())
        paused = dispatch.pause_watchers()
        try:
            return call.run(self._function, args, kwargs)
        finally:  # a checkpoint stops its second run early, by an exception
            dispatch.resume_watchers(paused)
            call.causes = [CHECKPOINT_RERUN] if call.causes else []
            call.settle(succeeded=True)


def _run_recurrent(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The whole layer is listed as one operator in PyTorch."""
    call, recorder = _watched_call()
    layer, sequence = args[:2]
    frame = modules.caller_frame()
    name = layer.mode.lower()
    recorder.refuse_if_strict(name, _RECURRENT_REASON, frame)
    weights = [weight for group in layer.all_weights for weight in group]
    event = recorder.describe(name, _RECURRENT_REASON, frame, (args[1:], weights))
    first_node = autograd.next_node_number()
    with Lap(event.activity):
        result = recorder.unwatched(run_timed, event.log, call.call_log.detail, forward, args, kwargs)
    rows = tensors_in(sequence)[0].shape[:-1].numel()
    event.log.flops = 2 * rows * sum(each.numel() for each in weights if each.dim() == 2)
    recorder.add(event, call.call_log, frame, result, first_node)
    return result
