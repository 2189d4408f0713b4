"""The one walker of nested values, such as the arguments of an operator, or the inputs and the result of a call.

It enters lists, tuples, mappings and slices and, on request, the attributes of other objects, such as a cache.
"""

import copy
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from .torch_internals.modules import tree_map_only

Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # the args and kwargs of a call
_Route = tuple[tuple[Any, Any], ...]  # each container on the way to a leaf, with the key that leads on from it
_SCALARS = frozenset({int, float, bool, str, type(None)})


def _children(value: Any, enters_objects: bool) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a container. None if the value is no container."""
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, slice):
        return enumerate((value.start, value.stop, value.step))
    if isinstance(value, Mapping):
        return value.items()
    if enters_objects and not callable(value) and not isinstance(value, (types.ModuleType, torch.Tensor)):
        return getattr(value, "__dict__", {}).items()
    return None


def _walk(value: Any, kind: Any, enters_objects: bool, route: _Route, seen: set[int]) -> Iterator[tuple[_Route, Any]]:
    """Each instance of `kind` inside the value, with the route to it."""
    if id(value) in seen or (children := _children(value, enters_objects)) is None:  # a container may hold itself
        return
    seen.add(id(value))
    for key, child in children:
        if isinstance(child, kind):
            yield (*route, (value, key)), child
        elif type(child) not in _SCALARS:
            yield from _walk(child, kind, enters_objects, (*route, (value, key)), seen)
    if not enters_objects:  # objects may refer to each other in countless ways, so each is entered only once
        seen.remove(id(value))


def leaves(value: Any, kind: Any, *, enters_objects: bool = False) -> list[Any]:
    """Every instance of `kind` inside the value, in order, or the value itself if it is one."""
    if isinstance(value, kind):
        return [value]
    return [leaf for _, leaf in _walk(value, kind, enters_objects, (), set())]


def substitute(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of an operator's arguments, in plain containers, with `change` applied to each instance of `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (list, tuple)):
        items = [substitute(each, kind, change) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: substitute(each, kind, change) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), kind, change))
    return value


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Likewise for a user's value, whose containers must keep their classes. PyTorch knows how to rebuild those."""
    return tree_map_only(torch.Tensor, change, value)


def tensors_in(value: Any, *, enters_objects: bool = False) -> list[torch.Tensor]:
    return leaves(value, torch.Tensor, enters_objects=enters_objects)


def named_tensors(value: Any, name: str = "") -> dict[str, torch.Tensor]:
    """Those in objects too, each by the expression that reaches it, such as `name[0]['mask']`."""

    def step(container: Any, key: Any) -> str:
        return f"[{key!r}]" if isinstance(container, list | tuple | Mapping) else f".{key}"

    if isinstance(value, torch.Tensor):
        return {name: value}
    found = _walk(value, torch.Tensor, True, (), set())
    return {name + "".join(step(*each) for each in route): tensor for route, tensor in found}


def holds_nested_tensor(value: Any) -> bool:
    """One of PyTorch's ragged tensors. Dynamo would give up for good on each function that is given one."""
    return any(each.is_nested for each in tensors_in(value))


def named_inputs(inputs: Inputs) -> dict[str, torch.Tensor]:
    return named_tensors(inputs[0], "args") | named_tensors(inputs[1], "kwargs")


def with_tensors(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    """A deep copy in which `change` has replaced each tensor. One passed twice stays one; modules are shared."""
    parts = {id(part): part for part in leaves(inputs, (torch.Tensor, torch.nn.Module), enters_objects=True)}
    copies = {key: change(part) if isinstance(part, torch.Tensor) else part for key, part in parts.items()}

    def copied(value: Any) -> Any:
        return value if callable(value) else copied_if_possible(value, copies)

    args, kwargs = inputs
    return tuple(map(copied, args)), {name: copied(value) for name, value in kwargs.items()}


def copied_if_possible(value: Any, memo: dict[int, Any]) -> Any:
    """A deep copy or, if it holds a lock, a file or the like, the value itself."""
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, copy.Error):
        return value


def detached(value: Any) -> Any:
    """Cut off from the autograd graph that made it, but still asking for a gradient if it did."""
    if isinstance(value, torch.Tensor):
        return value.detach().requires_grad_() if value.requires_grad else value
    if value is None or not any(each.requires_grad for each in tensors_in(value)):
        return value
    return map_tensors(value, detached)


def leaf_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Likewise, in memory of its own."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def own_loss(output: Any) -> torch.Tensor | None:
    """The output itself if it is a scalar, or else the scalar that it calls `loss`."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return next((each for each in (output, named) if is_scalar(each)), None)


def is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
