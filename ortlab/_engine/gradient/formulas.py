"""Gradients by PyTorch's formulas: one for each ONNX operator that a gradient can flow through.

Where ORT's builder has a gradient operator, the same one is written, so that both sources share its optimizations.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ortlab._engine.lower.lowering import lower_call
from ortlab._engine.lower.rules.resampling import unpooled
from ortlab._engine.lower.table import overload, require
from ortlab._ir.builder import Term
from ortlab._ir.dims import Shape
from ortlab._ir.graph import MICROSOFT, Node, Place, Type


@dataclass(frozen=True, slots=True)
class Forward:
    """The forward node whose gradient is being written."""

    inputs: Sequence[Term]
    outputs: Sequence[Term]
    attributes: dict[str, Any]

    @property
    def x(self) -> Term:
        return self.inputs[0]

    @property
    def y(self) -> Term:
        return self.outputs[0]

    def integers(self, at: int) -> Shape:
        """The contents of an input that holds sizes, axes or bounds."""
        return self.x.g.graph.known[self.inputs[at].name]


# From a node and its result's gradient: for each of its leading inputs, a function that writes that one's gradient.
# Only those that are needed are called, and their broadcasting is undone afterwards.
Shares = Sequence[Callable[[], Term]]
Formula = Callable[[Forward, Term], Shares]


def _kernel(op: str, *inputs: Term, **attributes: Any) -> Term:
    return inputs[0].g.op(op, *inputs, domain=MICROSOFT, **attributes)


def _kernel_for_all(op: str, inputs: list[Term], shapes: list[Shape], **attributes: Any) -> Shares:
    results = inputs[0].g.multi(op, inputs, [Type(inputs[0].dtype, shape) for shape in shapes], MICROSOFT, **attributes)
    return [lambda result=result: result for result in results]  # type: ignore[misc]


def _silu(node: Forward, dy: Term) -> Term:
    require(node.attributes["alpha"] == 1, "PyTorch has no QuickGelu but silu")
    return _kernel("QuickGeluGrad", dy, node.x, alpha=1.0)


def _power(node: Forward, dy: Term) -> Term:
    x = node.x
    exponent = dy.g.graph.constants[node.inputs[1].name].item()
    if exponent == 0:
        return dy.g.full(x.shape, 0)
    return dy * (lower_call(dy.g, overload("pow.Tensor_Scalar"), [x, exponent - 1], Type(x.dtype, x.shape)) * exponent)


def _transpose(node: Forward, dy: Term) -> Term:
    order = node.attributes["perm"]
    return dy.permute(*map(order.index, range(len(order))))


def _slice(node: Forward, dy: Term) -> Term:
    bounds = node.x.shape, *map(node.integers, range(1, 5))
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


def _product(node: Forward, dy: Term) -> Shares:
    def times(left: Term, right: Term) -> Term:
        return dy.g.op("Gemm" if left.rank == right.rank == 2 else "MatMul", left, right)

    def flipped(x: Term, is_flipped: bool = True) -> Term:
        return x.swap(-1, -2) if is_flipped else x

    a, b = node.inputs[:2]
    flips_a = bool(node.attributes.get("transA"))
    flips_b = bool(node.attributes.get("transB"))
    return [
        lambda: times(flipped(b, flips_b), flipped(dy)) if flips_a else times(dy, flipped(b, not flips_b)),
        lambda: times(flipped(dy), flipped(a, flips_a)) if flips_b else times(flipped(a, not flips_a), dy),
        lambda: dy,
    ]


def _layer_norm(node: Forward, dy: Term) -> Shares:
    (x, weight, bias), (_, mean, inverse) = node.inputs, node.outputs
    return _kernel_for_all(
        "LayerNormalizationGrad", [dy, x, weight, mean, inverse], [x.shape, weight.shape, bias.shape]
    )


def _convolution(node: Forward, dy: Term) -> Shares:
    x, weight = node.inputs[:2]
    return _kernel_for_all("ConvGrad", [dy, x, weight], [x.shape, weight.shape, weight.shape[:1]], **node.attributes)


def _division(node: Forward, dy: Term) -> Shares:
    a, b = node.inputs
    return [lambda: dy / b, lambda: -dy * (a / b / b)]


_OF_FIRST_INPUT: dict[str, Callable[[Forward, Term], Term]] = {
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
    "QuickGelu": _silu,
    "Softmax": lambda node, dy: _kernel("SoftmaxGrad_13", dy, node.y, axis=node.attributes["axis"]),
    "LogSoftmax": lambda node, dy: _kernel("LogSoftmaxGrad_13", dy, node.y, axis=node.attributes["axis"]),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
    "Reshape": lambda node, dy: dy.reshape(*node.x.shape),
    "Expand": lambda node, dy: dy,
    "ReduceSum": lambda node, dy: dy.expand(node.x.shape),
    "Transpose": _transpose,
    "Slice": _slice,
    "Gather": _look_up,
    "GatherElements": _gather_elements,
    "MaxPool": lambda node, dy: unpooled(dy, node.outputs[1], node.x.shape),
}


def _of_first_input(write: Callable[[Forward, Term], Term]) -> Formula:
    return lambda node, dy: [lambda: write(node, dy)]


FORMULAS: dict[str, Formula] = {
    **{op: _of_first_input(write) for op, write in _OF_FIRST_INPUT.items()},
    "Add": lambda node, dy: [lambda: dy, lambda: dy],
    "Sub": lambda node, dy: [lambda: dy, lambda: -dy],
    "Mul": lambda node, dy: [lambda: dy * node.inputs[1], lambda: dy * node.x],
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
        return [(name, rule(dy)) for name, rule in zip(node.gradient.inputs, node.gradient.rules, strict=True)]
    require(node.op in FORMULAS, f"ortlab has no formula for the gradient of ONNX's {node.op}")
    inputs, outputs = ([dy.g.term(name) for name in names if name] for names in (node.inputs, node.outputs))
    shares = FORMULAS[node.op](Forward(inputs, outputs, node.attributes), dy)
    return [(x.name, share().sum_to(x.shape)) for x, share in zip(inputs, shares, strict=False) if x.name in live]
