"""The tensors among a call's arguments and results."""

from typing import Any

import torch

from ortlab._base.torch_internals import modules
from ortlab._ir.fragment import leaves


def tensors_in(value: Any) -> list[torch.Tensor]:
    return leaves(value, torch.Tensor)


def holds_nested_tensor(value: Any, depth: int = 4) -> bool:
    """Dynamo would give up for good on each function that is given one."""
    if isinstance(value, torch.Tensor):
        return value.is_nested
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return depth > 0 and any(holds_nested_tensor(item, depth - 1) for item in items)  # a dict may hold itself


def detached(value: Any) -> Any:
    """Cut off from the autograd graph that made it, but still asking for a gradient if it did."""
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_() if value.requires_grad else value
    if value is None or not any(getattr(leaf, "requires_grad", False) for leaf in modules.tree_leaves(value)):
        return value
    return modules.tree_map_only(torch.Tensor, detached, value)
