"""Writes into a copy of a tensor. ORT's own gradients for these are wrong when an index repeats."""

from typing import Any

import torch

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, replaced

from .exact import clip
from .indexing import along, as_indices
from .layout import from_start, slice_start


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


def _scattered(x: Term, dim: int, index: Term, values: Term, reduction: str) -> Term:
    require(x.rank and x.rank == index.rank, "its input or index is a scalar")
    require(values.shape == index.shape, "its index is smaller than its source")
    require(x.dtype in (torch.float32, torch.int64), f"ORT cannot scatter {x.dtype}")
    g, axis, index = x.g, x.axis(dim), as_indices(index)

    def through_kept(dy: Term) -> Term:
        return dy if reduction == "add" else g.op("ScatterElements", dy, index, g.full(index.shape, 0), axis=axis)

    return g.op("ScatterElements", x, index, values, axis=axis, reduction=reduction).with_gradient(
        (x, through_kept), (values, lambda dy: g.op("GatherElements", dy, index, axis=axis, shape=index.shape))
    )


@rule("scatter.src", "scatter.value", ranges=along)
def scatter(g: Builder, x: Term, dim: int, index: Term, values: Any) -> Term:
    values = values if isinstance(values, Term) else g.full(index.shape, values, x.dtype)
    return _scattered(x, dim, index, values, "none")


@rule("scatter_add", ranges=along)
def scatter_add(g: Builder, x: Term, dim: int, index: Term, values: Term) -> Term:
    return _scattered(x, dim, index, values, "add")


@rule("index_add", ranges=along)
def index_add(g: Builder, x: Term, dim: int, index: Term, values: Term, alpha: Any) -> Term:
    require(x.rank and values.rank, "its input or source is a scalar")
    axis = x.axis(dim)
    spread = index.reshape(*replaced((1,) * x.rank, axis, values.shape[axis])).expand(values.shape)
    return _scattered(x, axis, spread, values if alpha == 1 else values * alpha, "add")
