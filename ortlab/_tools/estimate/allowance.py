"""How much of a limit is taken by memory that a step's peak does not count."""

import gc
import math
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ortlab._base.nested import tensors_in
from ortlab._engine import providers
from ortlab._engine.forecast.forecast import Outcome
from ortlab._step.units import format_bytes

_SLACK = 0.1  # of what is left, for the estimate's error and for gaps that it does not foresee
_STILL_TO_COME = 100e6  # the estimate's own plots, and a wrapper's traces and sessions
_CUDA_CONTEXT = 1e9  # on the safe side: with its kernels it takes 0.3 to 0.6 GB, and workspaces come on top
_ROUNDED_TO = 50e6


@dataclass(frozen=True, slots=True)
class Allowance:
    """Made once for an estimate with a limit."""

    limit: float
    in_use: float  # now, besides the model, its gradients and its optimizer
    holder: str  # completes "... is taken by"
    unused_heap: int | None = None  # bytes that earlier work has freed; None if malloc keeps no gaps

    def gaps(self, outcome: Outcome) -> int:
        return 0 if self.unused_heap is None else outcome.timeline.malloc_gaps(outcome.nbytes, self.unused_heap)

    @property
    def room(self) -> int:
        """The largest peak that fits, with malloc's gaps."""
        return max(0, int((self.limit - self.in_use) * (1 - _SLACK)))

    def __str__(self) -> str:
        peak = "a peak fits" if self.unused_heap is None else "a peak and its gaps fit"
        return (
            f"Outside the count: {format_bytes(self.in_use)} for {self.holder}, and {_SLACK:.0%} of "
            f"the rest as a margin. So {peak} up to {format_bytes(self.room)}."
        )


def malloc_keeps_gaps(device: torch.device) -> bool:
    """By default glibc takes tensors of up to 32 MB from a heap, in which checkpoints leave gaps of many times that."""
    is_glibc = providers.for_device(device).uses_malloc and platform.libc_ver()[0] == "glibc"
    return is_glibc and "MALLOC_MMAP_THRESHOLD_" not in os.environ


def _not_yet_read(weights: Sequence[torch.Tensor], mappings: Sequence[Any]) -> int:
    """Weights that are mapped from a file, as `from_pretrained` leaves them, take no memory until they are read."""
    places = [(each.data_ptr(), each.nbytes) for each in weights]
    missing = 0
    for mapping in (each for each in mappings if each.path.startswith("/")):
        start, end = (int(each, 16) for each in mapping.addr.split("-"))
        missing += min(mapping.size - mapping.rss, sum(size for place, size in places if start <= place < end))
    return missing


def allowance_for(
    model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], device: torch.device, limit: float
) -> Allowance:
    if device == providers.ABSENT_GPU:
        return Allowance(limit, _CUDA_CONTEXT, "the CUDA context and the workspaces of cuBLAS and cuDNN, as assumed")
    weights = [*model.parameters(), *model.buffers()]
    gradients = [each.grad for each in model.parameters()]
    counted = weights, gradients, [each.state for each in optimizers]
    own = sum(each.nbytes for each in tensors_in(counted) if each.device == device and not each.is_sparse)
    unused_heap = None
    gc.collect()
    if (provider := providers.for_device(device)).uses_malloc:
        provider.release_memory()
        provider.trim_heap()
        mappings = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
        if malloc_keeps_gaps(device):
            unused_heap = sum(each.size - each.rss for each in mappings if each.path == "[heap]")
        in_use = psutil.Process().memory_info().rss + _not_yet_read(weights, mappings) - own + _STILL_TO_COME
        holder = "the interpreter, its libraries and your data"
    elif device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        in_use = total - free - torch.cuda.memory_reserved(device) + torch.cuda.memory_allocated(device) - own
        holder = "the CUDA context, other processes and your other tensors"
    elif device.type == "mps":
        in_use = psutil.Process().memory_info().rss + torch.mps.current_allocated_memory() - own
        holder = "the interpreter and your other tensors, which share the GPU's memory"
    else:
        in_use = torch.accelerator.memory_allocated(device) - own
        holder = "your other tensors, but not the driver"
    rounded = math.ceil(max(in_use, 0) / _ROUNDED_TO) * _ROUNDED_TO
    return Allowance(limit, rounded, f"{holder}, as measured now", unused_heap)
