"""The bytes and the estimated time of a graph's values and nodes, at given sizes."""

import math

from ortlab._ir.dims import Bindings, Dim, evaluate
from ortlab._ir.graph import HEAVY, RESHAPES, Graph, Node
from ortlab._ir.precision import dtype_name
from ortlab._step.step import TensorInfo

# Rates of two current x86 cores. They are fixed, so that one budget gives one plan on every run.
_FLOPS_A_SECOND = 250e9
_ELEMENTS_A_SECOND = 8e9
_SECONDS_A_NODE = 2e-6
_PASSES = {"Gelu": 5, "FastGelu": 3, "QuickGelu": 3, "Erf": 6, "LayerNormalization": 8, "Softmax": 2, "LogSoftmax": 2}
_PASSES |= {"Where": 30, "MaxPool": 20, "Pow": 20, "Cast": 3, "ReorderInput": 2, "ReorderOutput": 4}


class Costs:
    def __init__(self, graph: Graph, bindings: Bindings) -> None:
        self.graph, self.bindings = graph, bindings
        self._dims: dict[Dim, int] = {}

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self.graph.types[name].shape
        for dim in shape:
            if dim not in self._dims:
                self._dims[dim] = evaluate(dim, self.bindings)
        return tuple(self._dims[dim] for dim in shape)

    def info(self, name: str) -> TensorInfo:
        dtype = self.graph.types[name].dtype
        return TensorInfo(self.shape(name), dtype_name(dtype), dtype.itemsize)

    def nbytes(self, name: str) -> int:
        return math.prod(self.shape(name)) * self.graph.types[name].dtype.itemsize

    def flops(self, node: Node) -> int:
        """Two for each multiply-add of a product or convolution, and otherwise one for each element written."""
        written = math.prod(self.shape(next(filter(None, node.outputs))))
        if node.op in RESHAPES:
            return 0
        if node.handover:
            return evaluate(node.handover.flops, self.bindings)
        if node.bodies and node.bodies[0].flops != 0:
            return evaluate(node.bodies[0].flops, self.bindings)
        if node.op not in HEAVY:
            return written
        first, second = self.shape(node.inputs[0]), self.shape(node.inputs[1])
        if node.op.startswith("Conv"):
            return 2 * (written if node.op == "Conv" else math.prod(first)) * math.prod(second[1:])
        return 2 * written * first[-2 if node.attributes.get("transA") else -1]

    def seconds(self, node: Node) -> float:
        if node.is_heavy:
            return _SECONDS_A_NODE + self.flops(node) / _FLOPS_A_SECOND
        elements = max(math.prod(self.shape(name)) for name in (*node.inputs[:1], node.outputs[0]))
        return _SECONDS_A_NODE + elements * _PASSES.get(node.op, 1) / _ELEMENTS_A_SECOND
