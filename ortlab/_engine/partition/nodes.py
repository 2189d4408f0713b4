"""What a node of a Dynamo graph calls, and where it was written."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ortlab._base.nested import leaves
from ortlab._base.torch_internals import tracing
from ortlab._engine.recording import Origin

from .examples import example_of

_NOWHERE = Origin((("", ""),), "")
_TRACEABLE_PACKAGES = {"torch", "operator", "_operator", "builtins", "einops"}


def origin_of(node: fx.Node) -> Origin:
    return node.meta.get("origin", _NOWHERE)


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else tracing.operator_name(node.target)


def callable_of(node: fx.Node, root: fx.GraphModule) -> Callable[..., Any]:
    name: Any = node.target
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    if node.op == "get_attr":
        return lambda: operator.attrgetter(name)(root)
    return root.get_submodule(name) if node.op == "call_module" else name


def can_be_intercepted(node: fx.Node) -> bool:
    if not (leaves(example_of(node), torch.Tensor) or node.target is operator.setitem) or node.kwargs.get(
        "requires_grad"
    ):
        return False
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    from_torch = package in _TRACEABLE_PACKAGES and not tracing.is_higher_order(node.target)
    return node.op == "call_method" or (node.op == "call_function" and from_torch)
