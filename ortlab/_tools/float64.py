"""Runs a step in float64, whatever dtypes its model, its inputs and its code name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ortlab._base.nested import leaves, substitute
from ortlab._ir.precision import HALF

_NARROW = *HALF, torch.float32
_CASTS = torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16


class HalfPrecisionSpotter(TorchFunctionMode):
    """Notes the first half-precision dtype that is computed, be it the model's own or autocast's."""

    dtype: torch.dtype | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.dtype is None and isinstance(result, torch.Tensor) and result.dtype in HALF:
            self.dtype = result.dtype
        return result


class _Widening(TorchFunctionMode):
    """Gives every call of PyTorch float64 tensors and dtypes. That also switches autocast off, which spares float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        tensors = leaves(args, torch.Tensor)
        # A draw in another dtype would give other numbers.
        if name in ("__get__", "__set__", "backward", "requires_grad_") or name.startswith("rand"):
            return func(*args, **kwargs)
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        # A write must reach the tensor itself, so its operands take that tensor's dtype.
        wide = tensors[0].dtype if is_write and tensors and tensors[0].dtype in _NARROW else torch.float64

        def widened(value: torch.Tensor | torch.dtype) -> Any:
            if isinstance(value, torch.dtype):
                return wide if value in _NARROW else value
            return value.to(wide) if value.is_floating_point() else value

        args, kwargs = substitute((args, kwargs), (torch.Tensor, torch.dtype), widened)
        return args[0] if func in _CASTS and args[0].dtype == wide else func(*args, **kwargs)


@contextmanager
def in_float64(model: torch.nn.Module) -> Iterator[None]:
    """The weights and buffers are float64 copies meanwhile, and end without gradients."""
    narrow = [(each, each.data) for each in (*model.parameters(), *model.buffers()) if each.dtype in _NARROW]
    try:
        for tensor, data in narrow:
            tensor.data = data.double()
        with _Widening():
            yield
    finally:
        for tensor, data in narrow:
            tensor.grad = None
            tensor.data = data
