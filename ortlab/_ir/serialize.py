"""Graphs as ONNX protobufs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .dims import Bindings, evaluate, tidy
from .graph import SIZES, Body, Graph, Node
from .inference import ONNX_TYPES

IR_VERSION = 9


def _domains(nodes: Sequence[Node]) -> set[str]:
    return {node.domain for node in nodes}.union(*(_domains(body.nodes) for node in nodes for body in node.bodies))


def to_model(graph: Graph, bindings: Bindings | None = None) -> onnx.ModelProto:
    """With `bindings`, a model for those sizes that needs nothing but its tensors."""

    def describe(name: str) -> onnx.ValueInfoProto:
        found = graph.types[name]
        if found.is_list:
            return helper.make_tensor_sequence_value_info(name, ONNX_TYPES[found.dtype], None)
        shape = [dim if isinstance(dim, int) else tidy(dim.xreplace(bindings or {})) for dim in found.shape]
        shape = [dim if isinstance(dim, int) else str(dim) for dim in shape]
        if name == SIZES:  # the table may grow after this
            shape = ["entries"]
        return helper.make_tensor_value_info(name, ONNX_TYPES[found.dtype], shape)

    def convert(node: Node, outer_names: Mapping[str, str]) -> onnx.NodeProto:
        inputs = [outer_names.get(name, name) for name in node.inputs]
        attributes = dict(node.attributes)
        own = len(inputs) - max((len(body.captured) for body in node.bodies), default=0)
        for key, body in node.attributes.items():
            if isinstance(body, Body):
                names = dict(zip(body.captured, inputs[own:], strict=True))
                attributes[key] = helper.make_graph(
                    [convert(each, names) for each in body.nodes],
                    f"{node.name}/{key}",
                    [describe(name) for name in body.parameters],
                    [describe(name) for name in body.results],
                )
        return helper.make_node(node.op, inputs[:own], node.outputs, node.name, domain=node.domain, **attributes)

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
        [convert(node, {}) for node in graph.nodes],
        "ortlab",
        [describe(name) for name in inputs],
        [describe(name) for name in graph.outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
        value_info=[describe(name) for name in inner],  # without these, ORT can crash while opening a session
    )
    domains = sorted(_domains(graph.nodes) - {""})
    opsets = [helper.make_opsetid("", graph.provider.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ortlab")
