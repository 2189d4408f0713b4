"""Gathers and scatters. Each names the range that its indices must lie in.

A scatter writes into a copy, and brings its own gradient, since ORT's is wrong when an index repeats.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import IndexRange, require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, broadcast, numel, replaced
from ortlab._ir.graph import LIVE_ROWS

from .exact import clip
from .layout import from_start, slice_start


def as_indices(index: Term) -> Term:
    require(index.dtype in (torch.int64, torch.int32), "the size of its result depends on a mask")
    return index.cast(torch.int64)


def _look_up(x: Term, axis: int, index: Term) -> Term:
    shape = x.shape[:axis] + index.shape + x.shape[axis + 1 :]
    flat = index.reshape(numel(index.shape))
    found = x.g.op("Gather", x, flat, axis=axis, shape=x.shape[:axis] + flat.shape + x.shape[axis + 1 :])
    return found.reshape(*shape)


def along(x: Any, dim: int, index: Any, *_: Any) -> list[IndexRange]:
    return [IndexRange(index, 0, x.shape[dim] if x.shape else 1)]


@rule("embedding", ranges=lambda table, index, *_: along(table, 0, index))
def embedding(g: Builder, table: Term, index: Term, padding: Any, by_frequency: bool, sparse: bool) -> Term:
    require(not by_frequency, "ORT ignores scale_grad_by_freq")
    require(not sparse, "ORT has no sparse gradients")
    rows = _look_up(table, 0, as_indices(index))
    if padding == -1:
        return rows
    return rows.with_gradient(
        (rows, lambda dy: g.where(as_indices(index).reshape(*index.shape, 1).equals(padding), 0, dy))
    )


@rule("index_select", ranges=along)
def index_select(g: Builder, x: Term, dim: int, index: Term) -> Term:
    require(x.rank, "its input is a scalar")
    return _look_up(x, x.axis(dim), as_indices(index)).reshape(*g.result.shape)


@rule("gather", ranges=along)
def gather(g: Builder, x: Term, dim: int, index: Term, sparse: bool) -> Term:
    require(not sparse, "ORT has no sparse gradients")
    require(x.rank and x.rank == index.rank, "its input or index is a scalar")
    return g.op("GatherElements", x, as_indices(index), axis=x.axis(dim), shape=index.shape)


def _index_ranges(x: Any, indices: Sequence[Any]) -> list[IndexRange]:
    return [IndexRange(index, -size, size) for index, size in zip(indices, x.shape, strict=False) if index is not None]


@rule("index.Tensor", ranges=_index_ranges)
def index(g: Builder, x: Term, indices: Sequence[Term | None]) -> Term:
    """Moves the indexed axes together and looks up one flat position."""
    given = {axis: as_indices(each) for axis, each in enumerate(indices) if each is not None}
    axes = list(given)
    others = [axis for axis in range(x.rank) if axis not in given]
    at = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    position = None
    for axis, each in given.items():
        wrapped = g.op("Mod", each, g.lift(x.shape[axis], torch.int64))
        position = wrapped if position is None else position * x.shape[axis] + wrapped
    assert position is not None
    moved = x.permute(*others[:at], *axes, *others[at:])
    merged = moved.reshape(*moved.shape[:at], numel(x.shape[axis] for axis in axes), *moved.shape[at + len(axes) :])
    return _look_up(merged, at, position.expand(broadcast(*(each.shape for each in given.values()))))


@rule("one_hot", ranges=lambda index, classes: [IndexRange(index, 0, classes)])
def one_hot(g: Builder, index: Term, classes: Any) -> Term:
    require(classes != -1, "the size of its result depends on the data")
    return index.reshape(*index.shape, 1).equals(g.arange(classes))


@rule(pure.overwritten)
def overwritten(g: Builder, x: Term, new: Any) -> Term:
    source = g.lift(new, x.dtype)
    return source.expand(x.shape).with_gradient(
        (source, lambda dy: dy.sum_to(source.shape)), (x, lambda dy: g.full(x.shape, 0))
    )


def _placed(x: Term, part: Term, axis: int, start: Dim, step: int) -> Term:
    g, length = x.g, part.shape[axis]
    offset = g.arange(x.shape[axis]) - start
    position = clip(offset / step, 0, length - 1)
    inside = (position * step).equals(offset).reshape(*replaced((1,) * x.rank, axis, x.shape[axis]))
    spread = g.op("Gather", part.cast(x.dtype), position, axis=axis, shape=x.shape)
    return g.where(inside, spread, x, x.dtype).with_gradient(
        (x, lambda dy: g.where(inside, 0, dy)), (part, lambda dy: dy.narrow(axis, start, length, step))
    )


@rule("slice_scatter")
def slice_scatter(g: Builder, x: Term, part: Term, dim: int, start: Dim, end: Dim, step: Dim) -> Term:
    require(isinstance(step, int), "its step changes between calls")
    return _placed(x, part, x.axis(dim), slice_start(start, x.shape[dim]), step)


@rule("select_scatter")
def select_scatter(g: Builder, x: Term, part: Term, dim: int, index: Dim) -> Term:
    axis = x.axis(dim)
    return _placed(x, part.reshape(*replaced(x.shape, axis, 1)), axis, from_start(index, x.shape[axis]), 1)


@rule("scatter.src", "scatter.value", ranges=along)
def scatter(g: Builder, x: Term, dim: int, index: Term, values: Any, reduction: str = "none") -> Term:
    values = values if isinstance(values, Term) else g.full(index.shape, values, x.dtype)
    require(x.rank and x.rank == index.rank, "its input or index is a scalar")
    require(values.shape == index.shape, "its index is smaller than its source")
    require(x.dtype in (torch.float32, torch.int64), f"ORT cannot scatter {x.dtype}")
    axis = x.axis(dim)
    index = as_indices(index)

    def through_kept(dy: Term) -> Term:
        return dy if reduction == "add" else g.op("ScatterElements", dy, index, g.full(index.shape, 0), axis=axis)

    return g.op("ScatterElements", x, index, values, axis=axis, reduction=reduction).with_gradient(
        (x, through_kept), (values, lambda dy: g.op("GatherElements", dy, index, axis=axis, shape=index.shape))
    )


rule("scatter_add", ranges=along)(partial(scatter, reduction="add"))


@rule("index_add", ranges=along)
def index_add(g: Builder, x: Term, dim: int, index: Term, values: Term, alpha: Any) -> Term:
    require(x.rank and values.rank, "its input or source is a scalar")
    axis = x.axis(dim)
    spread = index.reshape(*replaced((1,) * x.rank, axis, values.shape[axis])).expand(values.shape)
    return scatter(g, x, axis, spread, values if alpha == 1 else values * alpha, "add")


def take_rows(x: Term, indices: Term) -> Term:
    with x.g.standing_for(LIVE_ROWS):
        return x.g.op("Gather", x, indices, shape=(*indices.shape, *x.shape[1:]))


@rule(pure.pack_rows)
def pack_rows(g: Builder, x: Term, indices: Term, places: Term) -> Term:
    """Takes the live rows out of a batch. The gradient is a lookup too."""
    packed = take_rows(x.reshape(*places.shape, x.shape[-1]), indices)
    return packed.with_gradient((x, lambda dy: take_rows(dy.pad([0, 0], [1, 0]), places).reshape(*x.shape)))


@rule(pure.unpack_rows)
def unpack_rows(g: Builder, packed: Term, indices: Term, places: Term, _: Any) -> Term:
    with g.standing_for(LIVE_ROWS):
        whole = take_rows(packed, g.op("Min", places, g.lift(indices.shape[0] - 1, torch.int64)))
    return whole.with_gradient((packed, lambda dy: take_rows(dy, indices))).reshape(*g.result.shape)
