"""The tensors inside a user's value, such as the inputs or the result of a call."""

import copy
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # the args and kwargs of a call
_SCALARS = frozenset({int, float, bool, str, type(None)})


def _parts(value: Any, path: str, seen: set[int], enters_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """Every tensor and module inside `value`, with the expression that reaches it."""
    if isinstance(value, torch.Tensor | torch.nn.Module):
        yield path, value
        return
    children: Iterable[tuple[Any, Any]]
    if isinstance(value, list | tuple):
        children, step = enumerate(value), "{}[{}]"
    elif isinstance(value, Mapping):
        children, step = value.items(), "{}[{!r}]"
    elif enters_objects and not callable(value) and not isinstance(value, types.ModuleType):
        children, step = getattr(value, "__dict__", {}).items(), "{}.{}"
    else:
        return
    if id(value) not in seen:  # a container may hold itself
        seen.add(id(value))
        for key, child in children:
            if type(child) not in _SCALARS:
                yield from _parts(child, step.format(path, key), seen, enters_objects)


def named_tensors(value: Any, name: str = "") -> dict[str, torch.Tensor]:
    return {path: part for path, part in _parts(value, name, set()) if isinstance(part, torch.Tensor)}


def tensors_in(value: Any, *, enters_objects: bool = False) -> list[torch.Tensor]:
    """In lists, tuples and mappings and, on request, in the attributes of other objects, such as a cache."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [part for _, part in _parts(value, "", set(), enters_objects) if isinstance(part, torch.Tensor)]


def holds_nested_tensor(value: Any) -> bool:
    """One of PyTorch's ragged tensors. Dynamo would give up for good on each function that is given one."""
    return any(each.is_nested for each in tensors_in(value))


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
