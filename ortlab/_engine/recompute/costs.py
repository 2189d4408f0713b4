"""The bytes and the estimated time of a graph's values and nodes, at given sizes."""

import functools
import math

from ortlab._base.flops import convolution_flops, product_flops
from ortlab._ir.dims import Bindings, evaluate
from ortlab._ir.graph import HEAVY, RESHAPES, Graph, Node
from ortlab._ir.precision import dtype_name
from ortlab._step.step import TensorInfo


class Costs:
    """One graph at the sizes of one call."""

    def __init__(self, graph: Graph, bindings: Bindings) -> None:
        self.graph = graph
        self.bindings = bindings
        self._size = functools.cache(lambda dim: evaluate(dim, bindings))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(map(self._size, self.graph.types[name].shape))

    def is_known(self, name: str) -> bool:
        """False for a value with a size that the graph only finds as it runs."""
        shape = self.graph.types[name].shape
        return all(isinstance(dim, int) or dim.free_symbols <= self.bindings.keys() for dim in shape)

    def info(self, name: str) -> TensorInfo:
        dtype = self.graph.types[name].dtype
        return TensorInfo(self.shape(name), dtype_name(dtype), dtype.itemsize)

    def nbytes(self, name: str) -> int:
        return math.prod(self.shape(name)) * self.graph.types[name].dtype.itemsize

    def flops(self, node: Node) -> int:
        """Two for each multiply-add of a product or convolution, and otherwise one for each element written."""
        result = self.shape(next(filter(None, node.outputs)))
        if node.op in RESHAPES:
            return 0
        if node.handover:
            return evaluate(node.handover.flops, self.bindings)
        if node.bodies and node.bodies[0].flops != 0:
            return evaluate(node.bodies[0].flops, self.bindings)
        if node.op not in HEAVY:
            return math.prod(result)
        first, second = self.shape(node.inputs[0]), self.shape(node.inputs[1])
        if node.op.startswith("Conv"):
            return convolution_flops(first, second, result, is_transposed=node.op != "Conv")
        return product_flops(result, first[-2 if node.attributes.get("transA") else -1])

    def seconds(self, node: Node) -> float:
        if node.is_heavy:
            return self.graph.provider.seconds("MatMul", self.flops(node))
        elements = max(math.prod(self.shape(name)) for name in (*node.inputs[:1], node.outputs[0]))
        return self.graph.provider.seconds(node.op, elements)
