"""What a node of a Dynamo graph calls, where it was written, and what its fake tensors say about the real ones."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ortlab._base.nested import leaves
from ortlab._base.torch_internals import tracing
from ortlab._base.torch_internals.fake_results import order_of as order_of
from ortlab._engine import providers
from ortlab._engine.origins import Origin
from ortlab._ir.dims import tidy
from ortlab._ir.fragment import Meta
from ortlab._ir.precision import HALF

_NOWHERE = Origin((("", ""),), "")
_TRACEABLE_PACKAGES = {"torch", "operator", "_operator", "builtins", "einops"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv"}
_ARITHMETIC |= {"iadd", "isub", "imul", "itruediv", "add_", "sub_", "mul_", "div_"}  # in place


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tensor.dtype, tuple(tidy(tracing.to_dim(size)) for size in tensor.shape), tensor.device)


def obstacle_of(tensor: torch.Tensor) -> str:
    if reason := providers.device_refusal(tensor.device):
        return reason
    return "" if tracing.is_plain_fake(tensor) else "it takes a sparse, nested or subclassed tensor"


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return tracing.storage_id(a) == tracing.storage_id(b)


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
    gives_or_sets_tensor = leaves(example_of(node), torch.Tensor) or node.target is operator.setitem
    if not gives_or_sets_tensor or node.kwargs.get("requires_grad"):
        return False
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    from_torch = package in _TRACEABLE_PACKAGES and not tracing.is_higher_order(node.target)
    return node.op == "call_method" or (node.op == "call_function" and from_torch)


def as_tensor(number: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """PyTorch, too, rounds the number to the other operand's precision first."""
    tensor = torch.as_tensor(number, dtype=torch.float32, device=providers.default().device)
    return tensor.to(device, non_blocking=True)


def _has_provider(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and not providers.device_refusal(example.device)


def _is_float32(example: Any) -> bool:
    return _has_provider(example) and example.dtype == torch.float32


def _needs_tensor(node: fx.Node, number: fx.Node) -> bool:
    result = example_of(node)
    is_wrapped = tracing.is_wrapped_number(number)
    if is_wrapped and _is_float32(example_of(number)):
        return isinstance(result, torch.Tensor) and result.dtype != torch.float64
    is_plain_arithmetic = tracing.operator_name(node.target) in _ARITHMETIC and len(node.args) == 2 and not node.kwargs
    is_number = is_wrapped or isinstance(example_of(number), torch.SymFloat)
    # A tensor without axes takes the other operand's dtype, unless that has no axes either.
    is_half = _has_provider(result) and result.dtype in HALF and result.dim() > 0
    return is_number and is_plain_arithmetic and (_is_float32(result) or is_half)


def pass_floats_as_tensors(graph: fx.Graph, provider: str | None = None) -> None:
    """Lets arithmetic with a Python float that changes between calls, such as a schedule, run in ORT."""
    uses = [(node, operand) for node in graph.nodes for operand in node.all_input_nodes]
    for node, number in uses:
        if _needs_tensor(node, number) and not providers.naming_refusal(example_of(node).device, provider):
            device = providers.device_among([example_of(node)])
            with graph.inserting_before(node):
                tensor = graph.call_function(as_tensor, (number, device))
            example = example_of(node).new_empty((), dtype=torch.float32, device=device)
            tensor.meta = node.meta | {"example_value": example}
            node.replace_input_with(number, tensor)
