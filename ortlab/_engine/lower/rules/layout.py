"""Operators that move or relabel data without arithmetic, and factories such as `zeros` and `arange`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import sympy
import torch

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, is_static, numel, replaced, tidy


@rule(
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten.using_ints", "unflatten.int", "ravel"),
    *("squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze"),
)
def reshape(g: Builder, x: Term, *_: Any) -> Term:
    return x.reshape(*g.result.shape)


@rule(pure.autocast)
@rule("alias", "clone", "contiguous", "_to_copy", "to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as")
def convert(g: Builder, x: Term, *_: Any) -> Term:
    return x.cast(g.result.dtype)


@rule("detach", pure.detach)
def detach(g: Builder, x: Term) -> Term:
    return x.detach()


@rule("expand", "expand_as", "broadcast_to")
def expand(g: Builder, x: Term, *_: Any) -> Term:
    return x.expand(g.result.shape)


@rule("permute")
def permute(g: Builder, x: Term, order: Sequence[int]) -> Term:
    return x.permute(*map(x.axis, order))


@rule("transpose.int", "mT")
def transpose(g: Builder, x: Term, first: int = -1, second: int = -2) -> Term:
    return x.swap(first, second)


@rule("t", "numpy_T")
def reverse_axes(g: Builder, x: Term) -> Term:
    return x.permute(*reversed(range(x.rank)))


def from_start(index: Dim, size: Dim) -> Dim:
    """A negative index counts from the end. The sign of a symbolic one may not be known until it runs."""
    is_negative = index < 0 if isinstance(index, int) else index.is_negative
    if is_negative is None:
        return sympy.Piecewise((index + size, index < 0), (index, True))
    return index + size if is_negative else index


def slice_start(start: Dim | None, size: Dim) -> Dim:
    return tidy(sympy.Max(from_start(start or 0, size), 0))


@rule("slice.Tensor", "narrow")
def take_slice(g: Builder, x: Term, dim: int, start: Dim, _: Dim, step: Dim = 1) -> Term:
    require(isinstance(step, int), "its step changes between calls")
    axis = x.axis(dim)
    return x.narrow(axis, slice_start(start, x.shape[axis]), g.result.shape[axis], step)


@rule("select.int")
def select(g: Builder, x: Term, dim: int, index: Dim) -> Term:
    return x.narrow(x.axis(dim), from_start(index, x.shape[dim]), 1).reshape(*g.result.shape)


@rule("cat")
def cat(g: Builder, parts: Sequence[Term], dim: int) -> Term:
    return joined([part.cast(g.result.dtype) for part in parts], parts[0].axis(dim))


def joined(parts: Sequence[Term], axis: int) -> Term:
    def gradient(at: int) -> Any:
        return lambda dy: dy.narrow(axis, tidy(sum(part.shape[axis] for part in parts[:at])), parts[at].shape[axis])

    return parts[0].g.concat(parts, axis).with_gradient(*((part, gradient(at)) for at, part in enumerate(parts)))


@rule("stack")
def stack(g: Builder, parts: Sequence[Term], dim: int) -> Term:
    axis = dim % len(g.result.shape)
    return cat(g, [part.reshape(*replaced(g.result.shape, axis, 1)) for part in parts], axis)


@rule("repeat")
def repeat(g: Builder, x: Term, counts: Sequence[Dim]) -> Term:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    narrow = [size for dim in shape for size in (1, dim)]
    wide = [size for pair in zip(counts, shape, strict=True) for size in pair]
    kept = [at for at, size in enumerate(wide) if size != 1]
    return x.reshape(*(narrow[at] for at in kept)).expand([wide[at] for at in kept]).reshape(*g.result.shape)


@rule("repeat_interleave.self_int")
def repeat_interleave(g: Builder, x: Term, count: Dim, dim: int | None, output_size: Any) -> Term:
    after = x.rank if dim is None else x.axis(dim) + 1
    spaced = x.reshape(*x.shape[:after], 1, *x.shape[after:])
    return spaced.expand(replaced(spaced.shape, spaced.rank - len(x.shape[after:]) - 1, count)).reshape(*g.result.shape)


def flipped(x: Term, axes: Sequence[int]) -> Term:
    axes = [x.axis(axis) for axis in axes if x.rank and x.shape[axis] != 1]
    if not axes:
        return x
    bounds = [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes)
    return x.g.op("Slice", x, *map(x.g.sizes, bounds))


@rule("flip")
def flip(g: Builder, x: Term, dims: Sequence[int]) -> Term:
    return flipped(x, dims).with_gradient((x, lambda dy: flipped(dy, dims)))


@rule("roll")
def roll(g: Builder, x: Term, shifts: Sequence[int], dims: Sequence[int]) -> Term:
    require(dims and x.rank and is_static([*shifts, *(x.shape[dim] for dim in dims)]), "its axes are not fixed")
    for shift, dim in zip(shifts, dims, strict=True):
        axis, size = x.axis(dim), x.shape[dim]
        if shift := shift % size:
            x = cat(g, [x.narrow(axis, size - shift, shift), x.narrow(axis, 0, size - shift)], axis)
    return x


def _triangle(upper: int, g: Builder, x: Term, diagonal: Dim) -> Term:
    def keep(y: Term) -> Term:
        wide = y.cast(torch.int64) if y.dtype == torch.bool else y
        return g.op("Trilu", wide, g.lift(diagonal, torch.int64), upper=upper)

    return keep(x).with_gradient((x, keep))


rule("triu")(partial(_triangle, 1))
rule("tril")(partial(_triangle, 0))


@rule("pixel_shuffle")
def pixel_shuffle(g: Builder, x: Term, factor: int) -> Term:
    tiles = x.reshape(numel(g.result.shape[:-2]), factor, factor, *x.shape[-2:])
    return tiles.permute(0, 3, 1, 4, 2).reshape(*g.result.shape)


@rule("pixel_unshuffle")
def pixel_unshuffle(g: Builder, x: Term, factor: int) -> Term:
    *_, height, width = g.result.shape
    tiles = x.reshape(numel(x.shape[:-2]), height, factor, width, factor)
    return tiles.permute(0, 2, 4, 1, 3).reshape(*g.result.shape)


def _filled(g: Builder, value: Any) -> Term:
    return g.full(g.result.shape, value, g.result.dtype)


rule("zeros", "zeros_like", "new_zeros")(lambda g, *_: _filled(g, 0))
rule("ones", "ones_like", "new_ones")(lambda g, *_: _filled(g, 1))
rule("full", "full_like")(lambda g, like, value, *_: _filled(g, value))
rule("new_full")(lambda g, like, size, value, *_: _filled(g, value))
rule("scalar_tensor")(lambda g, value, *_: _filled(g, value))


@rule(pure.literal)
def literal(g: Builder, values: list, shape: list[int], *_: Any) -> Term:
    return g.constant(values, g.result.dtype).reshape(*shape)


@rule("arange.start_step")
def arange(g: Builder, start: Dim, end: Dim, step: Dim, *_: Any) -> Term:
    widest_float = torch.float64 if g.regime.provider.has_float64 else torch.float32
    wide = widest_float if any(isinstance(bound, float) for bound in (start, end, step)) else torch.int64
    require(wide == torch.int64 or g.result.dtype == torch.float32, "its bounds are not integers")
    values = g.arange(g.result.shape[0]).cast(wide)
    values = values if step == 1 else values * step
    return values if start == 0 else values + start


rule("arange")(lambda g, end, *_: arange(g, 0, end, 1))
rule("arange.start")(lambda g, start, end, *_: arange(g, start, end, 1))
