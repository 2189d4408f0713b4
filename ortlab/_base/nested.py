"""The tensors inside a user's value, such as the inputs or the result of a call."""

import copy
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # the args and kwargs of a call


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


def tensors_in(value: Any) -> list[torch.Tensor]:
    return list(named_tensors(value).values())


def named_inputs(inputs: Inputs) -> dict[str, torch.Tensor]:
    return named_tensors(inputs[0], "args") | named_tensors(inputs[1], "kwargs")


def with_tensors(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    """A copy in which `change` has replaced each tensor. One passed twice stays one tensor; modules are shared."""
    parts = {id(part): part for _, part in _parts(inputs, "", set())}
    copies = {key: change(part) if isinstance(part, torch.Tensor) else part for key, part in parts.items()}

    def copied(value: Any) -> Any:
        if callable(value):
            return value
        try:
            return copy.deepcopy(value, copies)
        except (TypeError, RuntimeError, copy.Error):  # a lock, a file or the like
            return value

    args, kwargs = inputs
    return tuple(map(copied, args)), {name: copied(value) for name, value in kwargs.items()}


def own_loss(output: Any) -> torch.Tensor | None:
    """The output itself if it is a scalar, or else the scalar that it calls `loss`."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return next((each for each in (output, named) if is_scalar(each)), None)


def is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
