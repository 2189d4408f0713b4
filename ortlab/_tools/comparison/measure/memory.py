"""The memory of a step, read from a gauge while it runs."""

import gc
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from ortlab._tools.comparison.findings import Memory, Moment

from .gauges import Gauge
from .task import Run, StepListener

_TIMELINE_BUCKETS = 120
_SHORT_SECONDS = 0.2
_MOST_RUNS = 10


def measure_memory(model: torch.nn.Module, step: Callable[[StepListener], Run], gauge: Gauge) -> Memory:
    """Sampling can only miss a peak, so a short step is run several times and the highest peak stands."""
    tensors = {
        tensor.data_ptr(): _nbytes(tensor) for tensor in (*model.parameters(), *model.buffers()) if _dense(tensor)
    }
    found: list[Memory] = []
    deadline = time.process_time() + _SHORT_SECONDS
    while len(found) < _MOST_RUNS and (not found or time.process_time() < deadline):
        sampler = _Sampler(gauge)
        with sampler.running(model):
            step(sampler)
        found.append(sampler.memory(weights=sum(tensors.values())))
    return max(found, key=lambda memory: memory.peak)


class _Sampler(StepListener):
    """Reads a gauge from a second thread, and at the turning points of one step."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._readings = array("d")  # time and bytes in turn; a list of tuples would show in the readings
        self._arrivals: dict[int, tuple[int, int]] = {}  # by parameter: its gradient's first reading, and bytes
        self._forward_end: int | None = None
        self._active = False

    @contextmanager
    def running(self, model: torch.nn.Module) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            while not done.is_set():
                time.sleep(self._gauge.interval)
                if self._active:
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
            yield

    def started(self) -> None:
        self._take()
        self._active = True

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None:
        if self._forward_end is None:
            self._forward_end = self._take()

    def ended(self) -> None:
        self._active = False
        self._take()

    def _arrived(self, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self._arrivals.setdefault(id(parameter), (self._take(), _nbytes(parameter.grad)))

    def _take(self) -> int:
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
        timeline = tuple(
            Moment(round(float(seconds[i]), 6), int(activations[i]), int(gradients[i])) for i in sorted(shown)
        )
        return Memory(weights, int(used[forward_end]), timeline, round(float(seconds[forward_end]), 6))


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


def _dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.nbytes if _dense(tensor) else tensor.detach().to_sparse().coalesce().values().nbytes
