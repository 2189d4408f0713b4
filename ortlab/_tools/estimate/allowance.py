"""How much of a limit is taken by memory that a step's peak does not count."""

import gc
import math
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch

from ortlab._base.nested import tensors_in
from ortlab._engine import providers
from ortlab._step.units import format_bytes

_SLACK = 0.1  # of what is left; an allocator cannot use every gap
_LEAST_PROCESS = 400e6  # Python and PyTorch. Weights that are mapped from a file may not be resident yet.
_ROUNDED_TO = 50e6


@dataclass(frozen=True, slots=True)
class Allowance:
    """Made once for an estimate with a limit."""

    limit: float
    in_use: float  # now, besides the model, its gradients and its optimizer
    holder: str  # completes "... is taken by"

    @property
    def room(self) -> int:
        """The largest peak that fits."""
        return max(0, int((self.limit - self.in_use) * (1 - _SLACK)))

    def __str__(self) -> str:
        return (
            f"Outside the count: {format_bytes(self.in_use)} for {self.holder}, as measured now, and {_SLACK:.0%} of "
            f"the rest for the allocator's gaps. So a peak fits up to {format_bytes(self.room)}."
        )


def malloc_keeps_gaps(device: torch.device) -> bool:
    """By default glibc takes tensors of up to 32 MB from a heap, in which checkpoints leave gaps of many times that."""
    is_glibc = providers.for_device(device).uses_malloc and platform.libc_ver()[0] == "glibc"
    return is_glibc and "MALLOC_MMAP_THRESHOLD_" not in os.environ


def allowance_for(
    model: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], device: torch.device, limit: float
) -> Allowance:
    weights = [*model.parameters(), *model.buffers()]
    counted = [
        *weights,
        *(each.grad for each in model.parameters()),
        *(list(each.state.values()) for each in optimizers),
    ]
    own = sum(each.nbytes for each in tensors_in(counted) if each.device == device and not each.is_sparse)
    gc.collect()
    if (provider := providers.for_device(device)).uses_malloc:
        provider.release_memory()
        provider.trim_heap()
        in_use = max(psutil.Process().memory_info().rss - own, _LEAST_PROCESS)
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
    return Allowance(limit, math.ceil(max(in_use, 0) / _ROUNDED_TO) * _ROUNDED_TO, holder)
