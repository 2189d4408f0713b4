"""Puts vectorized arithmetic in the place of ORT kernels that are slow or imprecise on the CPU."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ortlab._engine.gradient.kernels import WRITTEN_OUT, centre
from ortlab._engine.gradient.rewriting import Rewriter
from ortlab._engine.lower.rules import exact
from ortlab._ir.builder import Term
from ortlab._ir.control import branch
from ortlab._ir.dims import is_static, numel
from ortlab._ir.graph import Node

_SMALL = 4096  # below this many elements, one slow node beats several quick ones
_AT_ANY_SIZE = {"Sigmoid", "LayerNormalization", "LayerNormalizationGrad", "FastGeluGrad", "ConvGrad", "ReluGrad"}
_STEEP = {"alpha": 1e30, "beta": 0.0}
_QUICK_GRADIENTS = {"TanhGrad", "SigmoidGrad", "QuickGeluGrad", "SliceGrad"}


def _is_small(x: Term) -> bool:
    return is_static(x.shape) and numel(x.shape) < _SMALL


def replace_slow_kernel(r: Rewriter, node: Node, inputs: list[Any]) -> Any:
    if node.op not in _REPLACEMENTS:
        return None
    if node.op not in _AT_ANY_SIZE and all(_is_small(term) for term in inputs if term):
        return None
    r.g.place = replace(node.place, stands_for=node.op)
    return _REPLACEMENTS[node.op](node, *inputs)


def _layer_norm(node: Node, x: Term, weight: Term, bias: Term) -> list[Term]:
    """ORT's one-pass variance fails on rows with a large mean, so the mean is taken out first."""
    g = x.g
    return g.multi(
        node.op, [centre(x), weight, bias], [g.graph.types[name] for name in node.outputs], **node.attributes
    )


def _layer_norm_gradient(node: Node, dy: Term, x: Term, weight: Term, mean: Term, inverse: Term) -> list[Term]:
    """The mean that forward kept is that of the centred rows."""
    return WRITTEN_OUT[node.op](node, dy, x, weight, x.reduce("ReduceMean", [-1]) + mean, inverse)


def _is_finite(x: Term) -> Term:
    return x.reduce("ReduceSum", range(x.rank)).apply("Abs") < math.inf


def _keep_where(condition: Term, x: Term) -> Term:
    """Where(condition, x, 0). Multiplying is ten times quicker, and equal while x is finite."""
    g = x.g
    ones = g.op("DequantizeLinear", condition.cast(torch.uint8), g.lift(1, x.dtype), dtype=x.dtype)
    return branch(_is_finite(x), lambda: x * ones, lambda: g.op("Where", condition, x, g.lift(0, x.dtype)))


def _relu_gradient(node: Node, dy: Term, y: Term) -> Term:
    """Two steep ramps take even the least positive float to 1, in half the time of a comparison and a cast."""

    def by_ramps() -> Term:
        return dy * y.apply("HardSigmoid", **_STEEP).apply("HardSigmoid", **_STEEP)

    exactly = partial(WRITTEN_OUT[node.op], node, dy, y)
    return exactly() if _is_small(y) else branch(_is_finite(dy) & _is_finite(y), by_ramps, exactly)


def _where(node: Node, condition: Term, chosen: Term, other: Term) -> Term | None:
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


def _cross_entropy(node: Node, logits: Term, labels: Term) -> list[Term]:
    logs, column = logits.apply("LogSoftmax", axis=-1), labels.reshape(*labels.shape, 1)
    return [-logits.g.op("GatherElements", logs, column, axis=1, shape=column.shape).reshape(*labels.shape), logs]


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **{op: form for op, form in WRITTEN_OUT.items() if op not in _QUICK_GRADIENTS},
    "Sigmoid": lambda node, x: exact.sigmoid(x),
    "LayerNormalization": _layer_norm,
    "LayerNormalizationGrad": _layer_norm_gradient,
    "ReluGrad": _relu_gradient,
    "Where": _where,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
