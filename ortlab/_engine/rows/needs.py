"""Why a position of a batch is needed. Each reason marks positions on every call, from that call's own values."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ortlab._engine.lower.pure import MaskFormula

_QUERIES_AT_ONCE = 128
_DISTINCT_COUNTS = 64  # counts are rounded up, so that few sets of sizes occur


@dataclass(frozen=True, slots=True)
class Need:
    """`mark(needed, *operands)` sets entries of a boolean [batch, length]. Until a call, tensors are Values."""

    mark: Any
    operands: tuple[Any, ...]


def at_position(needed: Tensor, position: int) -> None:
    needed[:, position] = True


def seen_by_attention(needed: Tensor, formula: MaskFormula, *parts: Tensor) -> None:
    parts = tuple(each.reshape((1,) * (4 - each.dim()) + each.shape) for each in parts)
    queries = max(each.shape[2] for each in parts)
    for end in range(queries, 0, -_QUERIES_AT_ONCE):  # under a causal mask, the last see most
        rows = slice(max(end - _QUERIES_AT_ONCE, 0), end)
        needed |= formula.for_queries(parts, rows).view(torch.uint8).amax((1, 2)).bool()
        if needed.all():
            return


def where_other_than(needed: Tensor, value: int, flags: Tensor) -> None:
    """The flags have one entry for each position, as a mask or labels do."""
    needed |= (flags != value).reshape(needed.shape)


def at_indices(needed: Tensor, samples: Tensor, positions: Tensor) -> None:
    """An index that is out of range is left for its own operator to refuse."""
    needed[samples % needed.shape[0], positions % needed.shape[1]] = True


def needed_rows(batch: int, length: int, needs: Iterable[Need]) -> Tensor:
    """Their indices among all rows, in order, with a few others to make up a round count."""
    needed = torch.zeros(batch, length, dtype=torch.bool, device="cpu")
    for need in needs:
        need.mark(needed, *need.operands)
    flat, step = needed.view(-1), max(batch * length // _DISTINCT_COUNTS, 2)
    count = int(flat.count_nonzero())
    if count < len(flat):
        flat[(~flat).nonzero()[: -count % step if count else step]] = True
    return flat.nonzero()[:, 0]


def places_among(rows: Tensor, total: int) -> Tensor:
    """For each of all rows its place among these, or their count if it is not one."""
    places = torch.full((total,), len(rows), dtype=torch.int64, device="cpu")
    return places.index_copy_(0, rows, torch.arange(len(rows), device="cpu"))
