"""Whether a model's weights keep it out of ORT, which is known before its first call."""

from collections import Counter

import torch

from ortlab._base.lists import added_up
from ortlab._ir.precision import dtype_name
from ortlab._step.step import Misfit

from . import providers
from .lower.table import wrong_dtype


def _misfit(device: torch.device, dtype: torch.dtype, share: float, provider: str | None) -> Misfit | None:
    if reason := providers.device_refusal(device) or providers.naming_refusal(device, provider):
        home = providers.default()
        if device.type == "meta":
            return Misfit("on the meta device", share, reason, f"load its weights onto {home.device_name}")
        if device.type in providers.OPTIONAL and provider is None:
            return Misfit(f"on {device.type}", share, reason, f"wrap it with provider={device.type!r}")
        return Misfit(f"on {device.type}", share, reason, f"move it to {home.device_name} with .{home.device_type}()")
    if dtype.is_floating_point and dtype in providers.for_device(device).result_types:
        return None
    if dtype == torch.float64:
        return Misfit("float64", share, wrong_dtype(dtype), "convert it and its inputs with .float()")
    cure = "use real weights" if dtype.is_complex else "load it unquantized, in bfloat16, float16 or float32"
    return Misfit(dtype_name(dtype), share, wrong_dtype(dtype), cure, is_quantized=not dtype.is_complex)


def _elements_by_kind(model: torch.nn.Module) -> Counter[tuple[torch.device, torch.dtype]]:
    weights = (each for each in model.parameters() if not torch.nn.parameter.is_lazy(each))
    return added_up(((each.device, each.dtype), each.numel()) for each in weights)


def main_kind(model: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and dtype of most of its weights."""
    sizes = _elements_by_kind(model)
    return max(sizes, key=sizes.__getitem__, default=(providers.default().device, torch.float32))


def misfit_of(model: torch.nn.Module, provider: str | None = None) -> Misfit | None:
    """The largest part of the weights that ORT cannot read, if there is any."""
    by_kind = _elements_by_kind(model).items()
    sizes = added_up(((torch.device(device.type), dtype), size) for (device, dtype), size in by_kind)
    found = (_misfit(*kind, size / sizes.total(), provider) for kind, size in sizes.most_common() if size)
    return next(filter(None, found), None)


def stays_in_pytorch(model: torch.nn.Module, provider: str | None = None) -> bool:
    """Whether ORT cannot read most of its weights."""
    misfit = misfit_of(model, provider)
    return misfit is not None and misfit.is_most
