"""ONNX nodes for the ATen operators that autograd calls in a backward pass. Users' graphs never meet these rules.

Where ORT's builder has a gradient operator, the same one is written, so that both sources share its optimizations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ortlab._engine.lower.lowering import lower_call
from ortlab._engine.lower.rules.convolution import Window
from ortlab._engine.lower.rules.scattering import index_add
from ortlab._engine.lower.table import RULES, overload, require
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, Shape, broadcast, numel
from ortlab._ir.fragment import Meta, leaves
from ortlab._ir.graph import MICROSOFT, Type

_RULES: dict[Any, Callable[..., Any]] = {}


def lower_backward(g: Builder, operator: Any, args: Sequence[Any]) -> Any:
    if operator in _RULES:
        return _RULES[operator](*args)
    is_arithmetic = operator in RULES and torch.Tag.pointwise in operator.tags
    require(is_arithmetic, f"its gradient needs {operator}, which ortlab cannot write in ONNX")
    terms = leaves(args, Term)
    return lower_call(g, operator, args, Meta(terms[0].dtype, broadcast(*(term.shape for term in terms))))


def _lowers(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(lower: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(map(overload, names), lower))
        return lower

    return register


_lowers("detach", "alias", "clone")(lambda x, *_: x)
_lowers("view", "_unsafe_view")(lambda x, shape: x.reshape(*shape))
_lowers("expand")(lambda x, shape, _: x.expand(shape))
_lowers("permute")(lambda x, order: x.permute(*order))
_lowers("t")(lambda x: x.swap(-1, -2))
_lowers("new_zeros")(lambda x, shape, *_: x.g.full(shape, 0, x.dtype))
_lowers("sgn")(lambda x: x.apply("Sign"))
_lowers("mm")(lambda a, b: a.g.op("Gemm" if a.rank == b.rank == 2 else "MatMul", a, b))


@_lowers("sum.dim_IntList", "sum")
def total(x: Term, dims: Sequence[int] | None = None, keep: bool = False, *_: Any) -> Term:
    axes = [x.axis(dim) for dim in dims or range(x.rank)]
    return x.sum(axes) if keep else x.sum(axes).reshape(*(dim for at, dim in enumerate(x.shape) if at not in axes))


def _kernel(op: str, *inputs: Term, **attributes: Any) -> Term:
    return inputs[0].g.op(op, *inputs, domain=MICROSOFT, **attributes)


_lowers("threshold_backward")(lambda dy, y, zero: _kernel("ReluGrad", dy, y))
_lowers("sigmoid_backward")(lambda dy, y: _kernel("SigmoidGrad", dy, y))
_lowers("silu_backward")(lambda dy, x: _kernel("QuickGeluGrad", dy, x, alpha=1.0))
_lowers("gelu_backward")(lambda dy, x, kind: _kernel("FastGeluGrad" if kind == "tanh" else "GeluGrad", dy, x))
_lowers("_softmax_backward_data")(lambda dy, y, axis, _: _kernel("SoftmaxGrad_13", dy, y, axis=axis))


@dataclass(frozen=True, slots=True)
class _AtLabels:
    """A gradient that is -dy at each row's label and zero elsewhere, and is never written out."""

    dy: Term
    labels: Term
    dtype: torch.dtype
    shape: Shape


_lowers("nll_loss_backward")(lambda dy, logs, labels, *_: _AtLabels(dy, labels, logs.dtype, logs.shape))


@_lowers("_log_softmax_backward_data")
def log_softmax(dy: Term | _AtLabels, y: Term, axis: int, _: Any) -> Term:
    if isinstance(dy, _AtLabels):
        return y.g.op("SoftmaxCrossEntropyLossGrad", dy.dy, y, dy.labels, shape=y.shape, domain=MICROSOFT)
    return _kernel("LogSoftmaxGrad_13", dy, y, axis=axis)


@_lowers("slice_backward")
def take_slice(dy: Term, shape: Shape, axis: int, start: Dim, end: Dim, step: int) -> Term:
    return _kernel("SliceGrad", dy, *map(dy.g.sizes, (shape, [start], [end], [axis], [step])), shape=shape)


@_lowers("scatter_add")
def scatter_add(x: Term, axis: int, index: Term, values: Term) -> Term:
    return x.g.op("ScatterElements", x, index, values, axis=axis, reduction="add")


# ScatterND would move whole rows, but its threads race where an index occurs twice.
_lowers("index_add")(lambda x, *args: index_add(x.g, x, *args))


@_lowers("max_pool2d_with_indices_backward")
def max_pool(dy: Term, x: Term, *options: Any) -> Term:
    """ORT's indices count through the whole input."""
    count, indices = numel(dy.shape), options[-1]
    zeros = x.g.full([numel(x.shape)], 0)
    return scatter_add(zeros, 0, indices.reshape(count), dy.reshape(count)).reshape(*x.shape)


def _gradients(op: str, inputs: list[Term], shapes: list[Shape], wanted: list[bool], **attributes: Any) -> list[Any]:
    types = [Type(inputs[0].dtype, shape) for shape in shapes]
    results = inputs[0].g.multi(op, inputs, types, MICROSOFT, **attributes)
    return [term if is_wanted else None for term, is_wanted in zip(results, wanted, strict=True)]


@_lowers("native_layer_norm_backward")
def layer_norm(dy: Term, x: Term, _: Any, mean: Term, inverse: Term, weight: Term, bias: Term, wanted: Any) -> Any:
    shapes = [x.shape, weight.shape, bias.shape]
    return _gradients("LayerNormalizationGrad", [dy, x, weight, mean, inverse], shapes, wanted)


@_lowers("convolution_backward")
def convolution(dy: Term, x: Term, weight: Term, _: Any, strides: Any, pads: Any, dilations: Any, *rest: Any) -> Any:
    *_, groups, wanted = rest
    window = Window(strides, pads[: len(strides)], pads[len(strides) :], dilations, groups)
    shapes = [x.shape, weight.shape, weight.shape[:1]]
    return _gradients("ConvGrad", [dy, x, weight], shapes, wanted, **window.attributes())
