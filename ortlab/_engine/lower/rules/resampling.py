"""Operators that change the size of an image: padding, interpolation and pooling."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import sympy
import torch

from ortlab._base.torch_internals.tracing import without_modes
from ortlab._engine.lower.table import overload, per_axis, require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, Shape, is_static, numel, replaced
from ortlab._ir.graph import Type

from .convolution import Window, input_gradient, with_batch_axis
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
    x.check_finite()  # a product would spread a NaN along its row
    for axis in range(2, x.rank):
        old, new = x.shape[axis], shape[axis]
        with without_modes():
            units = torch.from_numpy(np.eye(old, dtype=np.float32))
            matrix = resize(units.reshape(replaced((old, *[1] * (x.rank - 1)), axis, old)), axis).reshape(old, new)
            weights = g.constant(matrix.numpy(), torch.float32)
        rows = x.swap(axis, -1)
        product = g.op("Gemm", rows.reshape(numel(rows.shape[:-1]), old), weights)
        x = product.reshape(*rows.shape[:-1], new).swap(axis, -1)
    return x


def _repeated(x: Term, ratios: Sequence[int]) -> Term:
    spaced = x.reshape(*x.shape[:2], *(size for dim in x.shape[2:] for size in (dim, 1)))
    return spaced.expand([*x.shape[:2], *(size for pair in zip(x.shape[2:], ratios, strict=True) for size in pair)])


def _interpolation(name: str, g: Builder, x: Term, size: Any, *options: Any) -> Term:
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


for _kind in "nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d", "bicubic2d":
    rule(f"upsample_{_kind}.vec")(partial(_interpolation, f"upsample_{_kind}.vec"))


def _rounded_up(window: Window, x: Term, shape: Shape, kernel: Any) -> Window:
    """With the padding that `ceil_mode` implies. ORT's own option can give one window too many."""
    spans = window.spans(tuple(per_axis(kernel, x.rank - 2)))
    if not is_static(x.shape[2:]):
        after = [pad + step - 1 for pad, step in zip(window.before, window.strides, strict=True)]
        require(all(map(operator.lt, after, spans)), "with ceil_mode, a window may hold only padding")
        return replace(window, after=after)
    axes = zip(x.shape[2:], shape[2:], window.strides, spans, window.before, strict=True)
    return replace(window, after=[max((new - 1) * step + span - old - pad, pad) for old, new, step, span, pad in axes])


def unpooled(dy: Term, positions: Term, shape: Shape) -> Term:
    """The positions count through the whole input."""
    flat = [each.reshape(numel(dy.shape)) for each in (positions, dy)]
    return dy.g.op("ScatterElements", dy.g.full([numel(shape)], 0), *flat, reduction="add").reshape(*shape)


def _max_pool(
    rank: int, g: Builder, x: Term, kernel: Any, strides: Any, padding: Any, dilations: Any, ceil: bool
) -> Term:
    x, shape = with_batch_axis(x, rank)
    window = Window.of(rank, strides or kernel, padding, dilations, 1)
    attributes = (_rounded_up(window, x, shape, kernel) if ceil else window).attributes()
    require(set(attributes["dilations"]) == {1} or not any(attributes["pads"]), "a window may hold only padding")
    del attributes["group"]
    if g.regime.provider.has_pytorch:  # ORT's kernel skips NaN and -inf; a file has a branch of its own for them
        x.check_finite()
    results = [Type(x.dtype, shape), Type(torch.int64, shape)]
    y, positions = g.multi("MaxPool", [x], results, kernel_shape=per_axis(kernel, rank), **attributes)
    if not is_static(x.shape[1:]):  # ORT's gradient kernel takes its size from the graph, and would crash
        y = y.with_gradient((x, lambda dy: unpooled(dy, positions, x.shape)))
    return y.reshape(*g.result.shape)


def _average(x: Term, shape: Shape, kernel: list[int], window: Window, with_padding: bool) -> Term:
    g = x.g
    options = {"kernel_shape": kernel, "strides": window.strides, "pads": window.before + window.after}

    def gradient(dy: Term) -> Term:
        """ORT's kernel misplaces it in three dimensions, so it is spread by a convolution."""
        if not with_padding and any(window.before):
            ones = g.full((1, 1, *x.shape[2:]), 1)
            dy = dy / ones.apply("AveragePool", shape=(1, 1, *shape[2:]), count_include_pad=1, **options)
        planes = numel(shape[:2])
        share = g.full((1, 1, *kernel), 1 / numel(kernel))
        dx = input_gradient(dy.reshape(planes, 1, *shape[2:]), share, window, (planes, 1, *x.shape[2:]))
        return dx.reshape(*x.shape)

    y = x.apply("AveragePool", shape=shape, count_include_pad=int(with_padding), **options)
    return y.with_gradient((x, gradient))


def _average_pool(rank: int, g: Builder, x: Term, kernel: Any, strides: Any, padding: Any, *options: Any) -> Term:
    ceil, with_padding, *divisor = options
    require(divisor in ([], [None]), "ORT has no divisor_override")
    x, shape = with_batch_axis(x, rank)
    window = Window.of(rank, strides or kernel, padding, [1], 1)
    require(not ceil or _rounded_up(window, x, shape, kernel) == window, "ORT averages a partial window differently")
    return _average(x, shape, per_axis(kernel, rank), window, with_padding).reshape(*g.result.shape)


def _uneven_average(x: Term, shape: Shape) -> Term:
    """Sums first and divides afterwards: seven sevenths of 1 would add up to more than 1."""
    rank = x.rank - 2
    counts = np.ones(())
    pool = overload(f"adaptive_avg_pool{rank}d")

    def members(units: torch.Tensor, axis: int) -> torch.Tensor:
        return pool(units, replaced((1,) * rank, axis - 2, shape[axis])).sign()

    sums = resampled(x, shape, members)
    for old, new in zip(x.shape[2:], shape[2:], strict=True):
        edges = np.arange(new + 1) * old / new
        counts = np.multiply.outer(counts, np.ceil(edges[1:]) - np.floor(edges[:-1]))
    return sums / x.g.constant(counts, x.dtype)


def _adaptive_average_pool(rank: int, g: Builder, x: Term, size: Sequence[int]) -> Term:
    x, shape = with_batch_axis(x, rank)
    if numel(shape[2:]) == 1:
        return x.mean(range(2, x.rank)).reshape(*g.result.shape)
    pairs = list(zip(x.shape[2:], shape[2:], strict=True))
    if not is_static(x.shape[2:] + shape[2:]) or any(old % new for old, new in pairs):
        return _uneven_average(x, shape).reshape(*g.result.shape)
    kernel = [old // new for old, new in pairs]
    return _average(x, shape, kernel, Window.of(rank, kernel, [0], [1], 1), True).reshape(*g.result.shape)


for _rank in 1, 2, 3:
    rule(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
