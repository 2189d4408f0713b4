"""One call of a wrapped model, from its start to its recording."""

import threading
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ortlab._base import interrupts
from ortlab._base.errors import StrictError
from ortlab._base.torch_internals import dispatch, frames, modules
from ortlab._engine.recording import Recording

from . import progress, turns
from .loose import LooseOps, holds_nested_tensor
from .modes import Modes
from .state import State

if TYPE_CHECKING:
    from .methods import MethodCall


class _Current(threading.local):
    call: "Call | None" = None
    method: "MethodCall | None" = None


current = _Current()


@frames.untraced
@interrupts.calls_traced_code
def call_model(state: State, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if current.call is not None:  # a wrapper within a wrapped model is a plain part of it
        return function(*args, **kwargs)
    return interrupts.deferring(_call_outermost, state, function, args, kwargs)


@frames.untraced_with_callees
def _call_outermost(state: State, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    method = current.method
    if method is not None and method.state is state:
        result = method.run(state.model, function, args, kwargs)
    elif state.engine.options.fast and (plain := state.shortcut.choose(args, kwargs)):
        result = run_plain(function, args, kwargs)
        state.engine.last = plain
    else:
        call = Call.begin(state)
        try:
            result = call.run(function, args, kwargs)
        except BaseException:
            call.end(succeeded=False)
            raise
        call.end(succeeded=True)
    if not dispatch.foreign_state():
        state.last_inputs = tuple(map(_detached, args)), {name: _detached(value) for name, value in kwargs.items()}
    return result


@frames.untraced
@interrupts.calls_plain_code
def run_plain(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    interrupts.raise_if_pending()
    return function(*args, **kwargs)


def _detached(value: Any) -> Any:
    """Cut off from the autograd graph that made it, but still asking for a gradient if it did."""
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_() if value.requires_grad else value
    if value is None or not any(getattr(leaf, "requires_grad", False) for leaf in modules.tree_leaves(value)):
        return value
    return modules.tree_map_only(torch.Tensor, _detached, value)


def on_new_frame(frame: frames.Frame, cache_entry: Any, frame_state: Any) -> frames.Verdict:
    """Dynamo calls this for each Python frame that has no valid trace. Its caches hold it, so it holds no wrapper."""
    call = current.call
    return call.state.tracer.decide(call, frame) if call else frames.SKIP_ONCE


class Call:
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
    def begin(cls, state: State) -> "Call":
        return cls(state, state.engine.begin_call(state.model.training))

    @interrupts.calls_traced_code
    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the function with its frames traced. A checkpoint within it comes here again."""
        tracer = self.state.tracer
        outer, outer_loose = current.call, self.loose
        if outer is None and (excuse := self._excuse((*args, *kwargs.values()))):
            return self._run_plain(excuse, function, args, kwargs)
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

    def end(self, *, succeeded: bool) -> None:
        self.settle(succeeded=succeeded)
        if succeeded:
            self.state.engine.finish_call(self.recording)

    def settle(self, *, succeeded: bool) -> None:
        """Books what was traced and built."""
        self.state.tracer.settle(self, succeeded=succeeded)
        if self.causes or self.recording.builds:
            self.state.log.add(self.causes, self.trace_seconds, self.recording.builds)
        if self.announced:
            progress.announce(None)

    def _excuse(self, arguments: tuple[Any, ...]) -> str | None:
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

    def _run_plain(self, excuse: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.state.engine.options.strict:
            raise StrictError(f"the whole call would run in PyTorch: {excuse}")
        self.recording.note_plain_call(excuse)
        return run_plain(function, args, kwargs)


def _has_lazy_weights(model: nn.Module) -> bool:
    return any(map(is_lazy, (*nn.Module.parameters(model), *nn.Module.buffers(model))))
