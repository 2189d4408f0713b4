"""Gradients by PyTorch's formulas: one for each ONNX operator that a gradient can flow through.

Where ORT's builder has a gradient operator, the same one is written, so that both sources share its optimizations.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ortlab._engine.lower.lowering import lower_call
from ortlab._engine.lower.rules.resampling import unpooled
from ortlab._engine.lower.table import overload, require
from ortlab._ir.builder import Term
from ortlab._ir.graph import MICROSOFT, Node, Place, Type


class Forward(NamedTuple):
    """The forward node whose gradient is being written."""

    x: Term  # its first input
    y: Term  # and its first result
    inputs: Sequence[Term]
    outputs: Sequence[Term]
    attributes: dict[str, Any]


def _kernel(op: str, *inputs: Term, **attributes: Any) -> Term:
    return inputs[0].g.op(op, *inputs, domain=MICROSOFT, **attributes)


def _power(node: Forward, dy: Term) -> Term:
    x = node.x
    exponent = dy.g.graph.constants[node.inputs[1].name].item()
    return dy * (lower_call(dy.g, overload("pow.Tensor_Scalar"), [x, exponent - 1], Type(x.dtype, x.shape)) * exponent)


def _slice(node: Forward, dy: Term) -> Term:
    bounds = node.x.shape, *(dy.g.graph.known[each.name] for each in node.inputs[1:])
    return _kernel("SliceGrad", dy, *map(dy.g.sizes, bounds), shape=node.x.shape)


def _look_up(node: Forward, dy: Term) -> Term:
    shape = node.x.shape
    axis = node.attributes.get("axis", 0)
    return _kernel("GatherGrad", dy.g.sizes(shape), node.inputs[1], dy, axis=axis, shape=shape, dtype=dy.dtype)


def _gather_elements(node: Forward, dy: Term) -> Term:
    zeros = dy.g.full(node.x.shape, 0)
    return dy.g.op("ScatterElements", zeros, node.inputs[1], dy, axis=node.attributes["axis"], reduction="add")


def _cross_entropy(node: Forward, dy: Term) -> Term:
    logs = node.outputs[1]
    return _kernel("SoftmaxCrossEntropyLossGrad", dy, logs, node.inputs[1], shape=logs.shape)


def _product(node: Forward, dy: Term) -> Iterator[Term]:
    def times(left: Term, right: Term) -> Term:
        return dy.g.op("Gemm" if left.rank == right.rank == 2 else "MatMul", left, right)

    def flipped(x: Term, is_flipped: bool = True) -> Term:
        return x.swap(-1, -2) if is_flipped else x

    a, b = node.inputs[:2]
    flips_a = bool(node.attributes.get("transA"))
    flips_b = bool(node.attributes.get("transB"))
    yield times(flipped(b, flips_b), flipped(dy)) if flips_a else times(dy, flipped(b, not flips_b))
    yield times(flipped(dy), flipped(a, flips_a)) if flips_b else times(flipped(a, not flips_a), dy)
    yield dy


def _layer_norm(node: Forward, dy: Term) -> list[Term]:
    results = [Type(dy.dtype, each.shape) for each in node.inputs]
    return dy.g.multi("LayerNormalizationGrad", [dy, *node.inputs[:2], *node.outputs[1:]], results, MICROSOFT)


def _convolution(node: Forward, dy: Term) -> list[Term]:
    x, weight = node.inputs[:2]
    results = [Type(dy.dtype, shape) for shape in (x.shape, weight.shape, weight.shape[:1])]
    return dy.g.multi("ConvGrad", [dy, x, weight], results, MICROSOFT, **node.attributes)


def _division(node: Forward, dy: Term) -> Iterator[Term]:
    a, b = node.inputs
    yield dy / b
    yield -dy * (a / b / b)


# From a node and its result's gradient: that of its first input, or those of its leading inputs in turn.
# Their broadcasting is undone afterwards, and those that nothing needs are pruned.
FORMULAS: dict[str, Callable[[Forward, Term], Term | Iterable[Term]]] = {
    "Identity": lambda node, dy: dy,
    "Neg": lambda node, dy: -dy,
    "Abs": lambda node, dy: dy * node.x.apply("Sign"),
    "Exp": lambda node, dy: dy * node.y,
    "Reciprocal": lambda node, dy: -dy * (node.y * node.y),
    "Sin": lambda node, dy: dy * node.x.apply("Cos"),
    "Pow": _power,
    "Sigmoid": lambda node, dy: _kernel("SigmoidGrad", dy, node.y),
    "Relu": lambda node, dy: _kernel("ReluGrad", dy, node.y),
    "Gelu": lambda node, dy: _kernel("GeluGrad", dy, node.x),
    "FastGelu": lambda node, dy: _kernel("FastGeluGrad", dy, node.x),
    "QuickGelu": lambda node, dy: _kernel("QuickGeluGrad", dy, node.x, **node.attributes),
    "Softmax": lambda node, dy: _kernel("SoftmaxGrad_13", dy, node.y, axis=node.attributes["axis"]),
    "LogSoftmax": lambda node, dy: _kernel("LogSoftmaxGrad_13", dy, node.y, axis=node.attributes["axis"]),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Reshape": lambda node, dy: dy.reshape(*node.x.shape),
    "Expand": lambda node, dy: dy,
    "ReduceSum": lambda node, dy: dy.expand(node.x.shape),
    "Transpose": lambda node, dy: dy.permute(*map(node.attributes["perm"].index, range(dy.rank))),
    "Slice": _slice,
    "Gather": _look_up,
    "GatherElements": _gather_elements,
    "MaxPool": lambda node, dy: unpooled(dy, node.outputs[1], node.x.shape),
    "Add": lambda node, dy: (dy, dy),
    "Sub": lambda node, dy: (dy, -dy),
    "Mul": lambda node, dy: (dy * other for other in reversed(node.inputs)),
    "Div": _division,
    "Gemm": _product,
    "MatMul": _product,
    "LayerNormalization": _layer_norm,
    "Conv": _convolution,
}


def backward(nodes: list[Node], live: set[str], inputs: list[str], seed: Term) -> list[Term]:
    """Takes the nodes in reverse, each through its formula, and returns the gradients of `inputs`."""
    g = seed.g
    shares: dict[str, list[Term]] = defaultdict(list, {g.graph.outputs[0]: [seed]})  # one for each use of a value
    places: dict[str, Place] = {}  # where the last share arrives

    def total(name: str) -> Term:
        if len(shares[name]) == 1:
            return shares[name][0]
        g.place = places[name]
        return g.op("Sum", *shares[name])

    for node in reversed(nodes):
        dy = total(node.outputs[0])
        g.place = place = Place(node.place.call, backward=True, counterpart=node.outputs[0])
        for name, share in _gradients(node, dy, live):
            shares[name].append(share)
            places[name] = place
    return list(map(total, inputs))


def _gradients(node: Node, dy: Term, live: Collection[str]) -> list[tuple[str, Term]]:
    """The share that the node adds to the gradient of each of its inputs."""
    if node.gradient:
        return [(name, rule(dy)) for name, rule in node.gradient]
    require(node.op in FORMULAS, f"ortlab has no formula for the gradient of ONNX's {node.op}")
    inputs, outputs = ([dy.g.term(name) for name in names if name] for names in (node.inputs, node.outputs))
    found = FORMULAS[node.op](Forward(inputs[0], outputs[0], inputs, outputs, node.attributes), dy)
    shares = zip(inputs, [found] if isinstance(found, Term) else found, strict=False)
    return [(x.name, share.sum_to(x.shape)) for x, share in shares if x.name in live]
