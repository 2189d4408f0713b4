"""Graphs as ONNX protobufs."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .dims import Bindings, evaluate
from .graph import SIZES, Branch, Graph, Node
from .inference import ONNX_TYPES

OPSET, IR_VERSION = 18, 9


def to_model(graph: Graph, bindings: Bindings | None = None) -> onnx.ModelProto:
    """With `bindings`, a model for those sizes that needs nothing but its tensors."""

    def describe(name: str) -> onnx.ValueInfoProto:
        found = graph.types[name]
        if bindings is None:
            shape = [dim if isinstance(dim, int) else str(dim) for dim in found.shape]
        else:
            shape = [evaluate(dim, bindings) for dim in found.shape]
        return helper.make_tensor_value_info(name, ONNX_TYPES[found.dtype], shape)

    def attribute(node: Node, key: str, value: Any) -> Any:
        if not isinstance(value, Branch):
            return value
        result = f"{node.outputs[0]}/{key}"
        inner = helper.make_node(value.op, [node.inputs[index] for index in value.inputs], [result], result)
        output = describe(node.outputs[0])
        output.name = result
        return helper.make_graph([inner], result, [], [output])

    def convert(node: Node) -> onnx.NodeProto:
        attributes = {key: attribute(node, key, value) for key, value in node.attributes.items()}
        inputs = node.inputs[:1] if node.op == "If" else node.inputs
        return helper.make_node(node.op, inputs, node.outputs, node.name, domain=node.domain, **attributes)

    used = {name for node in graph.nodes for name in node.inputs}
    constants = {name: array for name, array in graph.constants.items() if name in used}
    inputs = list(graph.inputs)
    if SIZES in used and SIZES not in inputs:
        inputs.append(SIZES)
    if SIZES in inputs and bindings is not None:
        inputs.remove(SIZES)
        constants[SIZES] = np.array([evaluate(dim, bindings) for dim in graph.size_table], np.int64)
    inner = [name for node in graph.nodes for name in node.outputs if name and name not in graph.outputs]
    proto = helper.make_graph(
        [convert(node) for node in graph.nodes],
        "ortlab",
        [describe(name) for name in inputs],
        [describe(name) for name in graph.outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
        value_info=[describe(name) for name in inner],  # without these, ORT can crash while opening a session
    )
    domains = sorted({node.domain for node in graph.nodes} - {""})
    opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ortlab")
