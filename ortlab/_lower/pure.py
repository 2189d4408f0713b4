"""Operators that stand in for PyTorch's where a fragment needs one result and no randomness.

Each is also the definition against which its ONNX form is checked.
"""

import math

import torch
from torch import Tensor

from .._torch_internals.tracing import safe_softmax


def dropout(x: Tensor, keep: Tensor, p: float) -> Tensor:
    return x * (keep.to(x.dtype) / (1 - p))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    keep: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    if grouped:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.transpose(-1, -2) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf).to(scores.dtype) if mask.dtype == torch.bool else mask)
    weights = safe_softmax(scores, -1)  # a row that sees nothing gives zeros
    return (weights if keep is None else dropout(weights, keep, p)) @ value


def max_values(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return x.max(dim, keepdim).values


def min_values(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return x.min(dim, keepdim).values


def literal(values: list, shape: list[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)


def overwritten(x: Tensor, new: Tensor | float) -> Tensor:
    """What `copy_` and `fill_` leave in x, which still gets a gradient of zeros."""
    new = torch.as_tensor(new, dtype=x.dtype, device=x.device)
    return torch.where(torch.ones((), dtype=torch.bool, device=x.device), new, x)
