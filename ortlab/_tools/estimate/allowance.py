"""How much of a limit is taken by memory that a step's peak does not count."""

import gc
import math
import os
import platform
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch.optim import Optimizer

from ortlab._base.nested import tensors_in
from ortlab._engine import providers
from ortlab._step.units import format_bytes

_SLACK = 0.1  # of what is left, for the estimate's error and for gaps that it does not foresee
_STILL_TO_COME = 100e6  # the estimate's own plots, and a wrapper's traces and sessions
_CUDA_CONTEXT = 1e9  # on the safe side: with its kernels it takes 0.3 to 0.6 GB, and workspaces come on top
_ROUNDED_TO = 50e6


class Allowance:
    """Made once for an estimate with a limit."""

    def __init__(self, limit: float, model: torch.nn.Module, optimizers: list[Optimizer], device: torch.device) -> None:
        self.limit = limit
        self.unused_heap: int | None = None  # bytes that earlier work has freed; None if malloc keeps no gaps
        in_use, holder = self._in_use(model, optimizers, device)
        in_use = math.ceil(max(in_use, 0) / _ROUNDED_TO) * _ROUNDED_TO
        self.room = max(0, int((limit - in_use) * (1 - _SLACK)))  # the largest peak that fits, with malloc's gaps
        peak = "a peak fits" if self.unused_heap is None else "a peak and its gaps fit"
        self.in_words = (
            f"Outside the count: {format_bytes(in_use)} for {holder}, and {_SLACK:.0%} of "
            f"the rest as a margin. So {peak} up to {format_bytes(self.room)}."
        )

    def _in_use(self, model: torch.nn.Module, optimizers: list[Optimizer], device: torch.device) -> tuple[float, str]:
        """The bytes besides the model, its gradients and its optimizer, and what takes them."""
        if device == providers.ABSENT_GPU:
            return _CUDA_CONTEXT, "the CUDA context and the workspaces of cuBLAS and cuDNN, as assumed"
        weights = [*model.parameters(), *model.buffers()]
        counted = weights, [each.grad for each in model.parameters()], [each.state for each in optimizers]
        own = sum(each.nbytes for each in tensors_in(counted) if each.device == device and not each.is_sparse)
        gc.collect()
        if (provider := providers.for_device(device)).uses_malloc:
            provider.release_memory()
            provider.trim_heap()
            mappings = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
            if malloc_keeps_gaps(device):
                self.unused_heap = sum(each.size - each.rss for each in mappings if each.path == "[heap]")
            total = psutil.Process().memory_info().rss + _not_yet_read(weights, mappings) + _STILL_TO_COME
            holder = "the interpreter, its libraries and your data"
        elif device.type == "cuda":
            free, whole = torch.cuda.mem_get_info(device)
            total = whole - free - torch.cuda.memory_reserved(device) + torch.cuda.memory_allocated(device)
            holder = "the CUDA context, other processes and your other tensors"
        elif device.type == "mps":
            total = psutil.Process().memory_info().rss + torch.mps.current_allocated_memory()
            holder = "the interpreter and your other tensors, which share the GPU's memory"
        else:
            total = torch.accelerator.memory_allocated(device)
            holder = "your other tensors, but not the driver"
        return total - own, f"{holder}, as measured now"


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
