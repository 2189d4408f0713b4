"""The memory that a kernel takes for itself while it runs, which fake tensors do not show."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ortlab._base.torch_internals import fakes

Shape = tuple[int, ...]


def workspaces(name: str, args: Sequence[Any], results: Sequence[torch.Tensor]) -> list[Shape]:
    """In the dtype of the first argument. Only those of the CPU's convolutions are large enough to matter."""
    if name not in ("convolution", "convolution_backward") or fakes.device_of(args[0]).type != "cpu":
        return []
    if name == "convolution":
        (image, weight, _, stride, padding, dilation, is_transposed, *_), result = args, results[0]
    else:
        result, image, weight, _, stride, padding, dilation, is_transposed, *_ = args
    if fakes.convolves_with_onednn(image.dtype):  # on copies of the activations, in a layout of its own
        return [tuple(result.shape), tuple(image.shape)]
    # PyTorch's own kernels unfold the image: a column for each place of the window.
    window = math.prod(weight.shape[1:])
    if is_transposed or max(dilation) > 1:  # one sample at a time
        return [(window, *(image if is_transposed else result).shape[2:])]
    is_pointwise = max(*weight.shape[2:], *stride) == 1 and not any(padding)
    has_weight_gradient = name == "convolution" or args[-1][1]
    return [(len(image), window, *result.shape[2:])] if has_weight_gradient and not is_pointwise else []
