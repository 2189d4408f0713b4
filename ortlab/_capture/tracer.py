"""Decides, frame by frame, what is traced, and hands the graphs to the engine."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from .. import _interrupts
from .._engine import Engine
from .._errors import report_own_fault
from .._torch_internals import conversion, dispatch, frames, modules
from . import boundaries, wording
from .calls import Call, current, on_new_frame
from .scopes import Anchors, ModulePaths
from .situations import Situation
from .splitting import split_at_loops

# Bounds for each Python function of one wrapper. Past them it runs as plain Python, and what it calls is still traced.
MAX_TRACING_CALLS = 32  # calls of the model that traced it
MAX_TRACES = 256  # in all; one function may serve many unequal layers
MAX_NUMBER_CHANGES = 6  # calls with a changed Python number; some, such as a dropout rate, cannot be inputs
_CONSTANT_NUMBER_CHANGES = 2  # calls with a changed Python number, before such numbers become inputs of the graph
_TRACES_COMPARED = 8  # with a call, to explain why it needs a new one


@dataclass(slots=True)
class _Function:
    """What is known of one code object."""

    code: CodeType
    traces: int = 0
    tracing_calls: int = 0
    numbers: set[tuple[str, str]] = field(default_factory=set)  # names and values that it was traced with
    number_changes: int = 0
    given_up: bool = False
    split: CodeType | None = None  # runs in its place, with parts that are traced one by one
    last_run: CodeType | None = None  # the trace that served it last
    situations: dict[int, Situation] = field(default_factory=dict)  # in which each trace was made, by id of its code


@dataclass(slots=True, weakref_slot=True)
class _Trace:
    function: _Function
    program: Callable[..., Any]
    anchors: Anchors
    code: CodeType | None = None  # Dynamo's replacement for the function


class Tracer:
    def __init__(self, model: nn.Module, engine: Engine) -> None:
        conversion.warm_up()
        self.own_fault = conversion.check_dynamo()
        self.cache = frames.new_cache()
        self.callback = functools.partial(on_new_frame)  # a trace serves only the callback that made it
        self.paths = ModulePaths(model)
        self.has_run = False
        self.has_gaps = False  # whether any Python runs outside the traces
        self.needs_watching = True
        self.reasons: dict[int, str] = {}  # by id of running code: why its own operators stay in PyTorch
        self._engine = engine
        self._has_traced = False  # in a call that succeeded
        self._history = conversion.History()
        self._functions: dict[int, _Function] = {}
        self._traces: list[_Trace] = []
        self._generated: dict[int, CodeType] = {}
        self._cached: list[CodeType] = []
        self._torch_codes: list[CodeType] = []
        self._notes: list[str] = []
        weakref.finalize(self, frames.release_cache, self.cache, self._cached).atexit = False
        weakref.finalize(self, self._history.release).atexit = False

    def decide(self, call: Call, frame: frames.Frame) -> frames.Verdict:
        _interrupts.raise_if_pending()
        code = frame.f_code
        if frames.get_cache() != self.cache:  # the empty one, or that of a torch.compile on another thread
            self._open_gap(call)
            return frames.SKIP_ONCE_WITH_CALLEES
        if handler := boundaries.handler_for(code):
            self._open_gap(call)
            self._cached.append(code)
            return frames.redirect(frame, handler)
        if modules.is_opaque(code) or modules.is_pack_hook(code):
            self._note_untraced(call)
            return frames.SKIP_WITH_CALLEES
        if modules.is_module_plumbing(code):
            return frames.SKIP
        if not conversion.is_traceable(frame):
            self._note_untraced(call)
            return frames.SKIP
        if dispatch.foreign_state(call.loose.watcher if call.loose else None):
            return frames.SKIP_ONCE_WITH_CALLEES
        function = self._functions.setdefault(id(code), _Function(code))
        if not function.given_up and self._is_at_bound(call, function):
            function.given_up = True
            self.reasons[id(code)] = f"{wording.place(code)} reached its bound on traces"
            self._notes.append(wording.bound_note(code, function.traces))
        if function.given_up:
            self._note_untraced(call)
            return frames.TRACE_NO_MORE if function.traces else frames.SKIP
        if any(code is obstacle for obstacle in call.obstacles):
            return frames.SKIP_ONCE
        return call.unwatched(self._trace, call, function, frame)

    def settle(self, call: Call, *, succeeded: bool) -> None:
        """A frame is given up only after a call that succeeds: in one that fails, the input was at fault."""
        self._history.doomed.clear()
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
            self.needs_watching = self.has_gaps or not call.recording.events
            call.recording.notes.extend(self._notes)
            while call.faults:
                report_own_fault(call.faults.pop(), "tracing")

    def reopen_torch_code(self) -> None:
        """Undoes what the user's torch.compile decided about the code of torch that we trace or step into."""
        if not self._torch_codes:
            self._torch_codes = [*boundaries.TORCH_CODES, *modules.layer_forwards(self.paths.model)]
        for code in self._torch_codes:
            frames.reopen(code)

    def _is_at_bound(self, call: Call, function: _Function) -> bool:
        is_new_call = id(function.code) not in call.traced
        # Once one function has given up on a number, those that it calls need not learn the same at full length.
        number_is_restless = any(each.number_changes >= MAX_NUMBER_CHANGES for each in tuple(self._functions.values()))
        is_restless = function.tracing_calls >= MAX_TRACING_CALLS or (
            number_is_restless and function.number_changes > 0
        )
        return function.traces >= MAX_TRACES or (is_new_call and is_restless)

    def _open_gap(self, call: Call) -> None:
        self.has_gaps = self.needs_watching = True
        call.watch()

    def _note_untraced(self, call: Call) -> None:
        """What a trace's own code calls, such as the constructor of its result, is no gap."""
        frame = None if self.has_gaps else modules.caller_frame()
        while frame is not None:
            if id(frame.f_code) in self._generated:
                return
            frame = frame.f_back
        self._open_gap(call)

    def _trace(self, call: Call, function: _Function, frame: frames.Frame) -> frames.Verdict:
        start, code = time.perf_counter(), function.code
        self.paths.refresh()
        anchors = Anchors(self.paths, frame.f_locals, modules.running_module(modules.caller_frame()))
        situation = Situation.of(frame.f_locals, self.paths.model.training)
        cause = self._what_changed(call, function, frame, anchors, situation)
        call.announce(f"Tracing {anchors.title}")
        made: list[_Trace] = []

        def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            anchors.annotate(graph)
            made.append(_Trace(function, self._engine.compile(graph, example_inputs), anchors))
            return _runner(weakref.ref(made[-1]))

        symbolic_numbers = function.number_changes >= _CONSTANT_NUMBER_CHANGES
        split = functools.cache(lambda: split_at_loops(code, frame.f_globals))
        try:
            result = conversion.convert(
                frame, backend, self._history, symbolic_numbers=symbolic_numbers, may_break=lambda: split() is None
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
        self._keep(call, function, result, made)
        function.situations[id(result.code)] = situation
        call.causes.append(cause if self._has_traced else "first call")
        call.announce("Building ONNX Runtime sessions")
        return result.verdict

    def _leave_to_python(
        self, call: Call, function: _Function, obstacle: conversion.Obstacle, split: CodeType | None
    ) -> frames.Verdict:
        call.obstacles.append(function.code)
        if obstacle.fault:
            call.faults.append(obstacle.fault)
        self._open_gap(call)
        self.reasons[id(split or function.code)] = wording.untraced_reason(
            function.code, obstacle, is_split=bool(split)
        )
        if split is None:
            return frames.SKIP_ONCE
        function.split = self._generated[id(split)] = split
        self._cached.append(function.code)
        return frames.substitute(split)

    def _keep(self, call: Call, function: _Function, result: conversion.Conversion, made: list[_Trace]) -> None:
        assert result.code is not None
        for trace in made:
            trace.code = result.code
        self._traces += made
        self._generated[id(result.code)] = result.code
        self._cached.append(function.code)
        function.traces += 1
        function.tracing_calls += id(function.code) not in call.traced
        call.traced.add(id(function.code))
        if result.graph_break:
            self.reasons[id(result.code)] = wording.break_reason(result.graph_break)
            self._open_gap(call)

    def _what_changed(
        self, call: Call, function: _Function, frame: frames.Frame, anchors: Anchors, situation: Situation
    ) -> str:
        entries = frames.cache_entries(function.code, self.cache)
        if not entries:
            return ""

        def nearness(entry: Any) -> tuple[int, bool]:
            return situation.likeness(function.situations.get(id(entry.code))), entry.code is function.last_run

        for entry in sorted(entries, key=nearness)[::-1][:_TRACES_COMPARED]:
            changed_mode = function.situations.get(id(entry.code), situation).training != situation.training
            guard = conversion.failed_guard(entry, frame)
            change = wording.describe_change(guard, frame, anchors.owner_path, model_changed_mode=changed_mode)
            if change.number:
                name, before, after = change.number
                function.numbers.add((name, before))
                if (name, after) in function.numbers:  # one layer differs from the next, as it did before
                    continue
                function.numbers.add((name, after))
                function.number_changes += id(function.code) not in call.traced
            return change.words
        return ""


def _runner(reference: "weakref.ref[_Trace]") -> Callable[..., Any]:
    """Dynamo stores the result among the user's globals, so it must keep no engine alive."""

    def run_graph(*args: Any) -> Any:
        trace, call = reference(), current.call
        assert trace is not None and call is not None
        trace.function.last_run = trace.code
        return call.unwatched(trace.program, call.recording, trace.anchors.scope(trace.code), *args)

    return run_graph
