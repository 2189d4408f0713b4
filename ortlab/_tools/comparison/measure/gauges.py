"""Ways to read how many bytes the process is using, whichever library allocated them."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import psutil
import torch

from ortlab._engine import providers


@dataclass(frozen=True, slots=True)
class Gauge:
    """One way to read the bytes in use, and the words for it in a result."""

    read: Callable[[], int]
    method: str
    interval: float = 2e-4  # seconds between readings


class _MallocInfo(ctypes.Structure):
    """What glibc's `mallinfo2` returns."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def gauge_for(model: torch.nn.Module) -> Gauge:
    for parameter in model.parameters():
        if parameter.is_cuda:
            read = partial(torch.cuda.memory_allocated, parameter.device)
            return Gauge(read, f"bytes allocated on {parameter.device}, sampled through the step")
    return _malloc_gauge() or _resident_gauge()


def arena_gauge() -> Gauge | None:
    """Resident memory with malloc's free pages handed back. Malloc would count an arena's untouched reserve too."""
    if _malloc_gauge() is None:
        return None
    trim = ctypes.PyDLL(None).malloc_trim
    resident = _resident_gauge()

    def read() -> int:
        trim(0)
        return resident.read()

    return Gauge(read, "resident memory", interval=5e-3)


def _resident_gauge() -> Gauge:
    process = psutil.Process()
    return Gauge(
        lambda: process.memory_info().rss,
        "growth of resident memory, sampled through the step; only a lower bound, since this system's allocator "
        "cannot be read and may reuse memory that it already holds",
    )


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
