"""Scaled dot-product attention: written out where it is short, and in tiles or by PyTorch where it is long."""

import functools
import math
from collections.abc import Sequence

import torch

from ortlab._base.nested import substitute
from ortlab._engine.lower import pure
from ortlab._engine.lower.table import RULES, require, rule
from ortlab._engine.lower.tiled_attention import Mask, TiledAttention
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, Shape, broadcast, is_static, numel, replaced
from ortlab._ir.fragment import Slot
from ortlab._ir.graph import Type
from ortlab._ir.precision import COMPUTE

from .activations import dropout


def _share_heads(x: Term, heads: int) -> Term:
    *batch, own, length, width = x.shape
    if own == heads:
        return x
    require(isinstance(own, int) and isinstance(heads, int), "its number of heads changes between calls")
    repeated = x.reshape(*batch, own, 1, length, width).expand((*batch, own, heads // own, length, width))
    return repeated.reshape(*batch, heads, length, width)


def _before_sharing(x: Term) -> Term:
    """For [batch, heads, length, width] in which runs of heads are copies, as transformers makes them: one of each."""
    expanded, node = x.before_reshapes(["Reshape"])
    if x.rank != 4 or node is None or node.op != "Expand":
        return x
    source = x.g.term(node.inputs[0])
    batch, _, length, width = x.shape
    is_shared = source.rank == 5 and source.shape == (batch, source.shape[1], 1, length, width)
    repeats_heads = is_shared and replaced(expanded.shape, 2, 1) == source.shape
    if repeats_heads and is_static(source.shape[1:2]):
        return source.reshape(batch, source.shape[1], length, width)
    return x


def _times_heads(a: Term, b: Term, scale: float = 1) -> Term:
    """A product for each head. Heads that share one of `b` have their rows stacked, so that it is not copied."""
    is_shared = a.rank == b.rank == 4 and a.shape[0] == b.shape[0] and a.shape[1] not in (1, b.shape[1])
    stacked = a.reshape(*b.shape[:2], a.shape[1] // b.shape[1] * a.shape[2], a.shape[3]) if is_shared else a
    product = a.g.op("MatMul", stacked, b)
    product = product if scale == 1 else product * scale
    return product.reshape(*a.shape[:3], b.shape[3]) if is_shared else product


def _combined(formula: pure.MaskFormula, parts: Sequence[Term]) -> Term:
    g, terms = parts[0].g, list(parts)
    result = g.result
    for call in formula.calls:
        g.result = Type(call.meta.dtype, broadcast(*(terms[slot.index].shape for slot in call.slots)))
        arguments = substitute(call.args, Slot, lambda slot: terms[slot.index])
        terms.append(RULES[call.target](g, *arguments).cast(call.meta.dtype))
    g.result = result
    return terms[-1]


def _written_out(
    query: Term, key: Term, value: Term, mask: Term | None, keep: Term | None, p: float, causal: bool, scale: float
) -> Term:
    g, alive = query.g, None
    if query.rank == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2] and isinstance(query.shape[1], int):
        key, value = _before_sharing(key), _before_sharing(value)
    scores = _times_heads(query, key.swap(-1, -2), scale)
    if causal:
        blocked = g.full(scores.shape[-2:], -math.inf)
        scores = scores + g.op("Trilu", blocked, g.lift(1, torch.int64), upper=1)
    elif mask and mask.dtype == torch.bool:
        alive = mask.cast(COMPUTE).reduce("ReduceMax", [-1])  # a row that sees nothing gives zeros
        shown = mask.cast(COMPUTE) + (1 - alive)
        scores = scores + (shown - 1) / shown  # 0 or -inf, far quicker than by Where
    elif mask:
        alive = ~mask.reduce("ReduceMax", [-1]).equals(-math.inf)
        scores = scores + g.where(alive, mask, 0)
    weights = scores.apply("Softmax", axis=-1).rounded(g.precision)
    mixed = _times_heads(dropout(g, weights, keep, p) if keep else weights, value)
    return mixed * alive.cast(COMPUTE) if alive else mixed


def _with_four_axes(x: Term, batch: Shape, may_broadcast: bool = False) -> Term:
    """`batch` has two axes or more; all but its last become one."""
    shape = (1,) * (len(batch) + 2 - x.rank) + x.shape
    samples = shape[:-3] if may_broadcast and numel(shape[:-3]) == 1 else batch[:-1]
    full = (*samples, shape[-3] if may_broadcast else batch[-1], *shape[-2:])
    return x.reshape(*shape).expand(full).reshape(numel(samples), *full[-3:])


def _causal_mask(g: Builder, queries: Dim, keys: Dim) -> Mask:
    places = g.arange(queries).reshape(1, 1, queries, 1), g.arange(keys).reshape(1, 1, 1, keys)
    return [each.cast(torch.int32) for each in places], lambda parts: parts[0] >= parts[1]


@rule(pure.attention)
def attention(
    g: Builder,
    query: Term,
    key: Term,
    value: Term,
    masks: Sequence[Term],
    formula: pure.MaskFormula,
    keep: Term | None,
    p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Term:
    require(not (causal and masks), "it has both a mask and is_causal")
    if grouped:
        key, value = _share_heads(key, query.shape[-3]), _share_heads(value, query.shape[-3])
    queries, keys, width = query.shape[-2], key.shape[-2], query.shape[-1]
    if scale is None and not isinstance(width, int):
        query = query / g.lift(width, COMPUTE).apply("Sqrt")
        scale = 1.0
    scale = 1 / math.sqrt(width) if scale is None else float(scale)
    is_learned = any(mask.name in g.trainable for mask in masks)  # its gradient is as large as the weights
    provider = g.regime.provider
    if is_learned or not (
        g.regime.exceeds(keys, provider.few_keys) and g.regime.exceeds(queries, provider.few_queries)
    ):
        mixed = _written_out(query, key, value, _combined(formula, masks) if masks else None, keep, p, causal, scale)
        checked = [mixed]
    else:
        batch = broadcast((1, 1), g.result.shape[:-2])
        query, key, value = (_with_four_axes(each, batch) for each in (query, key, value))
        parts = [_with_four_axes(each, batch, may_broadcast=True) for each in masks]
        is_additive = bool(masks) and not formula.calls and masks[0].dtype != torch.bool
        if keep or is_additive or value.shape[3] != width or not provider.long_attention or g.regime.is_strict():
            mask = _causal_mask(g, queries, keys) if causal else (parts, functools.partial(_combined, formula))
            keep = keep and _with_four_axes(keep, batch)
            rows = TiledAttention(query, key, value, mask, keep, 1 / (1 - p), scale).lower()
            checked = [rows, key, value]  # in PyTorch, even a hidden NaN spreads
        else:
            rows = provider.long_attention(query, key, value, parts, formula, causal, scale)
            checked = [query, key, value] if masks else []
        mixed = rows.swap(1, 2).reshape(*g.result.shape)
    # Where infinite operands leave a row with only -inf, PyTorch gives zeros.
    for each in checked:
        each.check_finite()
    return mixed
