"""The memory of a step: how many bytes the process uses while it runs, whichever library allocated them."""

import ctypes
import gc
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import psutil
import torch

from ortlab._base import interrupts
from ortlab._engine import providers
from ortlab._tools.comparison.findings import Memory, Moment

from .bench import Bench, Engaged

_TIMELINE_BUCKETS = 120
_SHORT_SECONDS = 0.2
_MOST_RUNS = 10
_LEAST_SPARE = 1_000_000  # bytes; resident memory is not finer than this
_RESIDENT = (
    "growth of resident memory, sampled through the step; only a lower bound, since this system's allocator "
    "cannot be read and may reuse memory that it already holds"
)


@dataclass(frozen=True, slots=True)
class Gauge:
    """One way to read the bytes in use, and the words for it in a result."""

    read: Callable[[], int]
    method: str
    interval: float = 2e-4  # seconds between readings
    read_peak: Callable[[], int] | None = None  # the most since this was last called, where the allocator knows it


class _MallocInfo(ctypes.Structure):
    """What glibc's `mallinfo2` returns."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def measure_memory(bench: Bench, engaged: Engaged, has_arena: bool = False) -> Memory:
    """With ORT's arena off, to see what is in use; then with it on and emptied, to see what it adds."""
    with providers.without_arenas():
        bench.fresh_step(engaged)
        memory = _highest(bench, engaged, gauge_for(bench.model))
    if not has_arena or any(each.is_cuda for each in bench.model.parameters()):
        return memory
    if _malloc_gauge() is None:
        return replace(memory, pool=None)
    bench.snapshot.clear_gradients()
    interrupts.deferring(gc.collect)
    for provider in providers.PROVIDERS:
        provider.empty_arena()
    extra = _highest(bench, engaged, _arena_gauge()).peak - memory.peak
    noise = max(_LEAST_SPARE, (memory.peak - memory.weights) // 50)
    # One live tensor, such as a gradient of the user's, keeps the arena full, and the step then seems to need less.
    if extra < -5 * noise:
        return replace(memory, pool=None)
    return replace(memory, pool=extra if extra > noise else 0)


def _highest(bench: Bench, engaged: Engaged, gauge: Gauge) -> Memory:
    """Sampling can only miss a peak, so a short step is run several times and the highest peak stands."""
    held = *bench.model.parameters(), *bench.model.buffers()
    weights = {each.data_ptr(): each.nbytes for each in held if each.layout == torch.strided}
    found: list[Memory] = []
    deadline = time.process_time() + _SHORT_SECONDS
    while len(found) < _MOST_RUNS and (not found or time.process_time() < deadline):
        sampler = _Sampler(gauge)
        bench.step(engaged, sampler.running(bench.model), before_backward=sampler.end_forward)
        found.append(sampler.memory(sum(weights.values())))
    return max(found, key=lambda memory: memory.peak)


def gauge_for(model: torch.nn.Module) -> Gauge:
    if gpu := next((each.device for each in model.parameters() if each.is_cuda), None):
        read = partial(torch.cuda.memory_allocated, gpu)
        return Gauge(read, f"bytes allocated on {gpu}, with every peak", read_peak=partial(_gpu_peak, gpu))
    process = psutil.Process()
    return _malloc_gauge() or Gauge(lambda: process.memory_info().rss, _RESIDENT)


def _gpu_peak(device: torch.device) -> int:
    """Kernels are only queued, so a temporary may come and go within microseconds."""
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def _arena_gauge() -> Gauge:
    """Resident memory with malloc's free pages handed back. Malloc would count an arena's untouched reserve too."""
    trim = ctypes.PyDLL(None).malloc_trim
    process = psutil.Process()

    def read() -> int:
        trim(0)
        return process.memory_info().rss

    return Gauge(read, "resident memory", interval=5e-3)


@cache
def _malloc_gauge() -> Gauge | None:
    """glibc's own count, if it is there and PyTorch allocates through it."""
    try:
        mallinfo = ctypes.PyDLL(None).mallinfo2  # PyDLL keeps the GIL, so a reading and its time belong together
    except (AttributeError, OSError, TypeError):
        return None
    mallinfo.restype = _MallocInfo

    def read() -> int:
        info = mallinfo()
        return info.uordblks + info.hblkhd

    before = read()
    probe = torch.empty(1 << 26, dtype=torch.uint8, device=providers.default().device)
    if read() - before < probe.nbytes // 2:
        return None
    return Gauge(read, "bytes that malloc has handed to PyTorch and ORT, sampled through the step")


class _Sampler:
    """Reads a gauge from a second thread, and at the turning points of one step."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._readings = array("d")  # time and bytes in turn; a list of tuples would show in the readings
        self._arrivals: dict[int, tuple[int, int]] = {}  # by parameter: its gradient's first reading, and bytes
        self._forward_end: int | None = None

    @contextmanager
    def running(self, model: torch.nn.Module) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            while not done.wait(self._gauge.interval):
                self._take()

        thread = threading.Thread(target=sample, name="ortlab memory sampler", daemon=True)
        with ExitStack() as stack:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._arrived))
            if gc.isenabled():  # older garbage, freed in mid-step, would hide what the step allocates
                stack.callback(gc.enable)
                gc.disable()
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
            self._take()
            yield
            self._take()

    def end_forward(self, _roots: object) -> None:
        if self._forward_end is None:
            self._forward_end = self._take()

    def _arrived(self, parameter: torch.Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            reading = self._take()  # first, since a sparse gradient is copied to be counted
            entries = gradient if gradient.layout == torch.strided else gradient.to_sparse().coalesce().values()
            self._arrivals.setdefault(id(parameter), (reading, entries.nbytes))

    def _take(self) -> int:
        if self._gauge.read_peak and (peak := self._gauge.read_peak()) and self._readings:
            self._readings.extend((time.perf_counter(), peak))
        self._readings.extend((time.perf_counter(), self._gauge.read()))
        return len(self._readings) // 2 - 1

    def memory(self, weights: int) -> Memory:
        readings = np.array(self._readings).reshape(-1, 2)
        seconds, used = np.maximum(readings - readings[0], 0).T
        forward_end = len(used) - 1 if self._forward_end is None else self._forward_end
        gradients = np.minimum(gradient_bytes(used, list(self._arrivals.values()), forward_end), used)
        activations = used - gradients
        shown = {0, forward_end, len(used) - 1, int(activations.argmax())}
        for bucket in np.array_split(np.arange(len(used)), min(len(used), _TIMELINE_BUCKETS)):
            shown |= {bucket[used[bucket].argmin()], bucket[used[bucket].argmax()]}
        at = {i: Moment(round(float(seconds[i]), 6), int(activations[i]), int(gradients[i])) for i in sorted(shown)}
        return Memory(weights, int(used[forward_end]), tuple(at.values()), at[forward_end].seconds)


def gradient_bytes(used: np.ndarray, arrivals: Sequence[tuple[int, int]], forward_end: int) -> np.ndarray:
    """How much of each reading is gradients.

    A gradient is allocated some time before it reaches its parameter, and an embedding's can outweigh all the
    activations. Each counts from the latest rise in memory that could have held it.
    """
    rises = np.diff(used, prepend=used[0])
    added = np.zeros_like(used)
    for arrival, size in arrivals:
        candidates = np.flatnonzero(rises[forward_end + 1 : arrival + 1] >= 0.8 * size)
        added[forward_end + 1 + candidates[-1] if len(candidates) else arrival] += size
    return added.cumsum()
