"""Runs a call with Dynamo's frame callback on, decides what is traced, and hands the graphs to the engine."""

import functools
import random
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from ortlab._base import interrupts
from ortlab._base.errors import report_own_fault
from ortlab._base.torch_internals import autograd, dispatch, frames, modules
from ortlab._engine import stopwatch
from ortlab._engine.call_log import CallLog
from ortlab._engine.engine import Engine
from ortlab._engine.origins import ModulePaths

from . import turns
from .dynamo import conversion
from .graph_breaks import Gaps, bound_note, obstacle_in_words, place, untraced_reason
from .recorder import GapRecorder
from .scopes import Anchors
from .sources import is_under_trainer
from .splitting import split_at_loops
from .transitions import CallSummary, KnownFunction, TransitionLog, announce
from .undo import Undone, saved_modes, undoable

# Bounds for each Python function of one wrapper. Past them it runs as plain Python, and what it calls is still traced.
MAX_TRACING_CALLS = 32  # calls of the model that traced it
MAX_TRACES = 256  # in all; one function may serve many unequal layers
MAX_NUMBER_CHANGES = 6  # calls with a changed Python number; some, such as a dropout rate, cannot be inputs
_CONSTANT_NUMBER_CHANGES = 2  # calls with a changed Python number, before such numbers become inputs of the graph


class _RunningCall(threading.local):
    """The call whose frames this thread is tracing, if any."""

    call: "TracedCall | None" = None


running = _RunningCall()


def on_new_frame(frame: frames.Frame, cache_entry: Any, frame_state: Any) -> frames.Verdict:
    """Dynamo calls this for each Python frame that has no valid trace. Its caches hold it, so it holds no wrapper."""
    call = running.call
    return call.tracer.decide(call, frame) if call else frames.SKIP_ONCE


@frames.untraced
@interrupts.calls_plain_code
def run_plain(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    interrupts.raise_if_pending()
    return function(*args, **kwargs)


class TracedCall:
    """The tracing side of one call of a wrapper, or of one second run of a checkpoint. It lives until that returns."""

    def __init__(self, tracer: "Tracer", call_log: CallLog) -> None:
        self.tracer = tracer
        self.call_log = call_log
        self.recorder: GapRecorder | None = None  # set while operators outside the graphs are watched
        self.causes: list[str] = []  # of new traces
        self.trace_seconds = 0.0
        self.traced: set[int] = set()  # ids of the code objects traced in this call
        self.obstacles: list[CodeType] = []  # code that could not be traced, perhaps only because of a bad input
        self.faults: list[Exception] = []  # of the tracer itself; a bad input may be behind these too

    @interrupts.calls_traced_code
    def run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, without_turn: Callable[..., Any] = run_plain
    ) -> Any:
        """A checkpoint within the function comes here again. `without_turn` runs it if another thread holds Dynamo."""
        tracer = self.tracer
        outside = running.call, self.recorder, frames.get_callback(), frames.get_cache()
        restore_modes = saved_modes()
        try:
            if running.call is not None:
                frames.set_cache(tracer.cache)
            elif not turns.take(self, tracer.cache):
                return without_turn(function, args, kwargs)
            running.call, self.recorder = self, None
            if tracer.gaps.need_watching:
                self.watch()
            frames.set_callback(tracer.callback)
            result = function(*args, **kwargs)
            frames.set_callback(None)
            self._leave(*outside)  # not in `finally`, which an interrupt can cut
        except BaseException:
            frames.set_callback(None)
            restore_modes()  # a `with` block within a graph has no exit on the way out
            self._leave(*outside)
            raise
        return result

    def _leave(self, outer: "TracedCall | None", outer_recorder: GapRecorder | None, callback: Any, cache: int) -> None:
        """Safe to repeat."""
        if self.recorder is not None and self.recorder is not outer_recorder:
            self.recorder.close()
        running.call, self.recorder = outer, outer_recorder
        if outer is None:
            turns.end(self)
        else:
            frames.set_cache(cache)
        frames.set_callback(callback)

    def watch(self) -> None:
        """From now on, the operators that run outside the graphs are listed."""
        if self.recorder is None:
            self.tracer.reopen_torch_code()
            self.recorder = GapRecorder(self.call_log, self.tracer.paths, self.tracer.gaps)
            self.recorder.open()

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if self.recorder is None else self.recorder.unwatched(function, *args)

    def settle(self, *, succeeded: bool) -> None:
        """Ends the call: what was traced and built goes into the log of transitions."""
        self.tracer.settle(self, succeeded=succeeded)
        if self.causes or self.call_log.builds:
            self.tracer.transitions.add(self.causes, self.trace_seconds, self.call_log.builds)
        if self.trace_seconds:
            announce(None)


@dataclass(slots=True)
class _TracedGraph:
    """One graph of a function."""

    function: KnownFunction
    anchors: Anchors
    program: Callable[..., Any]
    written: list[int]  # the places of the inputs that it changes
    code: CodeType | None = None  # Dynamo's replacement for the function
    entry: CodeType | None = None  # what the cache holds: that code, or a stub around it


class Tracer:
    """`wrap` makes one for each wrapper. It owns that wrapper's traces, which go when it does."""

    def __init__(
        self,
        model: nn.Module,
        engine: Engine,
        handler_for: Callable[[CodeType], frames.Handler | None],
        transitions: TransitionLog,
        first_cause: str,
    ) -> None:
        """`handler_for` finds the code at which tracing stops and capture steps in."""
        conversion.warm_up()
        self.own_fault = conversion.check_dynamo()
        self.cache = frames.new_cache()
        self.callback = frames.FrameCallback(on_new_frame)
        self.paths = ModulePaths(model)
        self.transitions = transitions
        self.has_run = False
        self.gaps = Gaps()
        self._engine = engine
        self._handler_for = handler_for
        self._first_cause = first_cause  # of the traces before a call has succeeded
        self._has_traced = False  # in a call that succeeded
        self._history = conversion.History()
        self._functions: dict[int, KnownFunction] = {}
        self._traces: dict[object, _TracedGraph] = {}
        self._generated: dict[int, CodeType] = {}
        self._cached: list[CodeType] = []
        self._torch_codes: list[CodeType] = []
        self._notes: list[str] = []
        weakref.finalize(self, frames.release_cache, self.cache, self._cached).atexit = False
        weakref.finalize(self, self._history.release).atexit = False

    def decide(self, call: TracedCall, frame: frames.Frame) -> frames.Verdict:
        interrupts.raise_if_pending()
        code = frame.f_code
        if frames.get_cache() != self.cache:  # the empty one, or that of a torch.compile on another thread
            self._open_gap(call)
            return frames.SKIP_ONCE_WITH_CALLEES
        if handler := self._handler_for(code):
            self._open_gap(call)
            self._cached.append(code)
            return frames.run_instead(frames.stub_for(frame, handler))
        if modules.is_opaque(code) or autograd.is_pack_hook(code):
            self._note_untraced(call)
            return frames.SKIP_WITH_CALLEES
        if modules.is_module_plumbing(code):
            return frames.SKIP
        if not conversion.is_traceable(frame):
            self._note_untraced(call)
            return frames.SKIP
        if dispatch.foreign_state(call.recorder):
            return frames.SKIP_ONCE_WITH_CALLEES
        function = self._functions.setdefault(id(code), KnownFunction(code))
        if not function.given_up and self._is_at_bound(call, function):
            function.given_up = True
            self.gaps.reasons[id(code)] = f"{place(code)} reached its bound on traces"
            self._notes.append(bound_note(code, function.traces))
        if function.given_up:
            self._note_untraced(call)
            return frames.TRACE_NO_MORE if function.traces else frames.SKIP
        if any(code is obstacle for obstacle in call.obstacles):
            return frames.SKIP_ONCE
        with stopwatch.building(), conversion.collecting_young_objects():
            return call.unwatched(self._trace, call, function, frame)

    def settle(self, call: TracedCall, *, succeeded: bool) -> None:
        """A frame is given up only after a call that succeeds: in one that fails, the input was at fault."""
        self._history.calls_that_break.clear()
        for code in call.obstacles:
            function = self._functions[id(code)]
            function.given_up = succeeded and function.split is None
            if not succeeded:
                for entry in frames.cache_entries(code, self.cache):
                    if entry.code is function.split:
                        frames.discard(entry)
                function.split = None
        if succeeded:
            self.has_run = True
            self._has_traced = bool(self._traces)
            self.gaps.need_watching = self.gaps.exist or not call.call_log.events
            call.call_log.notes.extend(self._notes)
            while call.faults:
                report_own_fault(call.faults.pop(), "tracing")

    def reopen_torch_code(self) -> None:
        """Undoes what the user's torch.compile decided about the code of torch that we trace or step into."""
        if not self._torch_codes:
            self._torch_codes = [*modules.BOUNDARY_CODES, *modules.layer_forwards(self.paths.model)]
        for code in self._torch_codes:
            frames.reopen(code)

    def _is_at_bound(self, call: TracedCall, function: KnownFunction) -> bool:
        if function.traces >= MAX_TRACES:
            return True
        if id(function.code) in call.traced:  # a call that has begun to trace the function may finish
            return False
        if function.tracing_calls >= MAX_TRACING_CALLS:
            return True
        # A changing number is often handed down to other functions, which need not wait for it to settle either.
        most_changes = max(each.number_changes for each in tuple(self._functions.values()))
        return function.number_changes > 0 and most_changes >= MAX_NUMBER_CHANGES

    def _open_gap(self, call: TracedCall) -> None:
        self.gaps.exist = self.gaps.need_watching = True
        call.watch()

    def _note_untraced(self, call: TracedCall) -> None:
        """What a trace's own code calls, such as the constructor of its result, is no gap."""
        callers = () if self.gaps.exist else modules.outwards(modules.caller_frame())
        if not any(id(frame.f_code) in self._generated for frame in callers):
            self._open_gap(call)

    def _trace(self, call: TracedCall, function: KnownFunction, frame: frames.Frame) -> frames.Verdict:
        start = time.perf_counter()
        code = function.code
        self.paths.refresh()
        anchors = Anchors(self.paths, frame.f_locals, modules.running_module(modules.caller_frame()))
        summary = CallSummary.of(frame.f_locals, self.paths.model.training)
        is_new_call = id(code) not in call.traced
        cause = function.what_changed(frame, self.cache, anchors.owner_path, summary, is_new_call=is_new_call)
        announce(f"Tracing {anchors.title}")
        split = functools.cache(lambda: split_at_loops(code, frame.f_globals))
        made: dict[object, _TracedGraph] = {}

        def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            anchors.annotate(graph)
            key = object()
            written = conversion.written_inputs(graph)
            made[key] = _TracedGraph(function, anchors, self._engine.compile(graph, example_inputs), written)
            return _runner(key)

        try:
            result = conversion.convert(
                frame,
                backend,
                self._history,
                symbolic_numbers=function.number_changes >= _CONSTANT_NUMBER_CHANGES,
                symbolic_sizes=is_under_trainer(),
                may_break=lambda: split() is None,
            )
        except conversion.Untraceable as error:
            return self._leave_to_python(call, function, error.obstacle, None if error.obstacle.fault else split())
        finally:
            anchors.forget_modules()
            call.trace_seconds += time.perf_counter() - start
        if result.code is None:
            call.obstacles.append(code)
            self._note_untraced(call)
            return frames.SKIP_ONCE
        entry = self._keep(frame, result, made)
        function.summaries[id(entry)] = summary
        function.traces += 1
        if is_new_call:
            function.tracing_calls += 1
            call.traced.add(id(code))
        if result.graph_break:
            self.gaps.reasons[id(result.code)] = f"tracing stops at {obstacle_in_words(result.graph_break)}"
            self._open_gap(call)
        call.causes.append(cause if self._has_traced else self._first_cause)
        announce("Building ONNX Runtime sessions")
        return result.verdict

    def _keep(self, frame: frames.Frame, result: conversion.Conversion, made: dict[object, _TracedGraph]) -> CodeType:
        """Returns the code that the cache will hold."""
        guarded = result.verdict.guarded_code
        assert guarded is not None and result.code is not None
        if result.has_side_effects:
            guarded.code = frames.stub_for(frame, _replaying(result.code))
        for trace in made.values():
            trace.code, trace.entry = result.code, guarded.code
            if result.has_side_effects:
                trace.program = undoable(trace.program, trace.written)
        self._traces |= made
        self._generated[id(result.code)] = result.code
        self._cached.append(frame.f_code)
        return guarded.code

    def _leave_to_python(
        self, call: TracedCall, function: KnownFunction, obstacle: conversion.Obstacle, split: CodeType | None
    ) -> frames.Verdict:
        call.obstacles.append(function.code)
        if obstacle.fault:
            call.faults.append(obstacle.fault)
        self._open_gap(call)
        self.gaps.reasons[id(split or function.code)] = untraced_reason(function.code, obstacle, is_split=bool(split))
        if split is None:
            return frames.SKIP_ONCE
        function.split = self._generated[id(split)] = split
        self._cached.append(function.code)
        return frames.run_instead(split)


def _runner(key: object) -> Callable[..., Any]:
    """Dynamo stores the result among the user's globals, so it must keep no engine alive."""

    def run_graph(*args: Any) -> Any:
        call = running.call
        assert call is not None
        trace = call.tracer._traces[key]
        trace.function.last_run = trace.entry
        return call.unwatched(trace.program, call.call_log, trace.anchors.scope(trace.code), *args)

    return run_graph


def _replaying(traced: CodeType) -> frames.Handler:
    """Runs in place of a function, whose trace has this code and an `undoable` graph."""

    @interrupts.calls_traced_code
    def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = running.call
        generator = random.getstate()
        assert call is not None
        trace = frames.untraced(FunctionType(traced, function.__globals__, closure=function.__closure__))
        frames.set_callback(call.tracer.callback)
        try:
            return trace(*args, **kwargs)
        except Undone as undone:
            error: Any = undone.__cause__
        finally:
            frames.set_callback(None)
        random.setstate(generator)
        call.unwatched(run_plain, function, args, kwargs)
        raise error  # which was not the model's own, since plain Python got through

    return run
