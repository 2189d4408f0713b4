"""The one counter of arithmetic: two FLOPs for each multiply-add of a product, a convolution or attention.

It works on shapes, which may be symbolic, so it serves traced operators, those that PyTorch runs, and ONNX nodes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

AnyShape = Sequence[Any]
_Formula = Callable[[Sequence[Any], AnyShape], Any]  # given an operator's arguments and the shape of its result


def product_flops(result: AnyShape, contracted: Any) -> Any:
    return 2 * math.prod(result) * contracted


def convolution_flops(image: AnyShape, weight: AnyShape, result: AnyShape, is_transposed: bool) -> Any:
    return product_flops(image if is_transposed else result, math.prod(weight[1:]))


def attention_flops(query: AnyShape, key: AnyShape, value: AnyShape) -> Any:
    return product_flops((*query[:-1], key[-2]), query[-1] + value[-1])


def attention_backward_flops(query: AnyShape, key: AnyShape, value: AnyShape) -> Any:
    """It computes the scores again, and then two gradients for each of forward's two products."""
    return product_flops((*query[:-1], key[-2]), 3 * query[-1] + 2 * value[-1])


def _convolution_backward_flops(args: Sequence[Any], result: AnyShape) -> Any:
    gradient, image, weight, is_transposed, is_wanted = *args[:3], args[7], args[10]
    return convolution_flops(image, weight, gradient, is_transposed) * sum(is_wanted[:2])


_PRODUCTS = "linear", "matmul", "mm", "bmm", "mv", "dot", "grouped_mm", "_scaled_mm"
_CONVOLUTIONS = "conv1d", "conv2d", "conv3d"
_TRANSPOSED_CONVOLUTIONS = "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"
_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(_PRODUCTS, lambda args, result: product_flops(result, math.prod(args[0][-1:]))),
    **dict.fromkeys(("addmm", "baddbmm"), lambda args, result: product_flops(result, args[1][-1])),
    **dict.fromkeys(_CONVOLUTIONS, lambda args, result: convolution_flops(args[0], args[1], result, False)),
    **dict.fromkeys(_TRANSPOSED_CONVOLUTIONS, lambda args, result: convolution_flops(args[0], args[1], result, True)),
    "convolution": lambda args, result: convolution_flops(args[0], args[1], result, args[6]),
    "convolution_backward": _convolution_backward_flops,
    "attention": lambda args, result: attention_flops(*args[:3]),
    "attention_backward": lambda args, result: attention_backward_flops(*args[1:4]),
}


def _kind_of(name: str) -> str:
    if "scaled_dot_product" in name:  # each device has kernels of its own
        return "attention_backward" if name.endswith("_backward") else "attention"
    return name


def is_heavy(name: str) -> bool:
    """Whether PyTorch's operator of this name is a product, a convolution or attention."""
    return _kind_of(name) in _FORMULAS


def heavy_flops(name: str, args: Sequence[Any], result: AnyShape) -> Any:
    """Of an operator that `is_heavy`. In `args`, each tensor is given as its shape."""
    return _FORMULAS[_kind_of(name)](args, result)
