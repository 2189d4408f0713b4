"""The clock of a timed record. It gives each instant to one activity, so that the parts add up to the whole.

Operators and regions say when they begin and end. What Python does between them, a second thread reads off the stack.
"""

import contextlib
import gc
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import autograd, frames
from ortlab._step.times import BUILDING, RECORDING, Activity, Stretch

Sighting = tuple[Activity, list[nn.Module]]  # with the modules that are running, innermost first

_MOST_STRETCHES = 100_000
_SAMPLE_SECONDS = 0.002
_NOTICEABLE = 0.001  # seconds
_OTHER = Activity("other")
_BACKWARD = Activity("backward")
_BUILDING = Activity("other", name=BUILDING)
_RECORDING = Activity("other", name=RECORDING)
_COLLECTING = Activity("other", name="garbage collection")
_HAS_MPS = torch.backends.mps.is_available()
_running: dict[int, "Stopwatch"] = {}  # by thread


def now() -> float:
    """The time, once a GPU has done what it was given."""
    for backend in torch.cuda, torch.xpu:
        if backend.is_initialized():
            backend.synchronize()
    if _HAS_MPS:
        torch.mps.synchronize()
    return time.perf_counter()


class Stopwatch:
    """Times one thread, with its backward passes, and counts the bytes of the tensors that they make."""

    def __init__(self, look: Callable[[FrameType], Sighting], named: Callable[[Sighting], Activity]) -> None:
        """`look` runs on the second thread, and must change nothing."""
        self.stretches = deque([Stretch(_OTHER, 0, 0, 0, 0, 0)], _MOST_STRETCHES)
        self.totals: dict[Activity, float] = defaultdict(float)
        self.current: Activity | None = None  # None between operators
        self._look = look
        self._named = named
        self._latest = _OTHER
        self._samples: list[tuple[float, Sighting]] = []  # since the last switch
        self._alive: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._freed: list[weakref.ref[torch.UntypedStorage]] = []
        self._nbytes = 0
        self._collected = self._collecting_since = 0.0
        self._thread = threading.get_ident()
        self._outer_pass = autograd.running_pass()
        self._schedule = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
        self._waited = self._waited_so_far()
        self._start = self._since = now()

    def start(self) -> contextlib.ExitStack:
        """Closing the result stops it."""
        done = threading.Event()
        sampler = threading.Thread(target=self._sample, args=[done], name="ortlab stopwatch", daemon=True)
        with contextlib.ExitStack() as stack:
            sampler.start()
            stack.callback(sampler.join)
            stack.callback(done.set)
            gc.callbacks.append(self._on_collection)
            stack.callback(gc.callbacks.remove, self._on_collection)
            _running[self._thread] = self
            stack.callback(_running.pop, self._thread)
            stack.callback(self.switch, None)
            return stack.pop_all()

    def switch(self, activity: Activity | None) -> Activity | None:
        """Returns the activity that has ended."""
        until = now()
        before, samples = self.current, self._samples
        is_in_backward = autograd.running_pass() != self._outer_pass
        if activity and activity.part == "forward" and is_in_backward:
            activity = activity._replace(part="backward", is_recomputed=True)
        elif activity == _BACKWARD and self._latest.part == "backward":  # adding up the gradients just made
            activity = self._latest
        self.current = activity
        self._samples = []
        waiting = self._share_waited(until - self._since)
        if self._collected > _NOTICEABLE and before is not _BUILDING:
            self._book(_COLLECTING, min(self._since + self._collected, until), waiting)
        self._collected = 0
        goes_on = activity and activity.part == self._latest.part
        rest = before or (self._latest if goes_on else _OTHER)
        for when, sighting in samples:
            seen = self._named(sighting)
            if seen.is_recomputed or not (before or (goes_on and seen == _BACKWARD)):
                self._book(seen, min(when, until), waiting)
                rest = before or seen
            else:
                self._book(rest, min(when, until), waiting)
        self._book(rest, until, waiting)
        while self._freed:
            self._nbytes -= self._alive.pop(self._freed.pop())
        has_failed = before and before.part == "backward" and not is_in_backward  # a node that raises never ends
        return None if has_failed else before

    def count(self, results: Any, operands: Any) -> None:
        """Counts the memory of the results for as long as it lives, unless it is that of an operand."""
        before = self.switch(_RECORDING)
        given = _storages(operands)
        for key, storage in _storages(results).items():
            if key not in given and weakref.ref(storage) not in self._alive:
                self._alive[weakref.ref(storage, self._freed.append)] = storage.nbytes()
                self._nbytes += storage.nbytes()
        self.switch(before)

    def _book(self, activity: Activity, until: float, waiting: float) -> None:
        seconds = until - self._since
        if seconds < 0:
            return
        self._since = until
        if activity.name == RECORDING:
            self.totals[_RECORDING] += seconds
            return
        self.totals[Activity(activity.part, None, "", *activity[3:])] += seconds
        if activity is not _BUILDING and activity is not _COLLECTING:
            self._latest = activity
        end = until - self._start
        if self.stretches[-1].activity != activity:
            self.stretches.append(Stretch(activity, end - seconds, end, 0, 0, 0))
        stretch = self.stretches[-1]
        stretch.end = end
        stretch.seconds += seconds
        stretch.waited += seconds * waiting
        stretch.nbytes = max(stretch.nbytes, self._nbytes)

    def _share_waited(self, seconds: float) -> float:
        if seconds < _NOTICEABLE:
            return 0
        before, self._waited = self._waited, self._waited_so_far()
        return min((self._waited - before) / seconds, 1)

    def _waited_so_far(self) -> float:
        """For how long the thread was ready to run and had no processor. Only Linux tells."""
        try:
            return int(self._schedule.read_bytes().split()[1]) * 1e-9
        except OSError:
            return 0

    def _sample(self, done: threading.Event) -> None:
        while not done.wait(_SAMPLE_SECONDS):
            samples, current = self._samples, self.current
            # Within a node of backward, a checkpoint may be running modules again.
            if current is None or (current.part == "backward" and not current.is_recomputed):
                sighting = self._look(_innermost_frame(self._thread))
                repeats = bool(samples) and samples[-1][1] == sighting
                samples[len(samples) - repeats :] = [(time.perf_counter(), sighting)]

    @frames.untraced_with_callees
    def _on_collection(self, phase: str, _: object) -> None:
        """A full collection takes as long as a layer, and strikes anywhere."""
        if phase == "start":
            self._collecting_since = time.perf_counter()
        else:
            self._collected += time.perf_counter() - self._collecting_since


def running() -> Stopwatch | None:
    """That of this thread, unless it is building. On a GPU, backward runs in a thread that Python did not start."""
    if not _running:
        return None
    found = _running.get(threading.get_ident())
    if found is None and autograd.running_pass() != autograd.NO_PASS and "Dummy" in threading.current_thread().name:
        found = next(iter(_running.values()), None)
    return found if found and found.current is not _BUILDING else None


class Lap:
    """Within a timed record, books what runs between its start and its stop to one activity. Laps may nest."""

    __slots__ = ("_activity", "_before", "_stopwatch")

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._stopwatch = running()

    def start(self) -> None:
        if self._stopwatch:
            self._before = self._stopwatch.switch(self._activity)

    def stop(self, *_: object) -> None:
        if self._stopwatch:
            self._stopwatch.switch(self._before)

    __enter__ = start
    __exit__ = stop


def building() -> Lap:
    return Lap(_BUILDING)


def count_memory(results: Any, operands: Any = ()) -> None:
    if stopwatch := running():
        stopwatch.count(results, operands)


def _storages(value: Any) -> dict[int, torch.UntypedStorage]:
    plain = (each for each in tensors_in(value) if type(each) in (torch.Tensor, nn.Parameter))
    storages = (each.untyped_storage() for each in plain if each.layout == torch.strided and not each.is_meta)
    return {id(each): each for each in storages}


def _innermost_frame(thread: int) -> FrameType:
    """Before Python 3.11.8, a collection within `_current_frames` can deadlock."""
    was_enabled = gc.isenabled()
    gc.disable()
    frame = sys._current_frames()[thread]  # the whole dict would be in a cycle with this frame, and keep tensors alive
    if was_enabled:
        gc.enable()
    return frame
