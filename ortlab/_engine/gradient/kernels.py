"""Puts vectorized arithmetic in the place of ORT kernels that are slow or imprecise on the CPU."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ortlab._engine.lower.rules.convolution import Window, bias_gradient, input_gradient, weight_gradient
from ortlab._ir.builder import Term
from ortlab._ir.control import branch
from ortlab._ir.dims import numel, replaced
from ortlab._ir.graph import MICROSOFT, Node

from .lookups import table_gradient
from .rewriting import Rewriter

_SMALL = 4096  # below this many elements, one slow node beats several quick ones
_REPLACEMENTS: dict[str, tuple[Callable[..., Any], bool]] = {}


def _replaces(op: str, always: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(replacement: Callable[..., Any]) -> Callable[..., Any]:
        _REPLACEMENTS[op] = replacement, always
        return replacement

    return register


def replacement_for(op: str) -> Callable[..., Any]:
    return _REPLACEMENTS[op][0]


def replace_slow_kernel(r: Rewriter, node: Node, inputs: list[Any]) -> Any:
    if node.op not in _REPLACEMENTS:
        return None
    replacement, always = _REPLACEMENTS[node.op]
    sizes = [numel(term.shape) for term in inputs if term]
    if not always and all(isinstance(size, int) and size < _SMALL for size in sizes):
        return None
    r.g.place = replace(node.place, stands_for=node.op)
    return replacement(node, *inputs)


@_replaces("Sigmoid", always=True)
def sigmoid(node: Node, x: Term) -> Term:
    """ORT's kernel has no correct digit below -15, where a logarithm of it still matters."""
    return ((-x).apply("Exp") + 1).apply("Reciprocal")


def _centre(x: Term) -> Term:
    return x - x.reduce("ReduceMean", [-1])


@_replaces("LayerNormalization", always=True)
def layer_norm(node: Node, x: Term, weight: Term, bias: Term) -> list[Term]:
    """ORT's one-pass variance fails on rows with a large mean, so the mean is taken out first."""
    g = x.g
    return g.multi(
        node.op, [_centre(x), weight, bias], [g.graph.types[name] for name in node.outputs], **node.attributes
    )


@_replaces("LayerNormalizationGrad", always=True)
def layer_norm_gradient(node: Node, dy: Term, x: Term, weight: Term, mean: Term, inverse: Term) -> list[Term]:
    rows = range(x.rank - 1)
    normalized = (_centre(x) - mean) * inverse
    d_bias, d_weight = (each.sum(rows).reshape(*weight.shape) for each in (dy, dy * normalized))
    scaled = dy * weight
    dx = (_centre(scaled) - normalized * (scaled * normalized).reduce("ReduceMean", [-1])) * inverse
    return [dx, d_weight, d_bias]


def _keep_where(condition: Term, x: Term) -> Term:
    """Where(condition, x, 0). Multiplying is ten times quicker, and equal while x is finite."""
    g = x.g
    finite = x.reduce("ReduceSum", range(x.rank)).apply("Abs") < math.inf
    ones = g.op("DequantizeLinear", condition.cast(torch.uint8), g.lift(1, x.dtype), dtype=x.dtype)
    return branch(finite, lambda: x * ones, lambda: g.op("Where", condition, x, g.lift(0, x.dtype)))


@_replaces("ReluGrad")
def relu_gradient(node: Node, dy: Term, y: Term) -> Term:
    return _keep_where(y > 0, dy)


@_replaces("Where")
def where(node: Node, condition: Term, chosen: Term, other: Term) -> Term | None:
    g = condition.g
    shape = g.graph.types[node.outputs[0]].shape
    for x, fill, keep in (chosen, other, condition), (other, chosen, ~condition):
        constant = g.graph.constants.get(fill.name)
        if x.dtype == torch.float32 and x.shape == shape and constant is not None and constant.size == 1:
            if constant.item() == 0:
                return _keep_where(keep, x)
            if condition.shape != shape:
                return _keep_where(keep, x) + g.op("Where", keep, g.lift(0, x.dtype), fill)
    return None


def _halfway_to_one(x: Term) -> Term:
    """(x + 1) / 2 in one pass, for x between -1 and 1."""
    return x.apply("HardSigmoid", alpha=0.5, beta=0.5)


@_replaces("GeluGrad")
def gelu_gradient(node: Node, dy: Term, x: Term) -> Term:
    z = x * math.sqrt(0.5)
    slope = z / (z * z).apply("Exp") * (2 / math.sqrt(math.pi))
    # In this order the negative tail rounds to 0. As denormals, it would slow Intel's products tenfold.
    return (slope + z.apply("Erf") + 1) * 0.5 * dy


@_replaces("FastGeluGrad", always=True)
def fast_gelu_gradient(node: Node, dy: Term, x: Term) -> Term:
    linear, cubic = math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715
    tanh = ((x * x * cubic + linear) * x).apply("Tanh")
    slope = x.g.op("TanhGrad", (x * x * (1.5 * cubic) + 0.5 * linear) * x, tanh, domain=MICROSOFT)
    return (slope + _halfway_to_one(tanh)) * dy


@_replaces("SoftmaxGrad_13")
def softmax_gradient(node: Node, dy: Term, y: Term) -> Term:
    return (dy - (dy * y).reduce("ReduceSum", [node.attributes["axis"]])) * y


@_replaces("LogSoftmaxGrad_13")
def log_softmax_gradient(node: Node, dy: Term, y: Term) -> Term:
    return dy - y.apply("Exp") * dy.reduce("ReduceSum", [-1])


@_replaces("SoftmaxCrossEntropyLoss")
def cross_entropy(node: Node, logits: Term, labels: Term) -> list[Term]:
    logs, column = logits.apply("LogSoftmax", axis=-1), labels.reshape(*labels.shape, 1)
    return [-logits.g.op("GatherElements", logs, column, axis=1, shape=column.shape).reshape(*labels.shape), logs]


@_replaces("SoftmaxCrossEntropyLossGrad")
def cross_entropy_gradient(node: Node, dy: Term, logs: Term, labels: Term) -> Term:
    dy, labels = dy.reshape(*dy.shape, 1), labels.reshape(*labels.shape, 1)
    g, own = dy.g, dy.g.place
    # Stashing the probabilities spares backward a second tensor of their size, at the step's peak.
    g.place = replace(own, backward=False, stands_for="SoftmaxCrossEntropyLoss")
    probabilities = logs.apply("Exp")
    g.place = own
    return g.op("ScatterElements", probabilities * dy, labels, -dy, axis=1, reduction="add")


@_replaces("GatherGrad")
def gather_gradient(node: Node, sizes: Term, index: Term, dy: Term) -> Term:
    """ORT's kernel takes a lock for each element."""
    shape, axis = dy.g.graph.types[node.outputs[0]].shape, node.attributes.get("axis", 0)
    count = numel(index.shape)
    return table_gradient(shape, axis, index.reshape(count), dy.reshape(*replaced(shape, axis, count)))


@_replaces("ConvGrad", always=True)
def convolution_gradient(node: Node, dy: Term, x: Term, weight: Term) -> list[Term]:
    window = Window.from_attributes(node.attributes)
    return [
        input_gradient(dy, weight, window, x.shape),
        weight_gradient(dy, x, window, weight.shape),
        bias_gradient(dy),
    ]
