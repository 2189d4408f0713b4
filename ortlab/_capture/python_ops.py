"""The event of one call of a custom autograd Function, wherever it is met."""

import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import Function

from ortlab._base.nested import map_tensors, tensors_in
from ortlab._base.torch_internals import functions
from ortlab._base.torch_internals.checkpoints import running_checkpoint
from ortlab._engine.call_log import CallLog, PythonOpCall, port_of
from ortlab._engine.op_log import Detail, buffers_of
from ortlab._ir.fragment import tensor_info
from ortlab._step.step import TensorInfo


def begin_python_op(
    function: type[Function], arguments: tuple[Any, ...], module: str, source: str, call_log: CallLog
) -> PythonOpCall:
    """Before its forward runs, which may write to the arguments."""
    operands = tensors_in(arguments)
    bytes_in = sum(tensor_info(each).nbytes for each in operands)
    event = PythonOpCall(function.__name__, module, source, function, tuple(map(_describe, arguments)), bytes_in)
    event.ports = tuple(map(port_of, operands))
    event.input_shapes = tuple(each for each in event.described if not isinstance(each, str))
    samples = call_log.samples
    is_checked = Detail.VALUES in call_log.detail and not function.__module__.startswith("torch.")
    if samples and is_checked and any(each.requires_grad for each in operands) and samples.admit(event):
        event.arguments = map_tensors(arguments, _copy)
    return event


def end_python_op(event: PythonOpCall, results: Sequence[torch.Tensor], call_log: CallLog) -> None:
    event.log.shapes = tuple(map(tensor_info, results))
    call_log.follow(event.log, [], results)
    call_log.add(event, results)


def read_context(event: PythonOpCall, context: Any, saved: Sequence[Any], call_log: CallLog) -> None:
    """The context is also the Function's node in autograd's graph."""
    if function := functions.function_of(context):
        event.function = function  # subclasses share a forward
        event.name = function.__name__
        if functions.has_backward(context):
            tensors = tensors_in(saved)
            event.log.saved = () if running_checkpoint() else buffers_of(tensors)
            event.saved = tuple(map(tensor_info, tensors))
            call_log.follow(event.log, [context], [])


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and not torch.is_inference_mode_enabled())


def _describe(argument: Any) -> TensorInfo | str:
    if isinstance(argument, torch.Tensor):
        return tensor_info(argument)
    if isinstance(argument, nn.Module) or tensors_in(argument):  # printing these is slow, and reads their values
        return f"<{type(argument).__name__}>"
    return reprlib.repr(argument)
