"""One call of a wrapped model, from its start to its recording."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ortlab._base import interrupts
from ortlab._base.errors import StrictError
from ortlab._base.torch_internals import autograd, dispatch, frames, functions, modules
from ortlab._base.torch_internals.tracing import has_saved_tensor_hooks
from ortlab._engine.recording import Recording, Watching, next_moment

from . import progress, second_derivatives, turns
from .loose import LooseOps
from .modes import Modes
from .plain import PlainCall
from .sources import caller_of, error_in_words, running_cell
from .state import State
from .tensors import detached, holds_nested_tensor

if TYPE_CHECKING:
    from .methods import MethodCall

MAX_KEPT_INPUTS = 16  # calls of one step, for the panel to repeat
_ANOMALY = "anomaly detection is on, and names PyTorch's own operators and lines"
_NO_CONTEXT = contextlib.nullcontext()


class _Current(threading.local):
    call: "Call | None" = None
    method: "MethodCall | None" = None


current = _Current()


@frames.untraced
@interrupts.calls_traced_code
def call_model(state: State, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if current.call is not None:  # a wrapper within a wrapped model is a plain part of it
        return function(*args, **kwargs)
    if state.second_derivatives.have_been_seen and repeats_plain_call(state, args, kwargs):
        return function(*args, **kwargs)
    return interrupts.deferring(_call_outermost, state, function, args, kwargs)


@frames.untraced_with_callees
def repeats_plain_call(state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Books the call if it is to be plain PyTorch for its second derivatives, and is like one that was watched."""
    if current.method or not torch.is_grad_enabled() or dispatch.is_watching() or not _may_run_plain(state):
        return False
    recording = state.second_derivatives.repeat(state.model.training, (*args, *kwargs.values()))
    if recording is None or autograd.running_pass() != autograd.NO_PASS:
        return False
    state.engine.enter_step(recording)
    state.engine.steps.add(recording)
    return True


@frames.untraced_with_callees
def _call_outermost(state: State, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    method, recording = current.method, None
    if method is not None and method.state is state:
        result = method.run(state.model, function, args, kwargs)
    elif state.engine.options.fast and (plain := state.shortcut.choose(args, kwargs)) and not dispatch.is_watching():
        result = run_plain(function, args, kwargs)
        state.engine.steps.last, plain.latest_moment = plain, next_moment()
    else:
        call = Call.begin(state, caller_of((*args, *kwargs.values())) if torch.is_grad_enabled() else None)
        result, recording = call.run_to_end(function, args, kwargs), call.recording
    with dispatch.out_of_sight() if dispatch.is_watching() else _NO_CONTEXT:
        if not dispatch.foreign_state():
            state.last_inputs = tuple(map(detached, args)), {name: detached(value) for name, value in kwargs.items()}
            if recording and recording.place < MAX_KEPT_INPUTS:
                state.inputs[recording] = state.last_inputs
    return result


@frames.untraced
@interrupts.calls_plain_code
def run_plain(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    interrupts.raise_if_pending()
    return function(*args, **kwargs)


def on_new_frame(frame: frames.Frame, cache_entry: Any, frame_state: Any) -> frames.Verdict:
    """Dynamo calls this for each Python frame that has no valid trace. Its caches hold it, so it holds no wrapper."""
    call = current.call
    return call.state.tracer.decide(call, frame) if call else frames.SKIP_ONCE


class Call:
    """One call of a wrapper, or of the modules that one of its methods calls. It lives until that returns."""

    __slots__ = ("announced", "causes", "faults", "loose", "obstacles", "recording", "state", "trace_seconds", "traced")

    def __init__(self, state: State, recording: Recording) -> None:
        self.state = state
        self.recording = recording
        self.loose: LooseOps | None = None  # set while operators outside the graphs are watched
        self.causes: list[str] = []  # of new traces
        self.trace_seconds = 0.0
        self.traced: set[int] = set()  # ids of the code objects traced in this call
        self.obstacles: list[CodeType] = []  # code that could not be traced, perhaps only because of a bad input
        self.faults: list[Exception] = []  # of the tracer itself; a bad input may be behind these too
        self.announced = False

    @classmethod
    def begin(cls, state: State, caller: Hashable) -> "Call":
        recording = state.engine.begin_call(state.model.training, caller)
        recording.cell = running_cell()
        recording.is_within_function = functions.is_within_apply() and not torch.is_inference_mode_enabled()
        return cls(state, recording)

    def run_to_end(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            result = self.run(function, args, kwargs)
        except BaseException as error:
            self.end(error)
            raise
        self.end()
        return result

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A checkpoint within the function comes here again."""
        if current.call is not None:
            return self._run_traced(function, args, kwargs)
        paused = dispatch.pause_watchers()
        try:
            for watcher in paused:
                if watcher.owner:
                    watcher.owner.admit(self.recording, self.state.model, self.state.engine.options)
            result = self._run_outermost(function, args, kwargs)
        finally:
            dispatch.resume_watchers(paused)
        recording = self.recording
        if recording.caller and not (recording.is_alive or dispatch.foreign_state()):
            _tie(recording, result)
        return result

    def _run_outermost(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        state, recording, arguments = self.state, self.recording, (*args, *kwargs.values())
        if reason := self._reason_against_tracing(arguments):
            return self._run_plain(reason, function, args, kwargs)
        if torch.is_anomaly_enabled():
            return self._run_watched(_ANOMALY, function, args, kwargs)
        if recording.caller and not recording.is_rerun:
            is_plain = not recording.events and expects_second_derivatives(state, recording.caller)
            state.second_derivatives.follow(recording)
            if is_plain:
                state.second_derivatives.take_sample(recording, arguments)
                return self._run_watched(second_derivatives.REASON, function, args, kwargs)
        return self._run_traced(function, args, kwargs)

    @interrupts.calls_traced_code
    def _run_traced(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tracer = self.state.tracer
        outer, outer_loose = current.call, self.loose
        outer_callback, outer_cache = frames.get_callback(), frames.get_cache()
        modes = Modes.current()
        try:
            if outer is not None:
                frames.set_cache(tracer.cache)
            elif not turns.take(self, tracer.cache):
                return self._run_plain("another thread did not leave another wrapped model", function, args, kwargs)
            current.call, self.loose = self, None
            if tracer.needs_watching:
                self.watch()
            frames.set_callback(tracer.callback)
            result = function(*args, **kwargs)
            frames.set_callback(None)
            self._leave(outer, outer_loose, outer_callback, outer_cache)  # not in `finally`, which an interrupt can cut
        except BaseException:
            frames.set_callback(None)
            modes.restore()  # a `with` block within a graph has no exit on the way out
            self._leave(outer, outer_loose, outer_callback, outer_cache)
            raise
        return result

    def _leave(self, outer: "Call | None", outer_loose: LooseOps | None, callback: Any, cache: int) -> None:
        """Safe to repeat."""
        if self.loose is not None and self.loose is not outer_loose:
            self.loose.close()
        current.call, self.loose = outer, outer_loose
        if outer is None:
            turns.end(self)
        else:
            frames.set_cache(cache)
        frames.set_callback(callback)

    def watch(self) -> None:
        if self.loose is None:
            self.state.tracer.reopen_torch_code()
            self.loose = LooseOps(self.state, self.recording)
            self.loose.open()

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if self.loose is None else self.loose.unwatched(function, *args)

    def announce(self, message: str) -> None:
        self.announced = True
        progress.announce(message)

    def end(self, error: BaseException | None = None) -> None:
        self.settle(succeeded=error is None)
        if isinstance(error, Exception) and not self.recording.is_rerun:  # a checkpoint ends its second run by one
            self.recording.error = error_in_words(error)
        if error is None or self.recording.error:
            self.state.engine.finish_call(self.recording)

    def settle(self, *, succeeded: bool) -> None:
        """Books what was traced and built."""
        self.state.tracer.settle(self, succeeded=succeeded)
        if self.causes or self.recording.builds:
            self.state.log.add(self.causes, self.trace_seconds, self.recording.builds)
        if self.announced:
            progress.announce(None)

    def _reason_against_tracing(self, arguments: tuple[Any, ...]) -> str | None:
        """Why this call must be plain PyTorch, if it must."""
        state = self.state
        if state.tracer.own_fault:
            return state.tracer.own_fault
        if not state.tracer.has_run and _has_lazy_weights(state.model):
            return "lazy modules had yet to create their weights"
        if holds_nested_tensor(arguments):
            return "it was given a nested tensor"
        foreign = dispatch.foreign_state()
        return foreign and f"{foreign} was active, which must see PyTorch's own operators"

    def _run_plain(self, reason: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.state.engine.options.strict:
            raise StrictError(f"the whole call would run in PyTorch: {reason}")
        if self.recording.watching is not Watching.NOTHING and not dispatch.foreign_state():
            return self._run_watched(reason, function, args, kwargs)
        self.recording.note_plain_call(reason)
        return run_plain(function, args, kwargs)

    def _run_watched(self, reason: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """As plain PyTorch, with each operator listed."""
        recording, log = self.recording, PlainCall(self.recording, self.state.tracer.paths, reason)
        recording.note_plain_call(reason)
        recording.is_plain_by_choice = True
        if recording.watching is Watching.NOTHING:
            recording.watching = Watching.GRADIENTS
        log.open()
        try:
            return run_plain(function, args, kwargs)
        finally:
            log.close()


def expects_second_derivatives(state: State, caller: Hashable) -> bool:
    return state.second_derivatives.are_expected(caller) and _may_run_plain(state)


def _may_run_plain(state: State) -> bool:
    """Not under a checkpoint, whose two runs must go the same way."""
    return not state.engine.options.strict and not has_saved_tensor_hooks()


def _tie(recording: Recording, result: Any) -> None:
    """A call without a region learns of its backward pass from the nodes of its results."""
    for node in {each.grad_fn for each in modules.tree_leaves(result) if isinstance(each, torch.Tensor)} - {None}:
        node.register_prehook(recording.tether.pull)  # type: ignore[union-attr]


def _has_lazy_weights(model: nn.Module) -> bool:
    return any(map(is_lazy, (*nn.Module.parameters(model), *nn.Module.buffers(model))))
