"""PyTorch's OpenMP threads spin for milliseconds after an operator, on the cores that ORT's threads need."""

import ctypes
import os
import sys
from collections.abc import Callable

import torch

from .._torch_internals.tracing import NATIVE_LIBRARY

_SOFT_PAUSE = 1
_SECONDS_TO_RESTART_A_THREAD = 1e-4

_pause: Callable[[int], int] | None = None
if sys.platform == "linux":
    _pause = getattr(ctypes.CDLL(NATIVE_LIBRARY), "omp_pause_resource_all", None)


def rest_before(seconds: float) -> None:
    """Stops the threads ahead of a run this long, if that pays. PyTorch's next operator starts them again."""
    if _pause and seconds > _SECONDS_TO_RESTART_A_THREAD * torch.get_num_threads():
        _pause(_SOFT_PAUSE)


def _never_pause() -> None:
    """A forked child would wait for threads that it does not have."""
    global _pause
    _pause = None


if _pause:
    os.register_at_fork(after_in_child=_never_pause)
