"""What a fake tensor says about the real ones that it stands for."""

from typing import Any

import torch

from .._ir.dims import tidy
from .._ir.fragment import Meta
from .._torch_internals import tracing


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tensor.dtype, tuple(tidy(tracing.to_dim(size)) for size in tensor.shape))


def order_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the largest stride to the smallest, or None if they are in sequence."""
    wide = [axis for axis, size in enumerate(tensor.shape) if tracing.example_size(size) != 1]
    ranked = sorted(wide, key=lambda axis: -tracing.example_size(tensor.stride(axis)))
    moved = iter(ranked)
    return None if ranked == wide else tuple(next(moved) if axis in wide else axis for axis in range(tensor.dim()))


def obstacle_of(tensor: torch.Tensor) -> str:
    if tensor.device.type != "cpu":
        return f"its tensors are on {tensor.device.type}, and ortlab runs ORT on the CPU"
    return "" if tracing.is_plain_fake(tensor) else "it takes a sparse, nested or subclassed tensor"


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return tracing.storage_id(a) == tracing.storage_id(b)
