"""What a fake tensor says about the real ones that it stands for."""

from typing import Any

import torch

from ortlab._base.torch_internals import tracing
from ortlab._base.torch_internals.fake_results import order_of as order_of
from ortlab._engine.lower.reasons import wrong_device
from ortlab._ir.dims import tidy
from ortlab._ir.fragment import Meta


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tensor.dtype, tuple(tidy(tracing.to_dim(size)) for size in tensor.shape))


def obstacle_of(tensor: torch.Tensor) -> str:
    if tensor.device.type != "cpu":
        return wrong_device(tensor.device)
    return "" if tracing.is_plain_fake(tensor) else "it takes a sparse, nested or subclassed tensor"


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return tracing.storage_id(a) == tracing.storage_id(b)
