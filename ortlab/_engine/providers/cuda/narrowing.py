"""Makes a graph compute in half precision where PyTorch would, just before it is opened.

Rules write float32, between conversions. Here a node that only moves half values, or that is a whole operator of
PyTorch's, takes them as they are. The steps inside any other operator stay in float32, as in PyTorch's kernels.
"""

from dataclasses import replace

import torch

from ortlab._ir.graph import RESHAPES, Graph, Node, Place, Type, ancestors
from ortlab._ir.inference import ONNX_TYPES
from ortlab._ir.precision import COMPUTE, FLOATS, HALF, dtype_name

_EXACT = RESHAPES | {"Transpose", "Slice", "Expand", "Concat", "Gather", "Pad", "Where", "Neg", "Relu"}
_ADD_IN_FLOAT32 = {"Gemm", "MatMul", "FusedMatMul", "Softmax", "LayerNormalization"}
_ARITHMETIC = {"Add", "Sub", "Mul"}
_ONE_STEP_CALLS = {"add", "sub", "rsub", "mul", "linear", "addmm"}
_BEFORE_STATISTICS = 3  # operands; a layer norm's means and deviations are float32 in any case


class _Narrower:
    """Writes one graph again. Nodes and their results keep their names, and a value is converted when needed."""

    def __init__(self, graph: Graph) -> None:
        self.wide = graph
        self.types = dict(graph.types)
        self.nodes: list[Node] = []
        self.holders: dict[str, str] = {}  # a value whose node was dropped -> the tensor that holds it exactly
        self.sources: dict[str, str] = {}  # a reshape -> the tensor that it began with

    def holder(self, name: str) -> str:
        return self.holders.get(name, name)

    def append(self, op: str, source: str, name: str, dtype: torch.dtype, place: Place, **attributes: int) -> str:
        if name not in self.types:
            self.types[name] = Type(dtype, self.types[source].shape)
            self.nodes.append(Node(name, op, (source,), (name,), attributes, "", place))
        return name

    def converted(self, name: str, dtype: torch.dtype, place: Place) -> str:
        source = self.holder(name)
        if self.types[source].dtype == dtype:
            return source
        return self.append("Cast", source, f"{source}_as_{dtype_name(dtype)}", dtype, place, to=ONNX_TYPES[dtype])

    def precision(self, node: Node) -> torch.dtype:
        call = self.wide.calls[node.place.call]
        own = call.meta.dtype if node.place.call in self.wide.half_calls else None
        if own and (node.op in _ADD_IN_FLOAT32 or node.handover):
            return own
        adds_gradients = node.op == "Add" and node.place.backward
        is_whole = node.op in _ARITHMETIC and own and (call.name in _ONE_STEP_CALLS or adds_gradients)
        floats = [name for name in node.inputs if name and self.wide.types[name].dtype == COMPUTE]
        dtypes = {self.types[self.holder(name)].dtype for name in floats if name not in self.wide.constants}
        if not (node.op in _EXACT or is_whole) or len(dtypes) != 1 or not dtypes <= HALF:
            return COMPUTE
        (dtype,) = dtypes
        constants = (torch.from_numpy(self.wide.constants[name]) for name in floats if name in self.wide.constants)
        return dtype if all(torch.equal(each.to(dtype).float(), each) for each in constants) else COMPUTE

    def add(self, node: Node) -> None:
        first, result = node.inputs[0], self.wide.types[node.outputs[0]].dtype
        if node.op == "Cast":
            if self.wide.is_widening(node):
                self.holders[node.outputs[0]] = self.holder(first)
            elif result in HALF and self.wide.types[first].dtype in FLOATS:
                self.holders[node.outputs[0]] = self.converted(first, result, node.place)
            else:
                self.nodes.append(replace(node, inputs=(self.holder(first),)))
            return
        dtype = self.precision(node)
        if node.op == "Pad" and dtype in HALF:  # its value is read on the CPU, so it must need no conversion
            is_zero = node.inputs[2] in self.wide.constants and not self.wide.constants[node.inputs[2]].any()
            node = replace(node, inputs=node.inputs[:2]) if is_zero else node
            dtype = dtype if is_zero else COMPUTE
        is_norm = node.op.startswith("LayerNormalization")
        inputs = []
        for at, name in enumerate(node.inputs):
            own = self.wide.types[name].dtype if name else None
            is_narrowed = own == COMPUTE and not (is_norm and at >= _BEFORE_STATISTICS)
            inputs.append(self.converted(name, dtype if is_narrowed else own, node.place) if own else "")
        for name in node.outputs[: 1 if node.op == "LayerNormalization" else None]:
            if self.types[name].dtype == COMPUTE:
                self.types[name] = replace(self.types[name], dtype=dtype)
        # At the edge of a session, a reshape would be a copy.
        if node.handover:
            inputs = [self.sources.get(name, name) for name in inputs]
        elif node.op == "Reshape":
            inputs[0] = self.sources[node.outputs[0]] = self.sources.get(inputs[0], inputs[0])
        self.nodes.append(replace(node, inputs=tuple(inputs)))


def narrowed(graph: Graph) -> Graph:
    """Its inputs and outputs keep their dtypes."""
    writer = _Narrower(graph)
    for node in graph.nodes:
        writer.add(node)
    outputs: list[str] = []
    for name in graph.outputs:
        dtype = graph.types[name].dtype
        output = writer.converted(name, dtype, Place())
        if output in outputs or output in graph.inputs:  # each needs memory of its own
            output = writer.append("Identity", output, f"{name}_copy", dtype, Place())
        outputs.append(output)
    return replace(graph, nodes=ancestors(writer.nodes, outputs), types=writer.types, outputs=outputs)
