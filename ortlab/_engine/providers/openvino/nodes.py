"""Which nodes OpenVINO is given. All others run on ORT's own kernels, between its sessions.

OpenVINO holds int64 in 32 bits and float64 in float32, and cannot read ortlab's loops. So it gets float arithmetic,
and integers only as sizes and as indices, whose range has been checked.
"""

from collections.abc import Sequence
from itertools import groupby

import torch

from ortlab._ir.graph import LIVE_ROWS, RESHAPES, SIZES, Graph, Node
from ortlab._ir.precision import COMPUTE

PRODUCTS = {"Gemm", "MatMul", "FusedMatMul"}
_MOVES = RESHAPES | {"Transpose", "Expand", "Slice", "Gather", "Pad", "Trilu"}
REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceMax"}
_ARITHMETIC = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Reciprocal", "Cast", "Concat", "Where", "DequantizeLinear", "Clip"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not", "Softmax", "LayerNormalization"),
    *("Exp", "Erf", "Tanh", "Sigmoid", "Relu", "HardSigmoid", "Gelu", "FastGelu", "QuickGelu"),
}
_TAKEN = PRODUCTS | _MOVES | REDUCTIONS | _ARITHMETIC
_DTYPES = {COMPUTE, torch.bfloat16, torch.bool}
_AVERAGING = {"mean", "layer_norm", "rms_norm", "group_norm", "attention"}


def _differs_from_pytorch(graph: Graph, node: Node) -> bool:
    call = graph.calls[node.place.call]
    if node.op in ("Div", "Erf"):  # x / x may exceed 1, and erf has no correct digit near 0
        is_gradient = node.place.backward and not node.place.recomputed
        return not is_gradient and call.name not in _AVERAGING
    if node.op == "ReduceMax":  # it skips NaN and -inf, which a boolean mask does not hold
        source = graph.producers().get(node.inputs[0])
        return not (source and source.op == "Cast" and graph.types[source.inputs[0]].dtype == torch.bool)
    return node.op == "Cast" and graph.types[node.outputs[0]].dtype == torch.bool  # NaN would be false


def _is_taken(graph: Graph, node: Node) -> bool:
    if node.place.stands_for in (LIVE_ROWS, "Sqrt"):  # OpenVINO's root is exact without the float64 around it
        return True
    if (node.op in RESHAPES or SIZES in node.inputs) and node.outputs[0] not in graph.outputs:
        return True  # a stage that reads such a value makes it itself
    only_first = node.op in _MOVES | REDUCTIONS
    dtypes = {graph.types[name].dtype for name in (*node.inputs[: 1 if only_first else None], *node.outputs) if name}
    masks = {torch.uint8} if node.op in _MOVES or node.op == "DequantizeLinear" else set()
    return node.op in _TAKEN and dtypes <= _DTYPES | masks and not _differs_from_pytorch(graph, node)


def suits_openvino(graph: Graph, nodes: Sequence[Node]) -> bool:
    return any(node.op in PRODUCTS for node in nodes) and all(_is_taken(graph, node) for node in nodes)


def cuts(graph: Graph, nodes: Sequence[Node]) -> set[int]:
    """The ends of each run of nodes that OpenVINO is to have."""
    found, start = set(), 0
    for _, group in groupby(nodes, lambda node: _is_taken(graph, node)):
        run = list(group)
        found |= {start, start + len(run)} if suits_openvino(graph, run) else set()
        start += len(run)
    return found - {0, len(nodes)}
