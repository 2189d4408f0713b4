"""Takes the needed rows out of a batch, and puts them back. The gradient of each is a lookup too."""

from typing import Any

import torch

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.graph import LIVE_ROWS


def _rows(x: Term, indices: Term) -> Term:
    with x.g.standing_for(LIVE_ROWS):
        return x.g.op("Gather", x, indices, shape=(*indices.shape, x.shape[1]))


@rule(pure.pack_rows)
def pack_rows(g: Builder, x: Term, indices: Term, places: Term) -> Term:
    packed = _rows(x.reshape(*places.shape, x.shape[-1]), indices)
    return packed.with_gradient((x, lambda dy: _rows(dy.pad([0, 0], [1, 0]), places).reshape(*x.shape)))


@rule(pure.unpack_rows)
def unpack_rows(g: Builder, packed: Term, indices: Term, places: Term, _: Any) -> Term:
    whole = _rows(packed, g.op("Min", places, g.lift(indices.shape[0] - 1, torch.int64)))
    return whole.with_gradient((packed, lambda dy: _rows(dy, indices))).reshape(*g.result.shape)
