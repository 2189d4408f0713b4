"""Tensors made from sizes and numbers."""

from typing import Any

import torch

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim


def _filled(g: Builder, value: Any) -> Term:
    return g.full(g.result.shape, value, g.result.dtype)


rule("zeros", "zeros_like", "new_zeros")(lambda g, *_: _filled(g, 0))
rule("ones", "ones_like", "new_ones")(lambda g, *_: _filled(g, 1))
rule("full", "full_like")(lambda g, like, value, *_: _filled(g, value))
rule("new_full")(lambda g, like, size, value, *_: _filled(g, value))
rule("scalar_tensor")(lambda g, value, *_: _filled(g, value))


@rule(pure.literal)
def literal(g: Builder, values: list, shape: list[int], dtype: torch.dtype) -> Term:
    return g.constant(values, g.result.dtype).reshape(*shape)


@rule("arange.start_step")
def arange(g: Builder, start: Dim, end: Dim, step: Dim, *_: Any) -> Term:
    widest_float = torch.float32 if g.regime.for_file else torch.float64
    wide = widest_float if any(isinstance(bound, float) for bound in (start, end, step)) else torch.int64
    require(wide == torch.int64 or g.result.dtype == torch.float32, "its bounds are not integers")
    values = g.arange(g.result.shape[0]).cast(wide)
    values = values if step == 1 else values * step
    return values if start == 0 else values + start


rule("arange")(lambda g, end, *_: arange(g, 0, end, 1))
rule("arange.start")(lambda g, start, end, *_: arange(g, start, end, 1))
