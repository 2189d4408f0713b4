"""Calls at which tracing stops and capture steps in: custom autograd Functions, checkpoints and recurrent layers.

A handler runs in place of a torch function, and is given that function's variables by name.
"""

import functools
import reprlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from .._model.step import PythonOpInfo, TensorInfo
from .._recording import PythonOpCall, Recording
from .._torch_internals import dispatch, modules
from .calls import Call, current
from .loose import tensor_info, tensors_in, user_line
from .state import State

_REMEMBERED_FLOP_COUNTS = 256
_RECURRENT = "PyTorch's recurrent layers are several times faster than ONNX Runtime's"
_flop_counts: dict[tuple[Any, ...], int] = {}


def _outside_the_watch(handler: Callable[[Call, dict[str, Any]], Any]) -> Callable[[dict[str, Any]], Any]:
    def handle(variables: dict[str, Any]) -> Any:
        call = current.call
        assert call is not None and call.loose is not None
        watcher = call.loose.watcher
        paused = watcher.stop()
        try:
            return handler(call, variables)
        finally:
            if paused:
                watcher.start()

    return handle


def _apply_function(call: Call, variables: dict[str, Any]) -> Any:
    function, args, kwargs = variables["cls"], variables["args"], variables["kwargs"]
    if function is CheckpointFunction:
        return modules.FUNCTION_APPLY(function, _Checkpointed(call, args[0]), *args[1:])
    if dispatch.foreign_state():
        return modules.FUNCTION_APPLY(function, *args, **kwargs)
    arguments = (*args, *kwargs.values())
    operands, recording = tensors_in(arguments), call.recording
    inputs, ports = tuple(map(tensor_info, operands)), tuple(map(recording.port_of, operands))
    result, flops = _run_counting(function, args, kwargs, inputs)

    results = tensors_in(result)
    outputs = tuple(map(tensor_info, results))
    differentiable = next((output for output in results if output.grad_fn is not None), None)
    saved = tensors_in(dispatch.saved_tensors(differentiable)) if differentiable is not None else []
    info = PythonOpInfo(
        qualified_name=f"{function.__module__}.{function.__qualname__}",
        arguments=tuple(map(_describe, arguments)),
        saved=tuple(map(tensor_info, saved)),
        bytes_in=sum(each.nbytes for each in inputs),
        bytes_out=sum(each.nbytes for each in outputs),
    )
    frame = modules.caller_frame()
    event = PythonOpCall(
        name=function.__name__,
        module=call.state.tracer.paths.running(frame),
        source=user_line(frame),
        info=info,
        outputs=outputs,
        differentiable=differentiable is not None,
        stashed_bytes=sum(tensor_info(each).nbytes for each in saved if not isinstance(each, nn.Parameter)),
        inputs=ports,
        flops=flops,
    )
    recording.add(event, tuple(results))
    return result


def _run_counting(function: type, args: Any, kwargs: Any, inputs: tuple[TensorInfo, ...]) -> tuple[Any, int]:
    """FLOPs are counted in the first call with these shapes; later calls run at full speed."""
    key = function.__qualname__, id(function), inputs
    flops = _flop_counts.get(key)
    if flops is not None:
        return modules.FUNCTION_APPLY(function, *args, **kwargs), flops
    counts: list[int] = []

    def count(operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        counts.append(dispatch.operator_flops(operator, args, kwargs, result))
        return result

    counter = dispatch.Watcher(count)
    try:
        counter.start()
        result = modules.FUNCTION_APPLY(function, *args, **kwargs)
    finally:
        counter.stop()
    if len(_flop_counts) >= _REMEMBERED_FLOP_COUNTS:
        _flop_counts.clear()
    return result, _flop_counts.setdefault(key, sum(counts))


def _describe(argument: Any) -> TensorInfo | str:
    if isinstance(argument, torch.Tensor):
        return tensor_info(argument)
    if isinstance(argument, nn.Module) or tensors_in(argument):  # printing these is slow, and reads their values
        return f"<{type(argument).__name__}>"
    return reprlib.repr(argument)


def _call_hidden_function(call: Call, variables: dict[str, Any]) -> Any:
    function, args, kwargs = variables["fn"], variables["args"], variables["kwargs"]
    if function is modules.CHECKPOINT and args:
        args = _Checkpointed(call, args[0]), *args[1:]
    return function(*args, **kwargs)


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
        call = Call(self._state, self._recording.rerun())
        try:
            return call.run(self._function, args, kwargs)
        finally:  # a checkpoint stops its second run early, by an exception
            call.causes = ["a checkpoint ran its function again, with gradients"] if call.causes else []
            call.settle(succeeded=True)


def _run_recurrent(forward: Callable[..., Any], call: Call, variables: dict[str, Any]) -> Any:
    layer, sequence, hidden = variables["self"], variables["input"], variables["hx"]
    frame, name = modules.caller_frame(), layer.mode.lower()
    assert call.loose is not None
    call.loose.refuse_if_strict(name, _RECURRENT, frame)
    result = forward(layer, sequence, hidden)
    steps = tensors_in(sequence)[0].shape[:-1].numel()
    weights = [weight for group in layer.all_weights for weight in group]
    flops = 2 * steps * sum(weight.numel() for weight in weights if weight.dim() == 2)
    call.loose.record(name, _RECURRENT, frame, (sequence, hidden, weights), result, flops)
    return result


_REDIRECTED: list[tuple[Any, Callable[[Call, dict[str, Any]], Any]]] = [
    (modules.FUNCTION_APPLY.__code__, _apply_function),
    (modules.DYNAMO_DISABLED_CALL, _call_hidden_function),
    *((kind.forward.__code__, functools.partial(_run_recurrent, kind.forward)) for kind in (nn.RNN, nn.LSTM, nn.GRU)),
]
HANDLERS = {id(code): _outside_the_watch(handler) for code, handler in _REDIRECTED}
CODES = [code for code, _ in _REDIRECTED] + [modules.RUN_BACKWARD]
