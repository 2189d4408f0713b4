"""Copies and resizes the inputs of a call."""

from collections.abc import Callable

import torch

from ortlab._base.nested import Inputs, named_inputs, with_tensors

AXES = {"batch": 0, "length": 1}


def copy_inputs(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Inputs:
    """A copy that a step may write to. A tensor passed twice stays one tensor; modules and parameters are shared."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        is_shared = isinstance(tensor, torch.nn.Parameter)
        return tensor if is_shared else change(tensor.detach()).requires_grad_(tensor.requires_grad)

    return with_tensors(inputs, copied)


def size_along(inputs: Inputs, axis: str) -> int:
    dim = AXES[axis]
    for tensor in named_inputs(inputs).values():
        if tensor.ndim > dim and tensor.shape[dim]:
            return tensor.shape[dim]
    raise ValueError(f"cannot sweep over {axis}: no input tensor has a dimension {dim}")


def resize(inputs: Inputs, axis: str, size: int) -> Inputs:
    """Repeats or cuts every tensor that is as large along the axis as the first one."""
    dim, present = AXES[axis], size_along(inputs, axis)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim <= dim or tensor.shape[dim] != present:
            return tensor
        return tensor.index_select(dim, torch.arange(size, device=tensor.device) % present)

    return copy_inputs(inputs, resized)
