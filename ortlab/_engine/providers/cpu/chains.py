"""Runs a multiplication and the node that reads it as one kernel, which spares the norms a pass over memory.

Only steps within one operator's formula are joined, so every value that the user's program has stays in the graph.
"""

from collections import Counter
from collections.abc import Callable

from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import is_static, numel
from ortlab._ir.graph import MICROSOFT, Graph, Node
from ortlab._ir.precision import COMPUTE

from .convolutions import block_size

_SMALL = 1 << 16  # elements
_SHORTEST_DOT = 192
_SHORTEST_PLANE = 32
_MOST_THREADS = 2  # BatchNormalization runs on one, where it is two to three times as quick as Mul and Add


class Chains:
    """Those of one pass. `size` multiplies dims at today's sizes, and `reshaped` allows for counts of live rows."""

    def __init__(
        self, g: Builder, graph: Graph, size: Callable[..., int], reshaped: Callable[..., Term], threads: int
    ) -> None:
        self.g = g
        self._threads = threads
        self._size = size
        self._reshaped = reshaped
        self._producers = graph.producers()
        self._uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.inputs)])

    def fuse(self, node: Node) -> Term | None:
        if node.op in ("ReduceSum", "ReduceMean") and (factors := self._factors(node, node.inputs[0])):
            return self._dot(node, *factors) if block_size() else None  # only x86 has a quick kernel for one row
        if node.op == "Add" and self._threads <= _MOST_THREADS and (factors := self._factors(node, node.inputs[0])):
            return self._affine(self.g.term(node.inputs[1]), *factors)
        return None

    def _factors(self, reader: Node, name: str) -> list[Term] | None:
        node = self._producers.get(name)
        if node is None or self._uses[name] > 1 or node.place.call != reader.place.call:
            return None
        if node.op == "Reshape" and reader.op != "Add":  # as for a long sum in parts
            return self._factors(reader, node.inputs[0])
        is_large = node.op == "Mul" and self._size(*self.g.term(name).shape) >= _SMALL
        return list(map(self.g.term, node.inputs)) if is_large and self.g.term(name).dtype == COMPUTE else None

    def _dot(self, node: Node, a: Term, b: Term) -> Term | None:
        x, shape = self.g.term(node.inputs[0]), self.g.term(node.outputs[0]).shape
        axes = [x.axis(axis) for name in node.inputs[1:] for axis in self.g.graph.known.get(name, ())]
        width = x.shape[-1]
        if axes != [x.rank - 1] or a.shape != b.shape or not is_static([width]) or width < _SHORTEST_DOT:
            return None
        rows = (self._reshaped(each, numel(x.shape[:-1]), 1, width) for each in (a, b))
        sums = self._reshaped(self.g.op("FusedMatMul", *rows, domain=MICROSOFT, transB=1), *shape)
        return sums / width if node.op == "ReduceMean" else sums  # the quick kernel takes no factor

    def _affine(self, shift: Term, x: Term, scale: Term) -> Term | None:
        if x.rank < 3 or not is_static(x.shape[1:2]) or self._size(*x.shape[2:]) < _SHORTEST_PLANE:
            return None
        channels = x.shape[1]
        per_channel = (channels, *[1] * (x.rank - 2))
        if not {scale.shape, shift.shape} <= {per_channel, (1, *per_channel)}:
            return None
        statistics = (self.g.constant([value] * channels, COMPUTE) for value in (0, 1))
        operands = x, scale.reshape(channels), shift.reshape(channels), *statistics
        return self.g.op("BatchNormalization", *operands, epsilon=0.0)
