"""Scaled dot-product attention, written out."""

import math

import torch

from ..._ir.builder import Builder, Term
from .. import pure
from ..table import require, rule
from .activations import dropout


def _share_heads(x: Term, heads: int) -> Term:
    *batch, own, length, width = x.shape
    if own == heads:
        return x
    require(isinstance(own, int) and isinstance(heads, int), "its number of heads changes between calls")
    repeated = x.reshape(*batch, own, 1, length, width).expand((*batch, own, heads // own, length, width))
    return repeated.reshape(*batch, heads, length, width)


@rule(pure.attention)
def attention(
    g: Builder,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None,
    keep: Term | None,
    p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Term:
    require(not (causal and mask), "it has both a mask and is_causal")
    if grouped:
        key, value = _share_heads(key, query.shape[-3]), _share_heads(value, query.shape[-3])
    scores = g.op("MatMul", query, key.swap(-1, -2))
    width = query.shape[-1]
    if scale is None and not isinstance(width, int):
        scores = scores / g.lift(width, torch.float32).apply("Sqrt")
    else:
        scores = scores * (1 / math.sqrt(width) if scale is None else scale)
    alive = None
    if causal:
        blocked = g.full(scores.shape[-2:], -math.inf)
        scores = scores + g.op("Trilu", blocked, g.lift(1, torch.int64), upper=1)
    elif mask:
        mask = g.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
        alive = ~mask.reduce("ReduceMax", [-1]).equals(-math.inf)  # a row that sees nothing gives zeros
        scores = scores + g.where(alive, mask, 0)
    weights = scores.apply("Softmax", axis=-1)
    mixed = g.op("MatMul", dropout(g, weights, keep, p) if keep else weights, value)
    # Where infinite operands leave a row with only -inf, PyTorch gives zeros.
    g.doubts.append(mixed.reduce("ReduceSum", range(mixed.rank)).name)
    return mixed * alive.cast(torch.float32) if alive else mixed
