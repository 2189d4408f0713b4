"""Padding and interpolation."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ortlab._base.torch_internals.tracing import without_modes
from ortlab._engine.lower.table import overload, require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, is_static, numel, replaced

from .layout import flip, joined

_LONGEST_AXIS = 1024  # a resized axis costs one multiplication for each of its input's positions


@rule("constant_pad_nd")
def constant_pad(g: Builder, x: Term, amounts: Sequence[Dim], value: Any) -> Term:
    require(all(sympy.sympify(amount).is_nonnegative for amount in amounts), "its padding may be negative")
    before, after = amounts[::2][::-1], amounts[1::2][::-1]

    def gradient(dy: Term) -> Term:
        for axis, start in enumerate(before, x.rank - len(before)):
            dy = dy.narrow(axis, start, x.shape[axis])
        return dy

    return x.pad(before, after, value).with_gradient((x, gradient))


def _border(x: Term, axis: int, width: int, mode: str, at_end: bool) -> Term:
    size = x.shape[axis]
    if mode == "circular":
        return x.narrow(axis, 0 if at_end else size - width, width)
    if mode == "replicate":
        return x.narrow(axis, size - 1 if at_end else 0, 1).expand(replaced(x.shape, axis, width))
    return flip(x.g, x.narrow(axis, size - 1 - width if at_end else 1, width), [axis])


@rule("pad")
def pad(g: Builder, x: Term, amounts: Sequence[Dim], mode: str, value: float | None) -> Term:
    if mode == "constant":
        return constant_pad(g, x, amounts, value or 0)
    require(is_static(amounts) and min(amounts) >= 0, "its padding is negative, or changes between calls")
    for at, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = x.rank - 1 - at
        first = [_border(x, axis, before, mode, at_end=False)] if before else []
        last = [_border(x, axis, after, mode, at_end=True)] if after else []
        x = joined([*first, x, *last], axis)
    return x


def resampled(x: Term, shape: Sequence[Dim], resize: Callable[[torch.Tensor, int], torch.Tensor]) -> Term:
    """One matrix product for each axis after the second. `resize` is PyTorch's operator along one axis."""
    g, sizes = x.g, [*x.shape[2:], *shape[2:]]
    require(x.dtype == torch.float32, "ORT's matrix products are for floats")
    require(is_static(sizes), "ORT has no gradient for resizing images whose size changes between calls")
    require(max(sizes) <= _LONGEST_AXIS, f"ORT has no gradient for resizing an axis longer than {_LONGEST_AXIS}")
    g.doubts.append(x.reduce("ReduceSum", range(x.rank)).name)  # a product would spread a NaN along its row
    for axis in range(2, x.rank):
        old, new = x.shape[axis], shape[axis]
        with without_modes():
            units = torch.eye(old, dtype=torch.float32, device="cpu")
            matrix = resize(units.reshape(replaced((old, *[1] * (x.rank - 1)), axis, old)), axis).reshape(old, new)
            weights = g.constant(matrix.numpy(), torch.float32)
        rows = x.swap(axis, -1)
        product = g.op("Gemm", rows.reshape(numel(rows.shape[:-1]), old), weights)
        x = product.reshape(*rows.shape[:-1], new).swap(axis, -1)
    return x


def _repeated(x: Term, ratios: Sequence[int]) -> Term:
    spaced = x.reshape(*x.shape[:2], *(size for dim in x.shape[2:] for size in (dim, 1)))
    return spaced.expand([*x.shape[:2], *(size for pair in zip(x.shape[2:], ratios, strict=True) for size in pair)])


def _interpolation(name: str) -> Callable[..., Term]:
    def lower(g: Builder, x: Term, size: Any, *options: Any) -> Term:
        *corners, factors = options
        shape = g.result.shape
        ratios = factors or [sympy.sympify(new) / old for new, old in zip(shape[2:], x.shape[2:], strict=True)]
        if "nearest" in name and all(sympy.sympify(ratio).is_number and ratio == int(ratio) for ratio in ratios):
            return _repeated(x, [int(ratio) for ratio in ratios]).reshape(*shape)

        def resize(units: torch.Tensor, axis: int) -> torch.Tensor:
            def only(values: Any, neutral: Any) -> Any:
                return values and [value if at == axis else neutral for at, value in enumerate(values, 2)]

            return overload(name)(units, only(size, 1), *corners, only(factors, 1.0))

        return resampled(x, shape, resize)

    return lower


for _kind in "nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d", "bicubic2d":
    rule(f"upsample_{_kind}.vec")(_interpolation(f"upsample_{_kind}.vec"))
