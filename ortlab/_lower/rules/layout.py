"""Operators that move or relabel data without arithmetic."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ..builder import Builder, Term
from ..dims import Dim, is_static, replaced, tidy
from ..table import require, rule


@rule(
    *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten.using_ints", "unflatten.int", "ravel"),
    *("squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze"),
)
def reshape(g: Builder, x: Term, *_: Any) -> Term:
    return x.reshape(*g.result.shape)


@rule("alias", "clone", "contiguous", "_to_copy", "to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as")
def convert(g: Builder, x: Term, *_: Any) -> Term:
    return x.cast(g.result.dtype)


@rule("detach")
def detach(g: Builder, x: Term) -> Term:
    return x.detach()


@rule("expand", "expand_as", "broadcast_to")
def expand(g: Builder, x: Term, *_: Any) -> Term:
    return x.expand(g.result.shape)


@rule("permute")
def permute(g: Builder, x: Term, order: Sequence[int]) -> Term:
    return x.permute(*map(x.axis, order))


@rule("transpose.int", "swapaxes", "swapdims")
def transpose(g: Builder, x: Term, first: int, second: int) -> Term:
    return x.swap(first, second)


@rule("t", "numpy_T")
def reverse_axes(g: Builder, x: Term) -> Term:
    return x.permute(*reversed(range(x.rank)))


@rule("mT")
def transpose_matrices(g: Builder, x: Term) -> Term:
    return x.swap(-1, -2)


@rule("movedim.int", "moveaxis.int")
def move_axis(g: Builder, x: Term, source: int, destination: int) -> Term:
    order = list(range(x.rank))
    if order:
        order.insert(x.axis(destination), order.pop(source))
    return x.permute(*order)


def _from_start(index: Dim, size: Dim) -> Dim:
    negative = index < 0 if isinstance(index, int) else index.is_negative
    return sympy.Piecewise((index + size, index < 0), (index, True)) if negative is None else index + size * negative


@rule("slice.Tensor")
def take_slice(g: Builder, x: Term, dim: int, start: Dim, end: Dim, step: Dim) -> Term:
    require(isinstance(step, int), "its step changes between calls")
    axis = x.axis(dim)
    first = _from_start(start or 0, x.shape[axis])
    return x.narrow(axis, tidy(sympy.Max(first, 0)), g.result.shape[axis], step)


@rule("narrow")
def narrow(g: Builder, x: Term, dim: int, start: Dim, length: Dim) -> Term:
    return take_slice(g, x, dim, start, None, 1)


@rule("select.int")
def select(g: Builder, x: Term, dim: int, index: Dim) -> Term:
    return x.narrow(x.axis(dim), _from_start(index, x.shape[dim]), 1).reshape(*g.result.shape)


@rule("cat", "concat", "concatenate")
def cat(g: Builder, parts: Sequence[Term], dim: int) -> Term:
    parts, axis = [part.cast(g.result.dtype) for part in parts], parts[0].axis(dim)

    def gradient(at: int) -> Any:
        return lambda dy: dy.narrow(axis, tidy(sum(part.shape[axis] for part in parts[:at])), parts[at].shape[axis])

    return g.concat(parts, axis).with_gradient(*((part, gradient(at)) for at, part in enumerate(parts)))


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


@rule("constant_pad_nd")
def constant_pad(g: Builder, x: Term, amounts: Sequence[Dim], value: Any) -> Term:
    require(all(sympy.sympify(amount).is_nonnegative for amount in amounts), "its padding may be negative")
    before, after = amounts[::2][::-1], amounts[1::2][::-1]

    def gradient(dy: Term) -> Term:
        for axis, start in enumerate(before, x.rank - len(before)):
            dy = dy.narrow(axis, start, x.shape[axis])
        return dy

    return x.pad(before, after, value).with_gradient((x, gradient))


@rule("pad")
def pad(g: Builder, x: Term, amounts: Sequence[Dim], mode: str, value: float | None) -> Term:
    require(mode == "constant", f"ORT has no gradient for {mode} padding")
    return constant_pad(g, x, amounts, value or 0)


def _triangle(upper: int) -> Any:
    def lower(g: Builder, x: Term, diagonal: Dim) -> Term:
        def keep(y: Term) -> Term:
            wide = y.cast(torch.int64) if y.dtype == torch.bool else y
            return g.op("Trilu", wide, g.lift(diagonal, torch.int64), upper=upper)

        return keep(x).with_gradient((x, keep))

    return lower


rule("triu")(_triangle(1))
rule("tril")(_triangle(0))


@rule("upsample_nearest2d.vec", "upsample_nearest1d.vec")
def upsample_nearest(g: Builder, x: Term, size: Any, factors: Sequence[float] | None) -> Term:
    ratios = [sympy.sympify(new) / old for new, old in zip(g.result.shape[2:], x.shape[2:], strict=True)]
    whole = all(ratio.is_Integer for ratio in ratios) and all(factor % 1 == 0 for factor in factors or ())
    require(whole, "ORT has no gradient for resizing by a fraction")
    spaced = x.reshape(*x.shape[:2], *(size for dim in x.shape[2:] for size in (dim, 1)))
    wide = [size for dim, ratio in zip(x.shape[2:], ratios, strict=True) for size in (dim, int(ratio))]
    return spaced.expand([*x.shape[:2], *wide]).reshape(*g.result.shape)
