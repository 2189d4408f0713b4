"""The tensors inside a call's inputs and outputs: finding, copying and resizing them."""

import copy
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
AXES = {"batch": 0, "length": 1}


def _parts(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Every tensor and module inside `value`, with the expression that reaches it."""
    if isinstance(value, torch.Tensor | torch.nn.Module):
        yield path, value
        return
    if id(value) in seen or callable(value) or isinstance(value, types.ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, Mapping):
        children = [(f"[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, list | tuple):
        children = [(f"[{index}]", child) for index, child in enumerate(value)]
    else:
        children = [(f".{name}", child) for name, child in getattr(value, "__dict__", {}).items()]
    for suffix, child in children:
        yield from _parts(child, path + suffix, seen)


def named_tensors(value: Any, name: str = "") -> dict[str, torch.Tensor]:
    return {path: part for path, part in _parts(value, name, set()) if isinstance(part, torch.Tensor)}


def named_inputs(inputs: Inputs) -> dict[str, torch.Tensor]:
    return named_tensors(inputs[0], "args") | named_tensors(inputs[1], "kwargs")


def copy_inputs(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Inputs:
    """A copy that a step may write to. A tensor passed twice stays one tensor; modules and parameters are shared."""
    copies: dict[int, Any] = {}
    for _, part in _parts(inputs, "", set()):
        shared = isinstance(part, torch.nn.Module | torch.nn.Parameter)
        copies[id(part)] = part if shared else change(part.detach()).requires_grad_(part.requires_grad)

    def copied(value: Any) -> Any:
        if callable(value):
            return value
        try:
            return copy.deepcopy(value, copies)
        except (TypeError, RuntimeError, copy.Error):  # a lock, a file or the like
            return value

    args, kwargs = inputs
    return tuple(map(copied, args)), {name: copied(value) for name, value in kwargs.items()}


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
