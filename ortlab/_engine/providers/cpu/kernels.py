"""Puts vectorized arithmetic in the place of ORT kernels that are slow or imprecise on the CPU."""

import math
from collections.abc import Callable
from dataclasses import replace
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
    results = [x.g.graph.types[name] for name in node.outputs]
    return x.g.multi(node.op, [centre(x), weight, bias], results, **node.attributes)


def _layer_norm_gradient(node: Node, dy: Term, x: Term, *others: Term) -> list[Term]:
    """The mean that forward kept is that of the centred rows. Added to a large mean, it would be rounded away."""
    return WRITTEN_OUT[node.op](node, dy, centre(x), *others)


def _zero_where(condition: Term, holds: bool, x: Term) -> Term:
    """x, with zeros where the condition is `holds`. A product is ten times as quick as Where, and equal if finite."""
    g = x.g
    rows = x.reduce("ReduceSum", range(x.rank // 2, x.rank))  # a sum of everything would run on one thread
    finite = rows.reduce("ReduceSum", range(x.rank)).apply("Abs") < math.inf
    ramp = g.lift(-1 if holds else 1, x.dtype), g.lift(int(holds), torch.uint8)  # Not is slower than all the rest
    ones = g.op("DequantizeLinear", condition.cast(torch.uint8), *ramp, dtype=x.dtype)
    sides = (g.lift(0, x.dtype), x) if holds else (x, g.lift(0, x.dtype))
    return branch(finite, lambda: x * ones, lambda: g.op("Where", condition, *sides))


def _relu_gradient(node: Node, dy: Term, y: Term) -> Term:
    """ORT's kernel stops the gradient at a NaN."""
    return WRITTEN_OUT[node.op](node, dy, y) if _is_small(y) else _zero_where(y <= 0, True, dy)


def _where(node: Node, condition: Term, chosen: Term, other: Term) -> Term | None:
    g = condition.g
    shape = g.graph.types[node.outputs[0]].shape
    for x, fill, holds in (chosen, other, False), (other, chosen, True):
        constant = g.graph.constants.get(fill.name)
        if x.dtype == torch.float32 and x.shape == shape and constant is not None and constant.size == 1:
            if constant.item() == 0:
                return _zero_where(condition, holds, x)
            if condition.shape != shape:
                sides = (fill, g.lift(0, x.dtype)) if holds else (g.lift(0, x.dtype), fill)
                return _zero_where(condition, holds, x) + g.op("Where", condition, *sides)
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
