"""Puts PyTorch's kernels, or plain arithmetic, in the place of those that ORT's CUDA provider lacks or gets wrong.

It has no gradient kernels, and its activations round at every step in half precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ortlab._engine.gradient.rewriting import Rewriter
from ortlab._engine.lower.rules import exact
from ortlab._engine.lower.table import overload
from ortlab._ir.builder import Term
from ortlab._ir.dims import numel
from ortlab._ir.graph import PYTORCH, Graph, Handover, Node, Type

aten = torch.ops.aten
_SUM = "SumBackward"
_REASON = "on a GPU, PyTorch does it in one pass over memory, and ORT in several"


def _layer_norm_gradient(dy: Tensor, x: Tensor, weight: Tensor, mean: Tensor, inverse: Tensor) -> Sequence[Tensor]:
    weight = weight.view(-1)
    return aten.native_layer_norm_backward(dy, x, weight.shape, mean, inverse, weight, weight, [True] * 3)


def _dropout(scale: float, x: Tensor, keep: Tensor) -> Tensor:
    return aten.native_dropout_backward(x, keep.view(torch.bool), scale)  # which is the same product as forward


def _is_bias_gradient(r: Rewriter, node: Node, inputs: list[Any]) -> bool:
    graph = r.g.graph
    is_of_product = node.place.backward and graph.calls[node.place.call].name in ("linear", "addmm")
    return is_of_product and node.op == "ReduceSum" and inputs[0].rank == 2 and graph.known[node.inputs[1]] == (0,)


_KERNELS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Gelu": ("Gelu", aten.gelu),
    "FastGelu": ("FastGelu", partial(aten.gelu, approximate="tanh")),
    "QuickGelu": ("QuickGelu", aten.silu),
    "GeluGrad": ("GeluBackward", aten.gelu_backward),
    "FastGeluGrad": ("FastGeluBackward", partial(aten.gelu_backward, approximate="tanh")),
    "QuickGeluGrad": ("QuickGeluBackward", aten.silu_backward),
    "SoftmaxGrad_13": ("SoftmaxBackward", lambda dy, y: overload("_softmax_backward_data")(dy, y, -1, y.dtype)),
    "LayerNormalizationGrad": ("LayerNormalizationBackward", _layer_norm_gradient),
}


def _on_matrices(kernel: Callable[..., Any], width: int, *operands: Tensor) -> Sequence[Tensor]:
    """Operands may come in any shape, so that no session has to copy one to reshape it."""
    results = kernel(*(each.view(-1, width) for each in operands[:2]), *operands[2:])
    return [results] if isinstance(results, Tensor) else results


def hand_over(r: Rewriter, node: Node, inputs: list[Any]) -> list[Term] | None:
    g = r.g
    mask = r.made_by(inputs[1], "DequantizeLinear") if node.op == "Mul" else None
    if mask and inputs[0].shape == inputs[1].shape:
        op, kernel = "Dropout", partial(_dropout, g.graph.constants[mask.inputs[1].name].item())
        inputs = [inputs[0], mask.inputs[0]]
    elif _is_bias_gradient(r, node, inputs):  # ORT would widen all of the gradient, and add it up in a random order
        op, kernel = _SUM, partial(torch.sum, dim=0, keepdim=True)
        inputs = inputs[:1]
    elif node.op in _KERNELS:
        op, kernel = _KERNELS[node.op]  # type: ignore[assignment]
    else:
        return None
    shape = inputs[0].shape
    if not shape or not isinstance(shape[-1], int) or g.regime.is_strict():
        return None
    first, *others = (g.graph.types[name] for name in node.outputs)
    handover = Handover(partial(_on_matrices, kernel, shape[-1]), numel(shape), _REASON, is_heavy=False)
    matrix = Type(first.dtype, (numel(first.shape[:-1]), shape[-1]))
    result, *rest = g.multi(op, inputs, [matrix, *others], PYTORCH, kernel=handover)
    return [result.reshape(*first.shape), *rest]


def with_sums_early(graph: Graph) -> Graph:
    """Moves each of PyTorch's sums up to the node of PyTorch's that gives its operand, so that it cuts no session."""
    nodes = list(graph.nodes)
    producers = graph.producers()
    for node in graph.nodes:
        source = producers.get(node.inputs[0])
        if node.op == _SUM and (source is None or source.handover):
            nodes.remove(node)
            nodes.insert(nodes.index(source) + 1 if source else 0, node)
    return replace(graph, nodes=nodes)


def replace_inexact_kernel(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    r.g.place = replace(node.place, stands_for=node.op)
    if node.op == "ReluGrad":  # in half precision there is no comparison, but there is this conversion
        dy, y = inputs
        return r.g.op("Where", y.cast(torch.bool), dy, r.g.lift(0, dy.dtype))
    return exact.sigmoid(inputs[0]) if node.op == "Sigmoid" else None
