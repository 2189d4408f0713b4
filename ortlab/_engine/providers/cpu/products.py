"""Gives ORT's matrix product its operands in the forms that it is quick on, and spares the norms a pass over memory.

The kernel copies a transposed left operand one number at a time, again for every 128 columns of the result. And it
walks down all rows for each small tile of the right operand, so a tall product falls out of the cache.

These are details of how one node runs. They are applied to a pass just before its sessions open, after rows have been
skipped and the stash is chosen, and the views show that node.
"""

import math
from collections import Counter
from dataclasses import replace

import sympy
import torch

from ortlab._ir.builder import Builder, Term
from ortlab._ir.control import scan
from ortlab._ir.dims import Bindings, Dim, LargestDivisor, evaluate, is_static, numel
from ortlab._ir.graph import PART_OF, Graph, Node
from ortlab._ir.precision import COMPUTE

from .convolutions import BLOCKED, block_size

_FEWEST_ROWS, _MOST_ROWS = 192, 640  # in one block
_BUSY = 0.9  # share of the threads that blocks must keep at work
_SMALL_PRODUCT = 1 << 21  # multiply-adds, below which more nodes cost more than they save
_SMALL_TRANSPOSE = 1 << 16  # elements, for which one thread is enough
_LARGEST_COPY = 1 << 21  # elements of a transposed operand at once
_CLEARLY_FEWER = 1.5
_SMALL_CHAIN = 1 << 16  # elements
_SHORTEST_DOT = 192
_SHORTEST_PLANE = 32
_MOST_THREADS = 2  # BatchNormalization runs on one, where it is two to three times as quick as Mul and Add


class _BlockCount(sympy.Function):
    """Into how many equal blocks to cut some rows, for a number of threads; 1 if there is no good way."""

    is_integer = is_positive = True

    @classmethod
    def eval(cls, rows: sympy.Expr, threads: sympy.Expr) -> sympy.Integer | None:
        if not rows.is_Integer:
            return None
        counts = range(math.ceil(rows / _MOST_ROWS), int(rows) // _FEWEST_ROWS + 1)
        fitting = (count for count in counts if int(rows) % count == 0 and _busy_share(count, int(threads)) >= _BUSY)
        return sympy.Integer(next(fitting, 1))


def _busy_share(blocks: int, threads: int) -> float:
    """ORT gives every block the same number of tasks, and at least one to each thread."""
    tasks = blocks * math.ceil(threads / blocks)
    return tasks / (math.ceil(tasks / threads) * threads)


class _ProductRewriter:
    """Rewrites the products, transposes and sums of one pass. Today's sizes choose a form that is right at any."""

    def __init__(self, graph: Graph, bindings: Bindings, live_rows: Bindings, threads: int) -> None:
        self.g = Builder.resuming(replace(graph, nodes=[]))
        self._producers = graph.producers()
        self._uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])
        self.threads = threads
        self._sizes = {**bindings, **live_rows}
        self._live_rows = live_rows

    def size(self, *dims: Dim) -> int:
        return math.prod(evaluate(dim, self._sizes) for dim in dims)

    def transpose(self, node: Node) -> Term | None:
        """A matrix that is transposed by itself, such as the weight of a 1x1 convolution."""
        x = self.g.term(node.inputs[0])
        if node.attributes["perm"][:2] != [1, 0] or not is_static(x.shape) or math.prod(x.shape[2:]) != 1:
            return None
        return self.transposed(x.reshape(*x.shape[:2])).reshape(x.shape[1], x.shape[0], *x.shape[2:])

    def column_sums(self, node: Node) -> Term | None:
        """ORT shares out the axes before those that it sums, so a batch of one would get one thread."""
        x, axes = self.g.term(node.inputs[0]), self.g.graph.known.get(node.inputs[-1])
        if x.rank != 3 or x.shape[0] != 1 or axes != (1,) or not is_static(x.shape[2:]):
            return None
        sums = self.reshaped(x, *x.shape[1:]).reduce("ReduceSum", [0])
        return sums.reshape(*self.g.term(node.outputs[0]).shape)

    def gemm(self, node: Node) -> Term | None:
        a, b, *bias = map(self.g.term, filter(None, node.inputs))
        options, shape = node.attributes, self.g.graph.types[node.outputs[0]].shape
        alpha, flips_b = options.get("alpha", 1.0), options.get("transB", 0)
        if self.size(*a.shape, shape[1]) < _SMALL_PRODUCT:
            return None
        if options.get("transA"):
            return None if bias or flips_b or not is_static(shape) else self.sum_over_rows(a, b, alpha)
        if self.blocks(shape[0]) == 1 or not is_static(b.shape) or (bias and options.get("beta", 1) != 1):
            return None
        return sum(bias, self.product(a, b, alpha, flips_b))

    def blocks(self, rows: Dim) -> Dim:
        """A count of live rows is only known inside the session, so such rows stay together."""
        if sympy.sympify(rows).free_symbols & self._live_rows.keys() or _BlockCount(self.size(rows), self.threads) == 1:
            return 1
        return _BlockCount(rows, self.threads)

    def product(self, a: Term, b: Term, alpha: float, flips_b: int = 0) -> Term:
        rows, columns, count = a.shape[0], b.shape[0 if flips_b else 1], self.blocks(a.shape[0])
        if count == 1:
            return self.g.op("Gemm", a, b, alpha=alpha, transB=flips_b)
        # With fewer axes on the right, ORT would join the blocks again.
        left, right = self.reshaped(a, count, rows // count, a.shape[1]), self.reshaped(b, 1, 1, *b.shape)
        return self.reshaped(left.matmul(right, alpha=alpha, transB=flips_b), rows, columns)

    def sum_over_rows(self, a: Term, b: Term, alpha: float) -> Term | None:
        """The transpose of `a` times `b`, as for a weight's gradient, by whichever way transposes fewer elements."""
        (rows, left), right = a.shape, b.shape[1]
        direct, mirrored = self.size(rows, left), self.size(rows + left, right)
        if _CLEARLY_FEWER * mirrored < direct and mirrored <= _LARGEST_COPY:
            return self.transposed(self.product(self.transposed(b), a, alpha))
        width = int(LargestDivisor(left, max(_LARGEST_COPY // self.size(rows), _MOST_ROWS)))
        if width == left:
            return self.product(self.transposed(a), b, alpha)
        if width < _FEWEST_ROWS:
            return None

        def of_strip(start: Term) -> list[Term]:
            return [self.product(self.transposed(a.narrow(1, self.g.measure(start), width)), b, alpha)]

        return scan(of_strip, [self.g.constant(range(0, left, width), torch.int64)])[0].reshape(left, right)

    def transposed(self, x: Term) -> Term:
        """Transpose runs on one thread. The two changes of layout that convolutions use run on all."""
        (rows, columns), block = x.shape, block_size()
        if self.threads == 1 or not block or columns % block or self.size(rows, columns) < _SMALL_TRANSPOSE:
            return x.apply("Transpose", perm=[1, 0])
        shape, options = (1, columns, rows, 1), {"domain": BLOCKED}
        blocked = self.reshaped(x, 1, rows, 1, columns).apply("ReorderInput", shape=shape, channels_last=1, **options)
        return self.reshaped(blocked.apply("ReorderOutput", channels=columns, **options), columns, rows)

    def reshaped(self, x: Term, *shape: Dim) -> Term:
        """The first size that changes is left for ORT to work out, since it may be a count of live rows."""
        sizes = [*shape]
        for at in [at for at, dim in enumerate(shape) if not sympy.sympify(dim).is_Integer][:1]:
            sizes[at] = -1
        return self.g.op("Reshape", x, self.g.sizes(sizes), shape=shape)

    def fuse(self, node: Node) -> Term | None:
        """A multiplication and its reader as one kernel. Only within one operator, so that the user's values stay."""
        if node.op in ("ReduceSum", "ReduceMean") and (factors := self._factors(node, node.inputs[0])):
            return self._dot(node, *factors) if block_size() else None  # only x86 has a quick kernel for one row
        if node.op == "Add" and self.threads <= _MOST_THREADS and (factors := self._factors(node, node.inputs[0])):
            return self._affine(self.g.term(node.inputs[1]), *factors)
        return None

    def _factors(self, reader: Node, name: str) -> list[Term] | None:
        node = self._producers.get(name)
        if node is None or self._uses[name] > 1 or node.place.call != reader.place.call:
            return None
        if node.op == "Reshape" and reader.op != "Add":  # as for a long sum in parts
            return self._factors(reader, node.inputs[0])
        is_large = node.op == "Mul" and self.size(*self.g.term(name).shape) >= _SMALL_CHAIN
        return list(map(self.g.term, node.inputs)) if is_large and self.g.term(name).dtype == COMPUTE else None

    def _dot(self, node: Node, a: Term, b: Term) -> Term | None:
        x, shape = self.g.term(node.inputs[0]), self.g.term(node.outputs[0]).shape
        axes = [x.axis(axis) for name in node.inputs[1:] for axis in self.g.graph.known.get(name, ())]
        width = x.shape[-1]
        if axes != [x.rank - 1] or a.shape != b.shape or not is_static([width]) or width < _SHORTEST_DOT:
            return None
        left, right = (self.reshaped(each, numel(x.shape[:-1]), 1, width) for each in (a, b))
        sums = self.reshaped(left.matmul(right, transB=1), *shape)
        return sums / width if node.op == "ReduceMean" else sums  # the quick kernel takes no factor

    def _affine(self, shift: Term, x: Term, scale: Term) -> Term | None:
        if x.rank < 3 or not is_static(x.shape[1:2]) or self.size(*x.shape[2:]) < _SHORTEST_PLANE:
            return None
        channels = x.shape[1]
        per_channel = (channels, *[1] * (x.rank - 2))
        if not {scale.shape, shift.shape} <= {per_channel, (1, *per_channel)}:
            return None
        statistics = (self.g.constant([value] * channels, COMPUTE) for value in (0, 1))
        operands = x, scale.reshape(channels), shift.reshape(channels), *statistics
        return self.g.op("BatchNormalization", *operands, epsilon=0.0)


def with_quick_products(graph: Graph, sizes: Bindings, live_rows: Bindings, threads: int) -> Graph:
    """A pass of the joint graph, with the same values under the same names. `live_rows` are at their most."""
    rewriter = _ProductRewriter(graph, sizes, live_rows, threads)
    g = rewriter.g
    rewrites = {"Gemm": rewriter.gemm, "Transpose": rewriter.transpose, "ReduceSum": rewriter.column_sums}
    nodes = g.graph.nodes
    for node in graph.nodes:
        g.place = node.place
        start = len(nodes)
        rewritten = rewrites[node.op](node) if node.op in rewrites else None
        if (rewritten or rewriter.fuse(node)) is None:
            nodes.append(node)
            continue
        for at, part in enumerate(nodes[start:], start):
            nodes[at] = replace(part, name=node.name if part.is_heavy else f"{node.name}{PART_OF}{at}")
        nodes[-1] = replace(nodes[-1], outputs=node.outputs)
    g.graph.prune()
    return g.graph
