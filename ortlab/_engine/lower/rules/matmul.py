"""Matrix products, and the grouped product of a mixture of experts, in which each run of rows has its own matrix."""

from typing import Any

import torch

from ortlab._base.flops import product_flops
from ortlab._engine.lower import pure
from ortlab._engine.lower.table import IndexRange, require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.control import branch, concatenated, scan
from ortlab._ir.dims import Dim, broadcast, numel, tidy
from ortlab._ir.precision import COMPUTE

_FOR_FLOATS = "ORT's matrix products are for floats"


def _as_matrix(x: Term) -> Term:
    return x.reshape(numel(x.shape[:-1]), x.shape[-1])


@rule("linear")
def linear(g: Builder, x: Term, weight: Term, bias: Term | None) -> Term:
    require(g.result.dtype == COMPUTE, _FOR_FLOATS)
    require(weight.rank == 2, "its weight is not a matrix")
    fused = [bias] if bias and bias.shape == weight.shape[:1] else []
    y = g.op("Gemm", _as_matrix(x), weight, *fused, transB=1).reshape(*x.shape[:-1], weight.shape[0])
    return y + bias if bias and not fused else y


@rule("matmul", "mm", "bmm", "mv", "dot")
def matmul(g: Builder, a: Term, b: Term) -> Term:
    require(g.result.dtype == COMPUTE, _FOR_FLOATS)
    a = a.reshape(1, *a.shape) if a.rank == 1 else a
    b = b.reshape(*b.shape, 1) if b.rank == 1 else b
    if b.rank == 2:
        return g.op("Gemm", _as_matrix(a), b).reshape(*g.result.shape)
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    return g.op("MatMul", a.expand(batch + a.shape[-2:]), b.expand(batch + b.shape[-2:])).reshape(*g.result.shape)


@rule("addmm", "baddbmm")
def addmm(g: Builder, bias: Term, a: Term, b: Term, beta: Any, alpha: Any) -> Term:
    require(g.result.dtype == COMPUTE, _FOR_FLOATS)
    require(beta != 0 and alpha != 0, "a zero factor hides NaNs in PyTorch")
    if a.rank == 2 and alpha == beta == 1 and bias.shape == b.shape[1:]:
        return g.op("Gemm", a, b, bias)
    product = matmul(g, a, b)
    return (product if alpha == 1 else product * alpha) + (bias if beta == 1 else bias * beta)


@rule("outer")
def outer(g: Builder, a: Term, b: Term) -> Term:
    require(g.result.dtype != torch.bool, "ORT has no arithmetic on booleans")
    return a.cast(g.result.dtype).reshape(*a.shape, 1) * b.cast(g.result.dtype)


def _rows_between(x: Term, start: Term, end: Term) -> Term:
    return x.narrow(0, x.g.measure(start), x.g.measure(end - start))


def _by_expert(x: Term, weights: Term, starts: Term, ends: Term, transposed: int, flops: Dim) -> Term:
    """Rows after the last run give zeros."""
    g = x.g
    width = weights.shape[2 - transposed]
    stored = weights.as_stored()

    def one_expert(index: Term) -> Term:
        start, end = (g.op("Gather", each, index, shape=()) for each in (starts, ends))

        def product() -> Term:
            matrix = g.op("Gather", stored, index, shape=stored.shape[1:]).cast(COMPUTE)
            return g.op("Gemm", _rows_between(x, start, end), matrix, transB=transposed)

        return branch(end > start, product, lambda: g.full((g.measure(start - start), width), 0))

    joined = concatenated(g, weights.shape[0], one_expert, (x.shape[0], width), flops)
    missing = x.shape[0] - joined.apply("Shape", dtype=torch.int64, shape=(2,)).narrow(0, 0, 1)
    amounts = g.concat([g.sizes([0, 0]), missing, g.sizes([0])], 0)
    return g.op("Pad", joined, amounts)


def _weight_gradient(rows: Term, columns: Term, starts: Term, ends: Term, dtype: torch.dtype, flops: Dim) -> Term:
    g = rows.g

    def one_expert(start: Term, end: Term) -> list[Term]:
        def product() -> Term:
            left = _rows_between(rows, start, end).apply("Transpose", perm=[1, 0])  # quicker than Gemm's own
            return g.op("Gemm", left, _rows_between(columns, start, end))

        return [branch(end > start, product, lambda: g.full((rows.shape[1], columns.shape[1]), 0)).cast(dtype)]

    return scan(one_expert, [starts, ends], flops=flops)[0].cast(COMPUTE)


@rule(pure.grouped_product, ranges=lambda x, weights, ends: [IndexRange(ends, 0, x.shape[0] + 1)])
def grouped_product(g: Builder, x: Term, weights: Term, ends: Term) -> Term:
    node = g.graph.producers().get(weights.name)
    transposed = int(node is not None and node.attributes.get("perm") == [0, 2, 1])
    if node and transposed:  # the products read the matrices as they lie
        weights = g.term(node.inputs[0])
    ends = ends.cast(torch.int64)
    flops = tidy(product_flops(g.result.shape, x.shape[1]))
    starts = ends.pad([1], [0]).narrow(0, 0, ends.shape[0])

    def through_weights(dy: Term) -> Term:
        rows, columns = (dy, x) if transposed else (x, dy)
        return _weight_gradient(rows, columns, starts, ends, weights.as_stored().dtype, flops)

    return _by_expert(x, weights, starts, ends, transposed, flops).with_gradient(
        (x, lambda dy: _by_expert(dy, weights, starts, ends, 1 - transposed, flops)), (weights, through_weights)
    )
