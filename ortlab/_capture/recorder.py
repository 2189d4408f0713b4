"""The recorder: a dispatch mode that logs each operator which PyTorch runs where no trace shows it.

It notes the operator's module, line, shapes, FLOPs and what it saves, and follows its autograd nodes into backward.
The log's `detail` says whether values and times are measured too. Recording costs tens of microseconds an operator.
"""

import reprlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import Function

from ortlab._base import interrupts
from ortlab._base.nested import holds_nested_tensor, map_tensors, tensors_in
from ortlab._base.torch_internals import autograd, dispatch, frames, modules
from ortlab._engine.call_log import DETACH, CallLog, EagerOp, Event, PythonOpCall, port_of
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import Detail, Meter, buffers_of, nonfinite_kind, run_timed, saved_in
from ortlab._engine.origins import ModulePaths
from ortlab._engine.stopwatch import Lap
from ortlab._ir.fragment import constants_in, tensor_info
from ortlab._step.step import TensorInfo

from .graph_breaks import Gaps
from .sources import user_line

_BOOKKEEPING = {"detach", "detach_", "alias", "lift_fresh", "is_same_size", "dim", "numel", "size", "stride"}
_ONE_HOT_PARTS = {"aminmax", "min", "max", "item", "zeros", "unsqueeze"}
_UNTRACED = "it runs in Python code that cannot be traced"


class _LatestOperator(NamedTuple):
    """A dispatch mode sees an operator run before autograd has attached a node to its results."""

    event: EagerOp
    results: list[torch.Tensor]
    first_node: int
    call_log: CallLog
    module: nn.Module | None

    def finish(self) -> None:
        log = self.event.log
        nodes = autograd.nodes_behind(self.results, self.first_node)
        buffers = {autograd.memory_of(each)[0] for each in self.module.buffers(False)} if self.module and nodes else ()
        log.saved = tuple(each for each in saved_in(nodes) if each[0] not in buffers)
        has_values = "empty" not in self.event.name  # what `empty_like` and its kin give is not worth measuring
        self.call_log.follow(log, nodes, self.results if has_values else [])


class _RunningFunction(NamedTuple):
    """A custom Function whose forward is running. In plain code, only the operators that run within it reveal it."""

    frame: FrameType
    event: PythonOpCall
    call_log: CallLog
    meter: Meter
    made: list[weakref.ref[torch.Tensor]]

    def observe(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        with Lap(self.event.activity):
            result = self.meter.observe(operator, args, kwargs)
        self.made.extend(map(weakref.ref, tensors_in(result)))
        return result

    def finish(self) -> None:
        """Its results are what it made and gave its own node to or, without gradients, what it made last."""
        alive = {id(tensor): tensor for each in self.made if (tensor := each()) is not None}
        results = [each for each in alive.values() if autograd.function_of(each.grad_fn)]
        end_python_op(self.event, results or list(alive.values())[-1:], self.call_log)
        if results:
            context = results[0].grad_fn
            read_context(self.event, context, autograd.saved_by(context), self.call_log)


class Recorder(dispatch.Watcher):
    """Lists the operators of forward, and of a checkpoint's second run. Those of backward count for their nodes.

    A subclass says which log they go into, how modules are named, and why an operator is not in ORT.
    """

    finds_functions = True

    def __init__(self) -> None:
        super().__init__()
        self._outer_pass = autograd.running_pass()
        self._unfinished: _LatestOperator | _RunningFunction | None = None
        self._rerun: tuple[object, CallLog] | None = None

    def current_log(self) -> CallLog | None:
        """None while nothing is to be listed."""
        raise NotImplementedError

    def module_at(self, frame: FrameType) -> str:
        raise NotImplementedError

    def reason_at(self, name: str, frame: FrameType) -> str:
        raise NotImplementedError

    def open(self) -> None:
        self.start()

    def close(self) -> None:
        self.stop()
        self.finish_latest()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            self.open()
            return function(*args)
        finally:
            self.close()

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        paused = self.stop()
        try:
            self.finish_latest()
            return function(*args)
        finally:
            if paused:
                self.start()

    @property
    def is_in_backward(self) -> bool:
        return autograd.running_pass() != self._outer_pass

    def log_for(self, frame: FrameType) -> CallLog | None:
        """None for an operator that is not to be listed."""
        call_log = self.current_log()
        if call_log is None or autograd.is_seeding_backward(frame):
            return None
        if not self.is_in_backward:
            return call_log
        if (checkpoint := autograd.running_checkpoint()) is None:
            return None
        key = id(checkpoint), autograd.running_pass()
        if self._rerun is None or self._rerun[0] != key:
            self._rerun = key, call_log.rerun()
        return self._rerun[1]

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        interrupts.raise_if_pending()
        frame = dispatch.operator_frame()
        if function := self._function_around(frame):
            return function.observe(operator, args, kwargs)
        name = dispatch.operator_name(operator)
        if name == DETACH:
            return self._observe_detach(operator, args[0], frame)
        if name in _BOOKKEEPING or operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        self.finish_latest()
        is_view = dispatch.makes_view(operator)
        if is_view and port_of(args[0]) is None:  # other views link the events of the step
            return operator(*args, **kwargs)
        if (name == "item" and modules.is_guard(frame)) or (call_log := self.log_for(frame)) is None:
            return operator(*args, **kwargs)
        event = self.describe(name, "" if is_view else self.reason_at(name, frame), frame, (args, kwargs))
        is_in_place = name.endswith("_")
        if Detail.VALUES in call_log.detail and event.reason:
            from_outside = (each for each in tensors_in((args, kwargs)) if port_of(each) is None)
            event.given_nonfinite = next(filter(None, map(nonfinite_kind, from_outside)), "")
        first_node = autograd.next_node_number()
        if has_made_node(args, kwargs):
            first_node -= 1
        try:
            with self.lap(event):
                result = run_timed(event.log, call_log.detail, operator, args, kwargs)
        except Exception as error:
            event.reason = f"it raised {type(error).__name__}"
            call_log.add(event, ())
            raise
        written = 0 if is_view else sum(each.numel() for each in tensors_in(result)[:1])
        event.log.flops = dispatch.operator_flops(operator, args, result) or written
        self.add(event, call_log, frame, args[0] if result is None and is_in_place else result, first_node)
        return result

    def lap(self, event: EagerOp) -> Lap:
        return Lap(event.activity)

    def describe(self, name: str, reason: str, frame: FrameType, arguments: Any) -> EagerOp:
        operands = tensors_in(arguments)
        event = EagerOp(name, self.module_at(frame), user_line(frame), reason, ports=tuple(map(port_of, operands)))
        event.input_shapes = tuple(map(tensor_info, operands))
        event.constants = constants_in(name, arguments) if reason else ()
        return event

    def add(self, event: EagerOp, call_log: CallLog, frame: FrameType, result: Any, first_node: int) -> None:
        """`first_node` is the number of the first autograd node that can be this operator's."""
        results = tensors_in(result)
        event.log.shapes = tuple(map(tensor_info, results))
        if event.name == "scatter_" and "one_hot" in frame.f_code.co_names:
            _join_one_hot(event, call_log.events)
        call_log.add(event, results)
        if event.reason:
            self._unfinished = _LatestOperator(event, results, first_node, call_log, modules.running_module(frame))

    def finish_latest(self) -> None:
        """Reads what autograd saved for the latest operator or Function, and follows its nodes into backward."""
        if unfinished := self._unfinished:
            self._unfinished = None
            unfinished.finish()

    def _observe_detach(self, operator: dispatch.Operator, tensor: torch.Tensor, frame: FrameType) -> torch.Tensor:
        """Autograd also detaches each result that it saves. Nothing reads those, and so they are never drawn."""
        result = operator(tensor)
        call_log = self.log_for(frame) if port_of(tensor) else None
        if call_log and call_log.detail:
            self.add(self.describe(DETACH, "", frame, tensor), call_log, frame, result, 0)
        return result

    def _function_around(self, frame: FrameType) -> _RunningFunction | None:
        """The custom Function in whose forward this frame is. It is listed as one, in place of its operators."""
        found = autograd.running_forward(frame) if self.finds_functions and not self.is_in_backward else None
        if found is None or (call_log := self.current_log()) is None:
            return None
        frame, function, arguments = found
        if not isinstance(self._unfinished, _RunningFunction) or self._unfinished.frame is not frame:
            self.finish_latest()
            event = begin_python_op(function, arguments, self.module_at(frame), user_line(frame.f_back), call_log)
            self._unfinished = _RunningFunction(frame, event, call_log, Meter(event.log, call_log.detail), [])
        return self._unfinished


class CallRecorder(Recorder):
    """For a call of a wrapped model that must run in PyTorch. All its operators have the same reason."""

    def __init__(self, call_log: CallLog, paths: ModulePaths, reason: str) -> None:
        super().__init__()
        self._call_log = call_log
        self._paths = paths
        self._reason = reason

    def current_log(self) -> CallLog:
        return self._call_log

    def module_at(self, frame: FrameType) -> str:
        return self._paths.running(frame)

    def reason_at(self, name: str, frame: FrameType) -> str:
        return self._reason


class GapRecorder(CallRecorder):
    """For the operators that a traced call runs between its graphs. A call has one only if there may be such."""

    finds_functions = False  # the tracer meets them at their `forward`

    def __init__(self, call_log: CallLog, paths: ModulePaths, gaps: Gaps) -> None:
        super().__init__(call_log, paths, _UNTRACED)
        self._gaps = gaps

    def log_for(self, frame: FrameType) -> CallLog | None:
        """A backward pass within the call is listed operator by operator, unless its nodes are followed."""
        return None if self._call_log.detail and self.is_in_backward else self._call_log

    def reason_at(self, name: str, frame: FrameType) -> str:
        reason = self._why_untraced(frame)
        self.refuse_if_strict(name, reason, frame)
        return reason

    def refuse_if_strict(self, name: str, reason: str, frame: FrameType) -> None:
        if self._call_log.context.strict:
            module = self.module_at(frame) or type(self._paths.model).__name__
            complaint = f"{name} in {module} ({user_line(frame)}) would stay in PyTorch"
            Fallback(Cause.UNSUPPORTED, reason).permit(True, complaint)

    def add(self, event: EagerOp, call_log: CallLog, frame: FrameType, result: Any, first_node: int) -> None:
        super().add(event, call_log, frame, result, first_node)
        self._gaps.exist = True
        if holds_nested_tensor(result):
            frames.set_cache(frames.EMPTY_CACHE)  # for the rest of this call

    def _why_untraced(self, frame: FrameType) -> str:
        if frames.get_cache() == frames.EMPTY_CACHE:
            return "nothing is traced once a call has made a nested tensor"
        for each in modules.outwards(frame):
            if each.f_code is modules.RUN_BACKWARD:
                return "it is part of a backward pass that the forward pass starts"
            if reason := self._gaps.reasons.get(id(each.f_code)):
                return reason
        return self._reason


def _join_one_hot(scatter: EagerOp, events: list[Event]) -> None:
    """A dispatch mode sees `one_hot` only as checks of its range, zeros, and this scatter."""
    parts = []
    for event in reversed(events):
        if not isinstance(event, EagerOp) or event.source != scatter.source or event.name not in _ONE_HOT_PARTS:
            break
        parts.append(event)
    if any(each.name == "zeros" for each in parts) and (result := scatter.log.shapes[0]).dtype == "int64":
        events[-len(parts) :] = [each for each in parts if not each.reason]  # a view links it to its operand
        scatter.name = "one_hot"
        scatter.input_shapes = (replace(result, shape=result.shape[:-1]),)


def has_made_node(args: Any, kwargs: Any) -> bool:
    """Autograd makes an operator's node just before it runs the operator."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in((args, kwargs)))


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


def read_context(event: PythonOpCall, context: Any, saved: Any, call_log: CallLog) -> None:
    """The context is also the Function's node in autograd's graph."""
    if function := autograd.function_of(context):
        event.function = function  # subclasses share a forward
        event.name = function.__name__
        if context.next_functions and any(context.needs_input_grad):
            tensors = tensors_in(saved)
            event.log.saved = () if autograd.running_checkpoint() else buffers_of(tensors)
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
