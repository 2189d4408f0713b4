"""The arithmetic of the heavy operators: two FLOPs for each multiply-add. Sizes may be symbolic.

PyTorch's operators and ONNX's are counted by these alike. Only ATen's low-level ones use PyTorch's own table.
"""

import math
from collections.abc import Sequence
from typing import Any

AnyShape = Sequence[Any]


def product_flops(result: AnyShape, contracted: Any) -> Any:
    return 2 * math.prod(result) * contracted


def convolution_flops(image: AnyShape, weight: AnyShape, result: AnyShape, is_transposed: bool) -> Any:
    return product_flops(image if is_transposed else result, math.prod(weight[1:]))


def attention_flops(query: AnyShape, key: AnyShape, value: AnyShape) -> Any:
    return product_flops((*query[:-1], key[-2]), query[-1] + value[-1])
