"""The arithmetic in one forward call of an operator."""

from collections.abc import Sequence
from typing import Any

import torch

from .._ir.dims import Dim, numel, tidy
from .._torch_internals.tracing import to_dim


def _size(sizes: Sequence[Any]) -> Dim:
    return numel(map(to_dim, sizes))


def count_flops(name: str, args: Sequence[Any], result: Any) -> Dim:
    """Two for each multiply-add of a product or convolution, and otherwise one for each element written."""
    first = result[0] if isinstance(result, list | tuple) and result else result
    if not isinstance(first, torch.Tensor):
        return 0
    written = _size(first.shape)
    if name in ("linear", "matmul", "mm", "bmm", "mv", "dot", "grouped_mm", "addmm", "baddbmm"):
        return tidy(2 * written * _size(args[name.endswith(("addmm", "addbmm"))].shape[-1:]))
    if name.startswith("conv") and name.endswith("d"):
        return tidy(2 * (_size(args[0].shape) if "transpose" in name else written) * _size(args[1].shape[1:]))
    if name.endswith("attention"):
        query, key, value = args[:3]
        return tidy(2 * _size(query.shape[:-1]) * to_dim(key.shape[-2]) * to_dim(query.shape[-1] + value.shape[-1]))
    return written
