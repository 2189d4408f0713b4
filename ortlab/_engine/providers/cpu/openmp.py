"""Shares the cores between ORT's threads and PyTorch's OpenMP threads."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator

import torch

from ortlab._base.torch_internals.tracing import NATIVE_LIBRARY

_SOFT_PAUSE = 1
_SECONDS_TO_RESTART_A_THREAD = 1e-4

_library = ctypes.CDLL(NATIVE_LIBRARY) if sys.platform == "linux" else None
_pause: Callable[[int], int] | None = getattr(_library, "omp_pause_resource_all", None)


def _cores_of_places() -> set[int]:
    """The cores that OpenMP binds its threads to, or none if it does not bind them."""
    if _library is None or not hasattr(_library, "omp_get_num_places") or not _library.omp_get_proc_bind():
        return set()
    cores: set[int] = set()
    for place in range(_library.omp_get_num_places()):
        found = (ctypes.c_int * _library.omp_get_place_num_procs(place))()
        _library.omp_get_place_proc_ids(place, found)
        cores.update(found)
    return cores


@contextlib.contextmanager
def on_all_cores() -> Iterator[None]:
    """OMP_PROC_BIND binds this thread to one core, and the threads that it starts would inherit that."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and (cores := _cores_of_places()):
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cores)
        yield


def rest_before(seconds: float) -> None:
    """Stops the threads ahead of a run this long, if that pays: they spin for milliseconds after an operator.

    PyTorch's next operator starts them again.
    """
    if _pause and seconds > _SECONDS_TO_RESTART_A_THREAD * torch.get_num_threads():
        _pause(_SOFT_PAUSE)


def _never_pause() -> None:
    """A forked child would wait for threads that it does not have."""
    global _pause
    _pause = None


if _pause:
    os.register_at_fork(after_in_child=_never_pause)
