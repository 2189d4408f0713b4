"""Hands long attention to PyTorch's own CPU kernel, as one node of a region's graph.

That kernel gives each thread a tile that stays in its cache. ORT's threads must meet after every operator on a tile,
and take over half as long again. With a mask that is not just causal, the kernel is called for a strip of queries at a
time, on the keys that they see. So the mask is never whole, and what it hides from a strip costs nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortlab._base.flops import attention_backward_flops, attention_flops
from ortlab._base.torch_internals.tracing import flash_attention, flash_attention_backward
from ortlab._engine.lower.pure import MaskFormula
from ortlab._ir.builder import Term
from ortlab._ir.dims import tidy
from ortlab._ir.graph import PYTORCH, Handover, Type
from ortlab._ir.precision import COMPUTE

from . import bfloat16

_REASON = "PyTorch's kernel for long attention is quicker than tiles in ORT; both need memory that is linear in length"
_FULL, _CAUSAL, _OTHER = range(3)  # kinds of mask. Forward finds out which, and backward is told.
_STRIP = 768  # queries; with fewer, the kernel takes smaller and slower tiles


@dataclass(frozen=True, slots=True)
class _Kernel:
    """Operands are [batch, heads, length, width]. Results and their gradients have length before heads."""

    formula: MaskFormula
    causal: bool
    scale: float
    dtype: torch.dtype  # that it multiplies in; its operands and results are float32 all the same

    def _mask_strips(self, queries: int, keys: int, masks: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, queries, _STRIP):
            rows = slice(start, min(start + _STRIP, queries))
            yield rows, self.formula.for_queries(masks, rows).expand(-1, -1, -1, keys).view(torch.uint8)

    def _kind_of_mask(self, queries: int, keys: int, masks: Sequence[Tensor]) -> int:
        if not masks:
            return _CAUSAL if self.causal else _FULL
        if all(mask.amin() for _, mask in self._mask_strips(queries, keys, masks)):
            return _FULL
        strips = self._mask_strips(queries, keys, masks)
        return _CAUSAL if all(_is_triangle(mask, rows) for rows, mask in strips) else _OTHER

    def _strips(
        self, queries: int, keys: int, masks: Sequence[Tensor]
    ) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
        """Those that see any key: their queries, their keys, and the options for PyTorch's kernel."""
        for rows, mask in self._mask_strips(queries, keys, masks):
            seen = mask.amax((0, 1, 2)).nonzero()
            if len(seen):
                columns = slice(int(seen[0]), int(seen[-1]) + 1)
                shown = mask[..., columns]
                bias = None if shown.amin() else shown.to(COMPUTE).reciprocal_().neg_().add_(1)  # 0 or -inf
                yield rows, columns, {"attn_mask": bias, "scale": self.scale}

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> list[Tensor]:
        query, key, value = (each.to(self.dtype) for each in (query, key, value))
        kind = self._kind_of_mask(query.shape[2], key.shape[2], masks)
        told = query.new_full((1,), kind, dtype=torch.int64)
        if kind != _OTHER:
            return [*_length_first(flash_attention(query, key, value, 0.0, kind == _CAUSAL, scale=self.scale)), told]
        mixed, logs = _zeros_like(query), _zeros_like(query[..., 0])
        for rows, columns, options in self._strips(query.shape[2], key.shape[2], masks):
            operands = query[:, :, rows], key[:, :, columns], value[:, :, columns]
            mixed[:, :, rows], logs[:, :, rows] = flash_attention(*operands, **options)
        return [*_length_first([mixed, logs]), told]

    def backward(
        self, dy: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, logs: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        told, *masks = rest
        dy, mixed, logs = _length_first([dy, mixed, logs])
        dy, query, key, value, mixed = (each.to(self.dtype) for each in (dy, query, key, value, mixed))
        if (kind := int(told)) != _OTHER:
            whole = dy, query, key, value, mixed, logs
            return _length_first(flash_attention_backward(*whole, 0.0, kind == _CAUSAL, scale=self.scale))
        gradients = [_zeros_like(each) for each in (query, key, value)]
        for rows, columns, options in self._strips(query.shape[2], key.shape[2], masks):
            operands = query[:, :, rows], key[:, :, columns], value[:, :, columns]
            parts = dy[:, :, rows], *operands, mixed[:, :, rows], logs[:, :, rows]
            shares = flash_attention_backward(*parts, 0.0, False, **options)
            for gradient, at, share in zip(gradients, (rows, columns, columns), shares, strict=True):
                gradient[:, :, at] += share
        return _length_first(gradients)


def _is_triangle(mask: Tensor, rows: slice) -> bool:
    """Each row of the triangle is a window on one run of ones and zeros. NumPy compares bytes far quicker."""
    keys = mask.shape[-1]
    run = (np.arange(rows.stop + keys - 1) < rows.stop).view(np.uint8)
    triangle = np.lib.stride_tricks.sliding_window_view(run, keys)[rows.stop - rows.start - 1 :: -1]
    return all((each == triangle).all() for each in mask.flatten(0, 1).numpy())


def _length_first(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Swaps heads and length, which is the order in memory of what the kernel returns."""
    return [each.transpose(1, 2).to(COMPUTE) for each in tensors]


def _zeros_like(x: Tensor) -> Tensor:
    return x.new_zeros(x.transpose(1, 2).shape, dtype=COMPUTE).transpose(1, 2)


def _result_type(x: Term) -> Type:
    return Type(COMPUTE, (x.shape[0], x.shape[2], x.shape[1], x.shape[3]))


def handed_over(
    query: Term, key: Term, value: Term, masks: Sequence[Term], formula: MaskFormula, causal: bool, scale: float
) -> Term:
    """Every tensor has four axes. The result is [batch, length, heads, width]."""
    dtype = torch.bfloat16 if query.g.precision == torch.bfloat16 and bfloat16.has_instructions() else COMPUTE
    g, kernel, operands = query.g, _Kernel(formula, causal, scale, dtype), (query, key, value)
    shapes = query.shape, key.shape, value.shape
    results = [_result_type(query), Type(COMPUTE, _result_type(query).shape[:3]), Type(torch.int64, (1,))]
    forward = Handover(kernel.forward, tidy(attention_flops(*shapes)), _REASON)
    mixed, logs, kind = g.multi("Attention", [*operands, *masks], results, PYTORCH, kernel=forward)

    def gradients(dy: Term) -> list[Term]:
        inputs = [dy, *operands, mixed, logs, kind, *masks]
        backward = Handover(kernel.backward, tidy(attention_backward_flops(*shapes)), _REASON)
        found = g.multi("AttentionBackward", inputs, list(map(_result_type, operands)), PYTORCH, kernel=backward)
        return [each.swap(1, 2) for each in found]

    return mixed.with_gradients(operands, gradients)
