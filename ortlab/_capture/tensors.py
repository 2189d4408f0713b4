"""Keeps a call's arguments without the graph that made them."""

from typing import Any

import torch

from ortlab._base.torch_internals import modules


def detached(value: Any) -> Any:
    """Cut off from the autograd graph that made it, but still asking for a gradient if it did."""
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_() if value.requires_grad else value
    if value is None or not any(getattr(leaf, "requires_grad", False) for leaf in modules.tree_leaves(value)):
        return value
    return modules.tree_map_only(torch.Tensor, detached, value)
