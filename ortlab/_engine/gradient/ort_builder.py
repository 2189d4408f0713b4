"""Gradients from the gradient builder of ORT's training engine."""

import functools
import re
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper

from ortlab._base import ort_internals as runtime
from ortlab._engine.lower.table import Unsupported
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import broadcast, broadcast_axes, numel, surely_differ
from ortlab._ir.graph import Graph, Node, Place, Type
from ortlab._ir.inference import TORCH_TYPES, infer
from ortlab._ir.serialize import to_model

_placeholder = functools.cache(runtime.register_placeholder)


def backward(nodes: list[Node], live: set[str], inputs: list[str], seed: Term) -> list[Term]:
    """Shows the nodes to ORT's builder, copies what it adds into the graph, and returns the gradients of `inputs`."""
    g = seed.g
    result = g.graph.outputs[0]
    shown, copies = _shown_to_builder(g.graph, list(map(_with_placeholder, nodes)), result)
    built = runtime.build_gradient_graph(to_model(shown).SerializeToString(), result, set(inputs))
    gradients = _Importer(g, shown, copies).run(onnx.load_from_string(built).graph, result, seed)
    return [gradients[f"{name}_grad"] for name in inputs]


def _with_placeholder(node: Node) -> Node:
    """A placeholder stands for each node that has a rule of ours."""
    if not node.gradient:
        return node
    attributes = {"operator": _placeholder(len(node.inputs)), "overload_name": ""}
    return replace(node, op="ATen", domain=runtime.PLACEHOLDER_DOMAIN, attributes=attributes)


def _shown_to_builder(graph: Graph, nodes: list[Node], result: str) -> tuple[Graph, dict[str, str]]:
    """A graph of just these nodes. The builder fails on a node that reads a value twice, so it reads a copy."""
    shown, copies = [], {}
    for node in nodes:
        names = list(node.inputs)
        for at, name in enumerate(node.inputs):
            if name and name in node.inputs[:at] and name not in graph.constants:
                names[at] = copy = f"{node.name}_operand{at}"
                copies[copy] = name
                graph.types[copy] = graph.types[name]
                shown.append(Node(copy, "Identity", (name,), (copy,), {}, "", node.place))
        shown.append(replace(node, inputs=tuple(names)))
    made = {name for node in shown for name in node.outputs} | graph.constants.keys() | {""}
    inputs = list(dict.fromkeys(name for node in shown for name in node.inputs if name not in made))
    return replace(graph, nodes=shown, inputs=inputs, outputs=[result]), copies


class _Importer:
    """Adds the builder's backward nodes to our graph, with exact shapes and with what they differentiate."""

    def __init__(self, g: Builder, shown: Graph, copies: dict[str, str]) -> None:
        self.g = g
        self.forward = {node.name: node for node in shown.nodes}
        self.first_user = {name: node for node in reversed(shown.nodes) for name in node.inputs}
        self.terms = {copy: g.term(name) for copy, name in copies.items()}  # by the builder's names

    def run(self, built: onnx.GraphProto, result: str, seed: Term) -> dict[str, Term]:
        g = self.g
        self.terms[f"{result}_grad"] = seed
        for tensor in built.initializer:
            if tensor.name not in g.graph.types:
                self.terms[tensor.name] = g.constant(numpy_helper.to_array(tensor), TORCH_TYPES[tensor.data_type])
        for proto in built.node:
            if proto.name not in self.forward:
                self.add(proto)
        return self.terms

    def add(self, proto: onnx.NodeProto) -> None:
        summed = re.fullmatch(r"AccumulateGrad_(.*)_grad", proto.name)
        source = self.first_user[summed[1]] if summed else self.forward[proto.name.partition("_Grad/")[0]]
        self.g.place = Place(source.place.call, backward=True, counterpart=source.outputs[0])
        inputs = [self.terms.get(name) or self.g.term(name) if name else None for name in proto.input]
        for name, term in zip(proto.output, self.convert(proto, source, inputs), strict=False):
            expected = self.differentiated(name)
            if expected and term and surely_differ(term.shape, expected.shape):
                raise Unsupported(f"ORT's gradient for {source.op} has the wrong shape")
            self.terms[name] = term

    def differentiated(self, name: str) -> Type | None:
        """The type of the value whose gradient has this name."""
        match = re.fullmatch(r"([^/]*)_grad(_\d+)?", name)
        return self.g.graph.types.get(match[1]) if match else None

    def convert(self, proto: onnx.NodeProto, source: Node, inputs: list[Any]) -> list[Any]:
        g, op = self.g, proto.op_type
        attributes = {each.name: _attribute(each) for each in proto.attribute}
        if op == "ATen":
            return [rule(inputs[0]) for _, rule in source.gradient or ()]
        if op == "Constant":
            return [g.constant(numpy_helper.to_array(attributes["value"]), TORCH_TYPES[attributes["value"].data_type])]
        if op == "ReluGrad":  # ORT may read the input, where PyTorch and the next layer keep only the result
            inputs[1] = g.term(source.outputs[0])
        # Sizes are known, so no value is stashed only for its shape.
        if op == "Shape":
            return [g.sizes(inputs[0].shape)]
        if op == "Size":
            return [g.lift(numel(inputs[0].shape), torch.int64)]
        if op == "BroadcastGradientArgs":
            shapes = [g.graph.known[each.name] for each in inputs]
            return [g.sizes(broadcast_axes(shape, broadcast(*shapes))) for shape in shapes]
        if op in ("ReduceSum", "ReduceSumTraining") and len(inputs) > 1:
            total = inputs[0].sum(g.graph.known[inputs[1].name])
            names = tuple(each.name for each in inputs)
            kept = infer(g.graph, "ReduceSum", names, attributes).shape if g.graph.known[names[1]] else total.shape
            return [total.reshape(*kept)]
        inferred = infer(g.graph, op, tuple(each.name if each else "" for each in inputs), attributes)
        if op == "Reshape":
            return [inputs[0].reshape(*inferred.shape)]
        if not op.endswith(("Grad", "Grad_13")):
            return [g.op(op, *inputs, domain=proto.domain, **attributes)]
        results = g.multi(
            op, inputs, [self.differentiated(name) or inferred for name in proto.output], proto.domain, **attributes
        )
        wanted = tuple(term.name if name else "" for term, name in zip(results, proto.output, strict=True))
        if op == "ConvGrad":  # it computes only the outputs that have a name
            g.graph.nodes[-1] = replace(g.graph.nodes[-1], outputs=wanted)
        return results


def _attribute(proto: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(proto)
    return value.decode() if isinstance(value, bytes) else value
