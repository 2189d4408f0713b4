"""The clock of a timed record. It gives each instant to one activity, so that the parts add up to the whole.

Operators and regions say when they begin and end. What Python does between them, a second thread reads off the stack.
"""

import gc
import io
import os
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
from ortlab._base.torch_internals import autograd, dispatch, frames
from ortlab._step.times import BUILDING, RECORDING, Activity, Stretch, Times

Sighting = tuple[Activity, list[nn.Module]]  # with the modules that are running, innermost first

_MOST_STRETCHES = 100_000
_SAMPLE_SECONDS = 0.004
_NOTICEABLE = 0.001  # seconds
_SCHEDULE = Path("/proc/thread-self/schedstat")  # Linux says there how long a thread has waited for a processor
_OTHER = Activity("other")
_BACKWARD = Activity("backward")
_BUILDING = Activity("other", name=BUILDING)
_RECORDING = Activity("other", name=RECORDING)
_COLLECTING = Activity("other", name="garbage collection")
_ACCELERATOR = torch.accelerator.current_accelerator()  # that torch was built for; asking for CUDA would start it
_GPU: Any = _ACCELERATOR and torch.get_device_module(_ACCELERATOR)
_running: dict[int, "Stopwatch"] = {}  # by thread


def now() -> float:
    """The time, once each GPU has done what it was given."""
    if _GPU is torch.cuda:
        for index in dispatch.gpus_in_use():
            torch.cuda.synchronize(index)
    elif _GPU and (_GPU.is_available() if _GPU is torch.mps else _GPU.is_initialized()):
        _GPU.synchronize()
    return time.perf_counter()


class Stopwatch:
    """Times this thread, with its backward passes, from now on. It also counts the bytes of the tensors they make."""

    def __init__(self, look: Callable[[FrameType], Sighting], named: Callable[[Sighting], Activity]) -> None:
        """`look` runs on the second thread, and must change nothing."""
        self.current: Activity | None = None  # None between operators
        self.latest = _OTHER  # of the user's step, and not of ortlab's or Python's own work
        self._look = look
        self._named = named
        self._stretches = deque([Stretch(_OTHER, 0, 0, 0, 0, 0)])
        self._totals: dict[Activity, float] = defaultdict(float)  # until the end, only of what is in no stretch
        self._samples: list[tuple[float, Sighting]] = []  # since the last switch
        self._alive: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._freed: list[weakref.ref[torch.UntypedStorage]] = []
        self._nbytes = self._most_bytes = 0  # now, and since the last switch
        self._collected = self._collecting_since = 0.0
        self._thread = threading.get_ident()
        self._outer_pass = autograd.running_pass()
        self._schedule = _SCHEDULE.open("rb", buffering=0) if _SCHEDULE.exists() else io.BytesIO(b"0 0")
        self._stopping = threading.Lock()  # held until the end; waiting on an Event costs more
        self._stopping.acquire()
        self._sampler = threading.Thread(target=self._sample, name="ortlab stopwatch", daemon=True)
        self._sampler.start()
        gc.callbacks.append(self._on_collection)
        _running[self._thread] = self
        self._waited = self._waited_so_far()
        self._start = self._since = now()

    def stop(self) -> Times:
        del _running[self._thread]
        gc.callbacks.remove(self._on_collection)
        self._stopping.release()
        self.switch(_RECORDING)
        self._sampler.join()
        self._schedule.close()
        for stretch in self._stretches:
            self._add_up(stretch)
        return Times(self._stretches, self._totals)

    def switch(self, activity: Activity | None) -> Activity | None:
        """Returns the activity that has ended."""
        collected, self._collected = self._collected, 0  # first, since the lines below may start another collection
        until = now()
        before, samples = self.current, self._samples
        is_in_backward = autograd.running_pass() != self._outer_pass
        if is_in_backward and activity and activity.part == "forward":
            activity = activity._replace(part="backward", is_recomputed=True)
        elif activity == _BACKWARD and self.latest.part == "backward":  # adding up the gradients just made
            activity = self.latest
        self.current = activity
        self._samples = []
        waiting = self._share_waited(until - self._since) if until - self._since > _NOTICEABLE else 0
        if collected > _NOTICEABLE and before is not _BUILDING:
            self._book(_COLLECTING, min(self._since + collected, until), waiting)
        goes_on = activity and activity.part == self.latest.part
        rest = before or (self.latest if goes_on else _OTHER)
        for when, sighting in samples:
            seen = self._named(sighting)
            is_news = seen.is_recomputed or not (before or (goes_on and seen == _BACKWARD))
            self._book(seen if is_news else rest, min(when, until), waiting)
            rest = seen if is_news and not before else rest
        self._book(rest, until, waiting)
        self._most_bytes = self._bytes_alive()
        has_failed = before and before.part == "backward" and not is_in_backward  # a node that raises never ends
        return None if has_failed else before

    def count(self, results: Any) -> None:
        """Counts the memory of new tensors, for as long as it lives."""
        for each in tensors_in(results):
            is_plain = type(each) is torch.Tensor and each.layout == torch.strided and not each.is_meta
            if is_plain and weakref.ref(storage := each.untyped_storage()) not in self._alive:
                self._alive[weakref.ref(storage, self._freed.append)] = storage.nbytes()
                self._nbytes += storage.nbytes()
        self._most_bytes = max(self._most_bytes, self._bytes_alive())

    def _bytes_alive(self) -> int:
        while self._freed:
            self._nbytes -= self._alive.pop(self._freed.pop())
        return self._nbytes

    def _book(self, activity: Activity, until: float, waiting: float) -> None:
        seconds = max(until - self._since, 0)
        self._since += seconds
        if activity.name == RECORDING:
            self._totals[_RECORDING] += seconds
            return
        if activity is not _BUILDING and activity is not _COLLECTING:
            self.latest = activity
        end = self._since - self._start
        nbytes = self._stretches[-1].nbytes if activity is _COLLECTING else self._most_bytes  # it makes no peak
        if self._stretches[-1].activity != activity:
            self._stretches.append(Stretch(activity, end - seconds, end, 0, 0, 0))
            if len(self._stretches) > _MOST_STRETCHES:
                self._add_up(self._stretches.popleft())
        stretch = self._stretches[-1]
        stretch.end = end
        stretch.seconds += seconds
        stretch.waited += seconds * waiting
        stretch.nbytes = max(stretch.nbytes, nbytes)

    def _add_up(self, stretch: Stretch) -> None:
        self._totals[stretch.activity._replace(work=None, module="")] += stretch.seconds

    def _share_waited(self, seconds: float) -> float:
        before, self._waited = self._waited, self._waited_so_far()
        return min((self._waited - before) / seconds, 1)

    def _waited_so_far(self) -> float:
        self._schedule.seek(0)
        return int(self._schedule.read(80).split()[1]) * 1e-9

    def _sample(self) -> None:
        while not self._stopping.acquire(timeout=_SAMPLE_SECONDS):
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


def count_memory(results: Any) -> None:
    if stopwatch := running():
        stopwatch.count(results)


def run_counted(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if not isinstance(function, dispatch.Operator) or dispatch.allocates(function):
        count_memory(result)
    return result


def _innermost_frame(thread: int) -> FrameType:
    """Before Python 3.11.8, a collection within `_current_frames` can deadlock."""
    was_enabled = gc.isenabled()
    gc.disable()
    frame = sys._current_frames()[thread]  # the whole dict would be in a cycle with this frame, and keep tensors alive
    if was_enabled:
        gc.enable()
    return frame


if hasattr(os, "register_at_fork"):  # a data loader's worker is not timed
    os.register_at_fork(after_in_child=_running.clear)
