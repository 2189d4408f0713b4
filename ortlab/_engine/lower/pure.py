"""Pure operators of our own, to which a call is decomposed if it has several results, draws or writes in place.

Each is also the definition against which its ONNX form is checked.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ortlab._base.torch_internals.tracing import safe_softmax
from ortlab._ir.fragment import Call

_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True, slots=True)
class MaskFormula:
    """Elementwise calls that make a mask from its parts, which fill the first slots. Without calls, there is one."""

    calls: tuple[Call, ...] = ()

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        values = list(parts)
        for call in self.calls:
            values.append(call.run(values, {}))
        return values[-1]

    def for_queries(self, parts: Sequence[Tensor], rows: slice) -> Tensor:
        """One strip of the mask, made without the rest of it."""
        return self([each if each.dim() < 2 or each.shape[-2] == 1 else each[..., rows, :] for each in parts])


def dropout(x: Tensor, keep: Tensor, p: float) -> Tensor:
    return x * (keep.to(x.dtype) / (1 - p))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    formula: MaskFormula,
    keep: Tensor | None,
    p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """Long attention runs in strips of queries, each computed again in backward, so that its memory stays linear."""
    if not masks and keep is None:
        return scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=grouped)
    if grouped:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))

    is_fused = keep is None and (bool(formula.calls) or masks[0].dtype == torch.bool)  # then only the mask is square

    def strip(query: Tensor, key: Tensor, value: Tensor, start: int) -> Tensor:
        rows = slice(start, start + query.shape[-2])
        mask = torch.atleast_2d(formula.for_queries(masks, rows)) if masks else None
        if is_fused:
            return scaled_dot_product_attention(query, key, value, mask, scale=scale)
        scores = query @ key.transpose(-1, -2) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
        if causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(start)
        if mask is not None:
            scores = scores + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask).to(scores.dtype)
        weights = safe_softmax(scores, -1)  # a row that sees nothing gives zeros
        return (weights if keep is None else dropout(weights, keep[..., rows, :], p)) @ value

    columns = 2 * key.shape[:-3].numel() * key.shape[-2] if is_fused else key.shape[:-1].numel()
    rows = max(_SCORES_AT_ONCE // max(columns, 1), 32)
    if rows >= query.shape[-2]:
        return strip(query, key, value, 0)
    twice = functools.partial(checkpoint, strip, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([twice(part, key, value, at * rows) for at, part in enumerate(query.split(rows, -2))], -2)


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The rows up to each of `ends` times the matching matrix. Rows after the last give zeros."""
    *runs, rest = x.tensor_split(ends.tolist())
    products = [run @ matrix for run, matrix in zip(runs, weights, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[2])])


def max_values(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return x.max(dim, keepdim).values


def min_values(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return x.min(dim, keepdim).values


def literal(values: list, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device).reshape(shape)


def overwritten(x: Tensor, new: Tensor | float) -> Tensor:
    """What `copy_` and `fill_` leave in x, which still gets a gradient of zeros."""
    new = torch.as_tensor(new, dtype=x.dtype, device=x.device)
    return torch.where(torch.ones((), dtype=torch.bool, device=x.device), new, x)


def detach(x: Tensor) -> Tensor:
    """Unlike ATen's, it does not share the version of x, so autograd does not hear of a write to it."""
    return x.data


def autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A conversion that autocast adds. The program did not ask for its rounding, so a product may do without it."""
    return x.to(dtype)


def pack_rows(x: Tensor, indices: Tensor, places: Tensor) -> Tensor:
    return x.reshape(len(places), -1).index_select(0, indices)


def unpack_rows(packed: Tensor, indices: Tensor, places: Tensor, shape: list[int]) -> Tensor:
    """A row that was left out gets a copy of the last, through which no gradient flows."""
    filler = packed.detach()[-1:].expand(len(places), -1)
    return filler.index_copy(0, indices, packed).view(shape)
