"""Writes the gradient kernels of ORT's training build out as operators that every build has.

Both sources of gradients emit those kernels. So the fusions see each gradient as one node, and a provider can choose
between the kernel, this form and one of its own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from ortlab._engine.lower.rules.convolution import Window, bias_gradient, input_gradient, weight_gradient
from ortlab._engine.lower.rules.indexing import index_add
from ortlab._ir.builder import Term
from ortlab._ir.dims import Shape, numel, replaced, tidy
from ortlab._ir.graph import MICROSOFT, Node

from .rewriting import Rewriter

_STRIPS = 8
_VAST = 32  # times the size of what is looked up
_LARGEST_LOOKUP = 1 << 17  # elements that count; a scatter holds its table twice, which for a large one sets the peak
_SHORTEST_ROW = 8  # elements, below which a place for each row takes more memory than the table


def write_out_kernels(rewriter: Rewriter) -> None:
    while any(node.op in WRITTEN_OUT for node in rewriter.g.graph.nodes):  # one may be written with another
        rewriter.apply(_write_out)


def _write_out(r: Rewriter, node: Node, inputs: list[Any]) -> Any:
    r.g.place = replace(node.place, stands_for=node.place.stands_for or node.op)
    return WRITTEN_OUT[node.op](node, *inputs) if node.op in WRITTEN_OUT else None


def centre(x: Term) -> Term:
    return x - x.reduce("ReduceMean", [-1])


def _layer_norm_gradient(node: Node, dy: Term, x: Term, weight: Term, mean: Term, inverse: Term) -> list[Term]:
    rows = range(x.rank - 1)
    normalized = (x - mean) * inverse
    d_bias, d_weight = (each.sum(rows).reshape(*weight.shape) for each in (dy, dy * normalized))
    scaled = dy * weight
    dx = (centre(scaled) - normalized * (scaled * normalized).reduce("ReduceMean", [-1])) * inverse
    return [dx, d_weight, d_bias]


def _gelu_gradient(node: Node, dy: Term, x: Term) -> Term:
    z = x * math.sqrt(0.5)
    slope = z / (z * z).apply("Exp") * (2 / math.sqrt(math.pi))
    # In this order the negative tail rounds to 0. As denormals, it would slow Intel's products tenfold.
    return (slope + z.apply("Erf") + 1) * 0.5 * dy


def _fast_gelu_gradient(node: Node, dy: Term, x: Term) -> Term:
    linear = math.sqrt(2 / math.pi)
    cubic = math.sqrt(2 / math.pi) * 0.044715
    tanh = ((x * x * cubic + linear) * x).apply("Tanh")
    slope = x.g.op("TanhGrad", (x * x * (1.5 * cubic) + 0.5 * linear) * x, tanh, domain=MICROSOFT)
    return (slope + tanh.apply("HardSigmoid", alpha=0.5, beta=0.5)) * dy  # (tanh + 1) / 2, in one pass


def _cross_entropy_gradient(node: Node, dy: Term, logs: Term, labels: Term) -> Term:
    dy, labels = dy.reshape(*dy.shape, 1), labels.reshape(*labels.shape, 1)
    g = dy.g
    # Stashing the probabilities spares backward a second tensor of their size, at the step's peak.
    with g.at(replace(g.place, backward=False, stands_for="SoftmaxCrossEntropyLoss")):
        probabilities = logs.apply("Exp")
    return g.op("ScatterElements", probabilities * dy, labels, -dy, axis=1, reduction="add")


def _gather_gradient(node: Node, sizes: Term, index: Term, dy: Term) -> Term:
    """Of a table whose rows were looked up, as by an embedding. ORT's kernel takes a lock for each element."""
    g, count = dy.g, numel(index.shape)
    shape = g.graph.types[node.outputs[0]].shape
    axis = node.attributes.get("axis", 0)
    index = index.reshape(count)
    dy = dy.reshape(*replaced(shape, axis, count))
    table, looked_up = numel(shape), numel(dy.shape)
    counted = min(looked_up, _LARGEST_LOOKUP) if isinstance(looked_up, int) else _LARGEST_LOOKUP
    if not (isinstance(table, int) and table > _VAST * counted and numel(shape[axis + 1 :]) >= _SHORTEST_ROW):
        return _added_up(shape, axis, index, dy)
    # Each index is summed at one of the places where it occurs. A last row stays zero, for those that do not occur.
    places = g.op("ScatterElements", g.full([shape[axis]], count, torch.int64), index, g.arange(count), axis=0)
    sums = _added_up(replaced(shape, axis, count + 1), axis, g.op("Gather", places, index, shape=(count,)), dy)
    return g.op("Gather", sums, places, axis=axis, shape=shape)


def _added_up(shape: Shape, axis: int, index: Term, dy: Term) -> Term:
    """By ScatterElements. ScatterND would move whole rows, but its threads race on a repeated index."""
    g = dy.g
    last = len(shape) - 1
    width = shape[-1]
    if axis == last or not isinstance(width, int) or width < _STRIPS * 16:
        return index_add(g, g.full(shape, 0), axis, index, dy, 1)
    # The scatter keeps eight bytes an element outside the arena, so it is given one strip at a time.
    edges = [width * at // _STRIPS for at in range(_STRIPS + 1)]
    strips = (dy.narrow(last, start, end - start) for start, end in pairwise(edges))
    return g.concat(
        [index_add(g, g.full(replaced(s.shape, axis, shape[axis]), 0), axis, index, s, 1) for s in strips], last
    )


def _convolution_gradient(node: Node, dy: Term, x: Term, weight: Term) -> list[Term]:
    window = Window.from_attributes(node.attributes)
    dx = input_gradient(dy, weight, window, x.shape)
    return [dx, weight_gradient(dy, x, window, weight.shape), bias_gradient(dy)]


def _silu_gradient(node: Node, dy: Term, x: Term) -> Term:
    gate = x.apply("Sigmoid")
    return ((1 - gate) * x + 1) * gate * dy


def _slice_gradient(node: Node, dy: Term, *operands: Term) -> Term:
    shape, (start,), _, (axis,), (step,) = (dy.g.graph.known[each.name] for each in operands)
    if step > 1:
        count = dy.shape[axis]
        spaced = dy.reshape(*dy.shape[: axis + 1], 1, *dy.shape[axis + 1 :]).pad_axis(axis + 1, 0, step - 1)
        dy = spaced.reshape(*replaced(dy.shape, axis, count * step)).narrow(axis, 0, tidy((count - 1) * step + 1))
    return dy.pad_axis(axis, start, shape[axis] - start - dy.shape[axis])


WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "ReluGrad": lambda node, dy, y: dy.g.op("Where", y <= 0, dy.g.lift(0, dy.dtype), dy),  # NaN passes, as in PyTorch
    "TanhGrad": lambda node, dy, y: (1 - y * y) * dy,
    "SigmoidGrad": lambda node, dy, y: (1 - y) * y * dy,
    "GeluGrad": _gelu_gradient,
    "FastGeluGrad": _fast_gelu_gradient,
    "QuickGeluGrad": _silu_gradient,
    "SoftmaxGrad_13": lambda node, dy, y: (dy - (dy * y).reduce("ReduceSum", [node.attributes["axis"]])) * y,
    "LogSoftmaxGrad_13": lambda node, dy, y: dy - y.apply("Exp") * dy.reduce("ReduceSum", [-1]),
    "SoftmaxCrossEntropyLossGrad": _cross_entropy_gradient,
    "LayerNormalizationGrad": _layer_norm_gradient,
    "SliceGrad": _slice_gradient,
    "GatherGrad": _gather_gradient,
    "ConvGrad": _convolution_gradient,
}
