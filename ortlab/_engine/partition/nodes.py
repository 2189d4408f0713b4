"""What a node of a Dynamo graph calls, where it was written, and what its fake tensors say about the real ones."""

from typing import Any

import torch
from torch import fx

from ortlab._base.torch_internals import tracing
from ortlab._base.torch_internals.fake_results import order_of as order_of
from ortlab._engine import providers
from ortlab._engine.origins import Origin
from ortlab._ir.dims import tidy
from ortlab._ir.fragment import Meta
from ortlab._ir.precision import HALF

_NOWHERE = Origin((("", ""),), "")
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


def as_tensor(number: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """PyTorch, too, rounds the number to the other operand's precision first."""
    tensor = torch.as_tensor(number, dtype=torch.float32, device=providers.default().device)
    return tensor.to(device, non_blocking=True)


def _dtype_in_ort(example: Any) -> torch.dtype | None:
    return example.dtype if isinstance(example, torch.Tensor) and not providers.device_refusal(example.device) else None


def _needs_tensor(node: fx.Node, number: fx.Node) -> bool:
    result = example_of(node)
    is_wrapped = tracing.is_wrapped_number(number)
    if is_wrapped and _dtype_in_ort(example_of(number)) == torch.float32:
        return isinstance(result, torch.Tensor) and result.dtype != torch.float64
    is_plain_arithmetic = tracing.operator_name(node.target) in _ARITHMETIC and len(node.args) == 2 and not node.kwargs
    is_number = is_wrapped or isinstance(example_of(number), torch.SymFloat)
    dtype = _dtype_in_ort(result)
    # A tensor without axes takes the other operand's dtype, unless that has no axes either.
    return is_number and is_plain_arithmetic and (dtype == torch.float32 or (dtype in HALF and result.dim() > 0))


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
