"""Runs a function with Dynamo's frame callback switched on, and collects what its tracing cost."""

import threading
from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol

from ortlab._base import interrupts
from ortlab._base.torch_internals import frames
from ortlab._engine.recording import Recording

from . import progress, turns
from .gaps import Gaps
from .loose import LooseOps
from .modes import Modes
from .scopes import ModulePaths
from .transitions import TransitionLog


class FrameTracer(Protocol):
    """What a call needs of its wrapper's tracer."""

    cache: int
    callback: Any
    paths: ModulePaths
    gaps: Gaps

    def decide(self, call: "TracedCall", frame: frames.Frame) -> frames.Verdict: ...

    def run_graph(self, call: "TracedCall", key: object, args: tuple[Any, ...]) -> Any: ...

    def settle(self, call: "TracedCall", *, succeeded: bool) -> None: ...

    def reopen_torch_code(self) -> None: ...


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

    def __init__(self, tracer: FrameTracer, transitions: TransitionLog, recording: Recording) -> None:
        self.tracer, self.transitions, self.recording = tracer, transitions, recording
        self.loose: LooseOps | None = None  # set while operators outside the graphs are watched
        self.causes: list[str] = []  # of new traces
        self.trace_seconds = 0.0
        self.traced: set[int] = set()  # ids of the code objects traced in this call
        self.obstacles: list[CodeType] = []  # code that could not be traced, perhaps only because of a bad input
        self.faults: list[Exception] = []  # of the tracer itself; a bad input may be behind these too
        self._has_announced = False

    @interrupts.calls_traced_code
    def run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, without_turn: Callable[..., Any] = run_plain
    ) -> Any:
        """A checkpoint within the function comes here again. `without_turn` runs it if another thread holds Dynamo."""
        tracer = self.tracer
        outer, outer_loose = running.call, self.loose
        outer_callback, outer_cache = frames.get_callback(), frames.get_cache()
        modes = Modes.current()
        try:
            if outer is not None:
                frames.set_cache(tracer.cache)
            elif not turns.take(self, tracer.cache):
                return without_turn(function, args, kwargs)
            running.call, self.loose = self, None
            if tracer.gaps.need_watching:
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

    def _leave(self, outer: "TracedCall | None", outer_loose: LooseOps | None, callback: Any, cache: int) -> None:
        """Safe to repeat."""
        if self.loose is not None and self.loose is not outer_loose:
            self.loose.close()
        running.call, self.loose = outer, outer_loose
        if outer is None:
            turns.end(self)
        else:
            frames.set_cache(cache)
        frames.set_callback(callback)

    def watch(self) -> None:
        """From now on, the operators that run outside the graphs are listed."""
        if self.loose is None:
            self.tracer.reopen_torch_code()
            self.loose = LooseOps(self.recording, self.tracer.paths, self.tracer.gaps)
            self.loose.open()

    def unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if self.loose is None else self.loose.unwatched(function, *args)

    def announce(self, message: str) -> None:
        self._has_announced = True
        progress.announce(message)

    def settle(self, *, succeeded: bool) -> None:
        """Ends the call: what was traced and built goes into the log of transitions."""
        self.tracer.settle(self, succeeded=succeeded)
        if self.causes or self.recording.builds:
            self.transitions.add(self.causes, self.trace_seconds, self.recording.builds)
        if self._has_announced:
            progress.announce(None)
