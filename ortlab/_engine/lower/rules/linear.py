"""Matrix products."""

from typing import Any

import torch

from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import broadcast, numel
from ortlab._ir.precision import COMPUTE


def _as_matrix(x: Term) -> Term:
    return x.reshape(numel(x.shape[:-1]), x.shape[-1])


def _floats_only(g: Builder) -> None:
    require(g.result.dtype == COMPUTE, "ORT's matrix products are for floats")


@rule("linear")
def linear(g: Builder, x: Term, weight: Term, bias: Term | None) -> Term:
    _floats_only(g)
    require(weight.rank == 2, "its weight is not a matrix")
    fused = [bias] if bias and bias.shape == weight.shape[:1] else []
    y = g.op("Gemm", _as_matrix(x), weight, *fused, transB=1).reshape(*x.shape[:-1], weight.shape[0])
    return y + bias if bias and not fused else y


@rule("matmul", "mm", "bmm", "mv", "dot")
def matmul(g: Builder, a: Term, b: Term) -> Term:
    _floats_only(g)
    a = a.reshape(1, *a.shape) if a.rank == 1 else a
    b = b.reshape(*b.shape, 1) if b.rank == 1 else b
    if b.rank == 2:
        return g.op("Gemm", _as_matrix(a), b).reshape(*g.result.shape)
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    return g.op("MatMul", a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])).reshape(*g.result.shape)


@rule("addmm", "baddbmm")
def addmm(g: Builder, bias: Term, a: Term, b: Term, beta: Any, alpha: Any) -> Term:
    _floats_only(g)
    require(beta != 0 and alpha != 0, "a zero factor hides NaNs in PyTorch")
    if a.rank == 2 and alpha == beta == 1 and bias.shape == b.shape[1:]:
        return g.op("Gemm", a, b, bias)
    product = matmul(g, a, b)
    return (product if alpha == 1 else product * alpha) + (bias if beta == 1 else bias * beta)


@rule("outer")
def outer(g: Builder, a: Term, b: Term) -> Term:
    require(g.result.dtype != torch.bool, "ORT has no arithmetic on booleans")
    return a.cast(g.result.dtype).reshape(*a.shape, 1) * b.cast(g.result.dtype)
