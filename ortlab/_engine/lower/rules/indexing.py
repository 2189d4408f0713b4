"""Lookups by index tensors. Each names the range that its indices must lie in."""

from collections.abc import Sequence
from typing import Any

import torch

from ortlab._engine.lower.table import IndexRange, require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import broadcast, numel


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
    axes, others = list(given), [axis for axis in range(x.rank) if axis not in given]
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
