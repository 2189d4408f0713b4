"""Calls at which tracing stops and capture steps in: custom autograd Functions, checkpoints and recurrent layers.

A handler runs in place of a function, and is given that function and its arguments.
"""

import dataclasses
import functools
import reprlib
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from ortlab._base import interrupts
from ortlab._base.torch_internals import dispatch, frames, functions, modules
from ortlab._engine.recording import PythonOpCall, Recording
from ortlab._step.step import PythonOpInfo, TensorInfo

from .calls import Call, current, run_plain
from .loose import LooseOps, tensor_info, tensors_in
from .sources import user_line
from .state import State

_RECURRENT_CODES = [kind.forward.__code__ for kind in (nn.RNN, nn.LSTM, nn.GRU)]
_RECURRENT_REASON = "PyTorch's recurrent layers are several times faster than ONNX Runtime's"
TORCH_CODES = [*_RECURRENT_CODES, modules.DYNAMO_DISABLED_CALL, modules.RUN_BACKWARD]


def handler_for(code: CodeType) -> frames.Handler | None:
    if code is modules.DYNAMO_DISABLED_CALL:
        return _call_hidden_function
    if any(code is recurrent for recurrent in _RECURRENT_CODES):
        return _run_recurrent
    found = functions.find_function(code) if functions.is_within_apply() else None
    if found is None:
        return None
    function, method = found
    return _set_up_context if method == "setup_context" else _PythonOp(function.__name__)


def _watched_call() -> tuple[Call, LooseOps]:
    call = current.call
    assert call is not None and call.loose is not None  # a wrapper with a boundary has gaps, and is watched
    return call, call.loose


class _PythonOp:
    """Runs the `forward` of a custom autograd Function as it is, and records it."""

    def __init__(self, name: str) -> None:
        self._name = name  # until a context tells which class it is, for subclasses share a forward
        self._flops: functools._lru_cache_wrapper[list[int]] = functools.lru_cache(256)(lambda shapes: [])

    def __call__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, loose = _watched_call()
        if not functions.is_within_apply():  # a decorator's code also serves functions of other kinds
            return loose.unwatched(call.run, forward, args, kwargs)
        function = functions.function_of(args[0]) if args else None
        if function is CheckpointFunction:
            return loose.unwatched(forward, args[0], _Checkpointed(call, args[1]), *args[2:])
        arguments = (*args[1 if function else 0 :], *kwargs.values())
        operands = tensors_in(arguments)
        inputs, ports = tuple(map(tensor_info, operands)), tuple(map(call.recording.port_of, operands))
        result, flops = loose.unwatched(self._run_counting, inputs, forward, args, kwargs)

        results, frame = tensors_in(result), modules.caller_frame()
        outputs = tuple(map(tensor_info, results))
        bytes_in, bytes_out = (sum(each.nbytes for each in side) for side in (inputs, outputs))
        event = PythonOpCall(
            name=self._name,
            module=call.state.tracer.paths.running(frame),
            source=user_line(frame),
            info=PythonOpInfo(self._name, tuple(map(_describe, arguments)), (), bytes_in, bytes_out),
            outputs=outputs,
            differentiable=False,
            stashed_bytes=0,
            inputs=ports,
            flops=flops,
        )
        if function:
            _read_context(event, args[0])
        call.recording.add(event, tuple(results))
        return result

    def _run_counting(self, shapes: object, forward: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, int]:
        """FLOPs are counted in the first call with these shapes; later calls run at full speed."""
        known = self._flops(shapes)
        if not known:
            result, flops = dispatch.run_counting_flops(run_plain, (forward, args, kwargs), {})
            known.append(flops)
            return result, flops
        return run_plain(forward, args, kwargs), known[0]


def _set_up_context(setup_context: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call, loose = _watched_call()
    result = loose.unwatched(functools.partial(setup_context, *args, **kwargs))
    event = call.recording.events[-1] if call.recording.events else None
    if isinstance(event, PythonOpCall) and args:
        _read_context(event, args[0])
    return result


def _read_context(event: PythonOpCall, context: Any) -> None:
    if function := functions.function_of(context):
        event.name, event.differentiable = function.__name__, functions.has_backward(context)
        saved = tensors_in(functions.saved_so_far(context)) if event.differentiable else []
        event.stashed_bytes = sum(tensor_info(each).nbytes for each in saved if not isinstance(each, nn.Parameter))
        qualified_name = f"{function.__module__}.{function.__qualname__}"
        event.info = dataclasses.replace(
            event.info, qualified_name=qualified_name, saved=tuple(map(tensor_info, saved))
        )


def _describe(argument: Any) -> TensorInfo | str:
    if isinstance(argument, torch.Tensor):
        return tensor_info(argument)
    if isinstance(argument, nn.Module) or tensors_in(argument):  # printing these is slow, and reads their values
        return f"<{type(argument).__name__}>"
    return reprlib.repr(argument)


def _call_hidden_function(wrapper: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args or not modules.hides_checkpoint(wrapper):
        return wrapper(*args, **kwargs)
    call, loose = _watched_call()
    return loose.unwatched(functools.partial(wrapper, _Checkpointed(call, args[0]), *args[1:], **kwargs))


class _Checkpointed:
    """A checkpoint's function. Its runs in backward go through the same traces, so they save the same tensors."""

    def __init__(self, call: Call, function: Callable[..., Any]) -> None:
        self._state: State = call.state
        self._recording: Recording = call.recording
        self._first_call: Call | None = call
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, self._first_call = self._first_call, None
        if call is not None:
            return call.run(self._function, args, kwargs)
        return interrupts.deferring(self._run_again, args, kwargs)

    def _run_again(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(self._state, self._recording.rerun())
        try:
            return call.run(self._function, args, kwargs)
        finally:  # a checkpoint stops its second run early, by an exception
            call.causes = ["a checkpoint ran its function again, with gradients"] if call.causes else []
            call.settle(succeeded=True)


def _run_recurrent(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (_, loose), (layer, sequence, *_) = _watched_call(), args
    frame, name = modules.caller_frame(), layer.mode.lower()
    loose.refuse_if_strict(name, _RECURRENT_REASON, frame)
    result = loose.unwatched(forward, *args)
    weights = [weight for group in layer.all_weights for weight in group]
    flops = 2 * tensors_in(sequence)[0].shape[:-1].numel() * sum(each.numel() for each in weights if each.dim() == 2)
    loose.record(name, _RECURRENT_REASON, frame, (args, weights), result, flops)
    return result
