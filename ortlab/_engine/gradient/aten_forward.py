"""For each ONNX operator that a gradient can flow through, the call of ATen that equals it.

Autograd records these calls and no kernel runs them: their results are the node's.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ortlab._engine.lower.table import overload, require

if TYPE_CHECKING:
    from .torch_source import AutogradRun

aten = torch.ops.aten
Equivalent = Callable[..., Tensor]  # takes the AutogradRun, and a tensor for each of the node's inputs
EQUIVALENTS: dict[str, Equivalent] = {}
PRODUCTS = ("Gemm", "MatMul")


def _equals(*ops: str) -> Callable[[Equivalent], Equivalent]:
    def register(equivalent: Equivalent) -> Equivalent:
        EQUIVALENTS.update(dict.fromkeys(ops, equivalent))
        return equivalent

    return register


def _same_operands(name: str, **options: Any) -> Equivalent:
    return lambda node, *operands: node.call(overload(name), *operands, **options)


for _op in "Neg", "Abs", "Exp", "Reciprocal", "Sin", "Sigmoid", "Relu", "Gelu":
    EQUIVALENTS[_op] = _same_operands(_op.lower())
for _op in "Add", "Sub", "Mul", "Div":
    EQUIVALENTS[_op] = _same_operands(f"{_op.lower()}.Tensor")
EQUIVALENTS["Identity"] = _same_operands("clone")
EQUIVALENTS["FastGelu"] = _same_operands("gelu", approximate="tanh")


@_equals("QuickGelu")
def silu(node: "AutogradRun", x: Tensor) -> Tensor:
    require(node.attributes["alpha"] == 1, "PyTorch has no QuickGelu but silu")
    return node.call(aten.silu, x)


@_equals("Pow")
def power(node: "AutogradRun", x: Tensor, exponent: Any) -> Tensor:
    return node.call(aten.pow.Tensor_Scalar, x, node.g.graph.constants[exponent.value.name].item())


@_equals("Reshape")
def reshape(node: "AutogradRun", x: Tensor, _: Tensor) -> Tensor:
    return node.call(overload("_unsafe_view"), x, node.result_shape())


@_equals("Expand")
def expand(node: "AutogradRun", x: Tensor, _: Tensor) -> Tensor:
    return node.call(aten.expand_copy, x, node.result_shape())


@_equals("Transpose")
def transpose(node: "AutogradRun", x: Tensor) -> Tensor:
    return node.call(aten.permute_copy, x, node.attributes["perm"])


@_equals("Slice")
def take_slice(node: "AutogradRun", x: Tensor, *bounds: Any) -> Tensor:
    (start,), (end,), (axis,), (step,) = map(node.integers, bounds)
    return node.call(aten.slice_copy.Tensor, x, axis, start, end, step)


@_equals("Gather")
def look_up(node: "AutogradRun", x: Tensor, index: Tensor) -> Tensor:
    return node.call(aten.index_select, x, node.attributes.get("axis", 0), index)


@_equals("GatherElements")
def gather(node: "AutogradRun", x: Tensor, index: Tensor) -> Tensor:
    return node.call(aten.gather, x, node.attributes["axis"], index)


@_equals("ReduceSum")
def total(node: "AutogradRun", x: Tensor, axes: Any) -> Tensor:
    return node.call(aten.sum.dim_IntList, x, node.integers(axes), True)


@_equals(*PRODUCTS)
def product(node: "AutogradRun", a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    a, b = (x.t() if node.attributes.get(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    return node.call(aten.mm, a, b) if bias is None else node.call(aten.addmm, bias, a, b)


@_equals("Softmax")
def softmax(node: "AutogradRun", x: Tensor) -> Tensor:
    return node.call(overload("_softmax"), x, node.attributes["axis"], False)


@_equals("LogSoftmax")
def log_softmax(node: "AutogradRun", x: Tensor) -> Tensor:
    return node.call(overload("_log_softmax"), x, node.attributes["axis"], False)


@_equals("SoftmaxCrossEntropyLoss")
def cross_entropy(node: "AutogradRun", logits: Tensor, labels: Tensor) -> Tensor:
    losses, logs = node.outputs
    total_weight, no_reduction, none_ignored = node.g.lift(0, logits.dtype), 0, -1
    scores = node.call(overload("_log_softmax"), logits, -1, False, gives=[logs])
    return node.call(
        aten.nll_loss_forward, scores, labels, None, no_reduction, none_ignored, gives=[losses, total_weight]
    )


@_equals("LayerNormalization")
def layer_norm(node: "AutogradRun", x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return node.call(aten.native_layer_norm, x, x.shape[-1:], weight, bias, node.attributes["epsilon"])


@_equals("Conv")
def convolution(node: "AutogradRun", x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The padding is given for both sides, which may differ. Autograd only hands it on."""
    strides, pads, dilations, groups = (node.attributes[key] for key in ("strides", "pads", "dilations", "group"))
    return node.call(aten.convolution, x, weight, bias, strides, pads, dilations, False, [0], groups)


@_equals("MaxPool")
def max_pool(node: "AutogradRun", x: Tensor) -> Tensor:
    """In any number of dimensions, since the gradient follows from the indices alone."""
    return node.call(aten.max_pool2d_with_indices, x, node.attributes["kernel_shape"])
