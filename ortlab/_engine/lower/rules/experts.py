"""The grouped product of a mixture of experts: each run of rows meets a matrix of its own."""

import torch

from ortlab._base.flops import product_flops
from ortlab._engine.lower import pure
from ortlab._engine.lower.table import IndexRange, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.control import branch, concatenated, scan
from ortlab._ir.dims import Dim, tidy
from ortlab._ir.precision import COMPUTE


def _rows_between(x: Term, start: Term, end: Term) -> Term:
    return x.narrow(0, x.g.measure(start), x.g.measure(end - start))


def _by_expert(x: Term, weights: Term, starts: Term, ends: Term, transposed: int, flops: Dim) -> Term:
    """Rows after the last run give zeros."""
    g, width, stored = x.g, weights.shape[2 - transposed], weights.as_stored()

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
    ends, flops = ends.cast(torch.int64), tidy(product_flops(g.result.shape, x.shape[1]))
    starts = ends.pad([1], [0]).narrow(0, 0, ends.shape[0])

    def through_weights(dy: Term) -> Term:
        rows, columns = (dy, x) if transposed else (x, dy)
        return _weight_gradient(rows, columns, starts, ends, weights.as_stored().dtype, flops)

    return _by_expert(x, weights, starts, ends, transposed, flops).with_gradient(
        (x, lambda dy: _by_expert(dy, weights, starts, ends, 1 - transposed, flops)), (weights, through_weights)
    )
