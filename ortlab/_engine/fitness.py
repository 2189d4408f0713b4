"""Whether a model's weights keep it out of ORT, which is known before its first call."""

from collections import Counter

import torch

from ortlab._ir.precision import FLOATS, dtype_name
from ortlab._step.step import Misfit

from .lower.reasons import wrong_device, wrong_dtype


def _misfit(device: torch.device, dtype: torch.dtype, share: float) -> Misfit | None:
    if device.type == "meta":
        return Misfit("on the meta device", share, wrong_device(device), "load its weights onto the CPU")
    if device.type != "cpu":
        return Misfit(f"on {device.type}", share, wrong_device(device), "move it to the CPU with .cpu()")
    if dtype == torch.float64:
        return Misfit("float64", share, wrong_dtype(dtype), "convert it and its inputs with .float()")
    if dtype not in FLOATS:
        cure = "use real weights" if dtype.is_complex else "load it unquantized, in bfloat16, float16 or float32"
        return Misfit(dtype_name(dtype), share, wrong_dtype(dtype), cure)
    return None


def _elements_by_kind(model: torch.nn.Module) -> Counter[tuple[torch.device, torch.dtype]]:
    sizes: Counter[tuple[torch.device, torch.dtype]] = Counter()
    for weight in model.parameters():
        if not torch.nn.parameter.is_lazy(weight):
            sizes[weight.device, weight.dtype] += weight.numel()
    return sizes


def main_kind(model: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of most of its weights."""
    sizes = _elements_by_kind(model)
    return max(sizes, key=sizes.__getitem__, default=(torch.device("cpu"), torch.float32))


def misfit_of(model: torch.nn.Module) -> Misfit | None:
    """The largest part of the weights that ORT cannot read, if there is any."""
    sizes: Counter[tuple[torch.device, torch.dtype]] = Counter()
    for (device, dtype), size in _elements_by_kind(model).items():
        sizes[torch.device(device.type), dtype] += size
    found = (_misfit(*kind, size / sizes.total()) for kind, size in sizes.most_common() if size)
    return next(filter(None, found), None)


def stays_in_pytorch(model: torch.nn.Module) -> bool:
    """Whether ORT cannot read most of its weights. Recompute is then up to PyTorch's checkpointing."""
    misfit = misfit_of(model)
    return misfit is not None and misfit.is_most
