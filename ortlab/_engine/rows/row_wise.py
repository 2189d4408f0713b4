"""Which ONNX nodes work on each row by itself. A row is a slice along a value's leading axes."""

from dataclasses import dataclass

from ortlab._ir.dims import Dim, Shape, numel
from ortlab._ir.graph import RESHAPES, Graph, Node

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Exp", "Log", "Sqrt", "Reciprocal", "Pow", "Clip", "Erf"),
    *("Tanh", "Sigmoid", "Relu", "LeakyRelu", "Gelu", "FastGelu", "QuickGelu", "Cast", "DequantizeLinear", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not", "IsNaN", "HardSigmoid"),
    *("TanhGrad", "SigmoidGrad", "ReluGrad", "GeluGrad", "QuickGeluGrad"),
}
_ALONG_LAST_AXIS = {"Softmax", "LogSoftmax", "SoftmaxGrad_13", "LayerNormalization"}
REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceMax"}


@dataclass(frozen=True, slots=True)
class RowUse:
    """How a node can run on some rows alone."""

    has_rows: tuple[bool, ...]  # for each input
    adds_rows_up: bool = False  # then its result has no rows, and those that are left out must be zero


def tail_of(shape: Shape, rows: Dim) -> Shape | None:
    """The shape of one row, if the leading axes hold this many."""
    return next((shape[at:] for at in range(1, len(shape) + 1) if numel(shape[:at]) == rows), None)


def reduced_axes(graph: Graph, node: Node) -> list[int]:
    rank = len(graph.types[node.inputs[0]].shape)
    return [axis % rank for axis in graph.known[node.inputs[1]]]


def row_use(graph: Graph, node: Node, rows: Dim) -> RowUse | None:
    shapes = [graph.types[name].shape if name else () for name in node.inputs]
    tail = tail_of(shapes[0], rows) if shapes else None
    only_first = (True, *[False] * (len(shapes) - 1))
    if node.op == "Gemm" and shapes[0][0] == rows:
        if not node.attributes.get("transA"):
            return RowUse(only_first) if all(len(shape) < 2 for shape in shapes[2:]) else None
        return RowUse((True, True), True) if len(shapes) == 2 and not node.attributes.get("transB") else None
    if node.op in REDUCTIONS and tail is not None and len(shapes) == 2 and node.inputs[1] in graph.known:
        leading = {axis for axis, size in enumerate(shapes[0][: len(shapes[0]) - len(tail)]) if size != 1}
        reduced = leading.intersection(reduced_axes(graph, node))
        is_total = node.op == "ReduceSum" and reduced == leading
        return RowUse(only_first, is_total) if is_total or not reduced else None
    result = tail_of(graph.types[node.outputs[0]].shape, rows) if node.outputs[0] else None
    if result is None:
        return None
    if node.op in RESHAPES:
        return None if tail is None else RowUse(only_first)
    if node.op in _ELEMENTWISE or (node.op in _ALONG_LAST_AXIS and result and node.attributes.get("axis", -1) == -1):
        counts = [numel(shape[: max(len(shape) - len(result), 0)]) for shape in shapes]
        return RowUse(tuple(count == rows for count in counts)) if set(counts) <= {1, rows} else None
    return None
