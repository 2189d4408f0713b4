"""Lets arithmetic with a Python float that changes between calls, such as a schedule, run in ORT."""

from typing import Any

import torch
from torch import fx

from ortlab._base.torch_internals.tracing import is_wrapped_number, operator_name
from ortlab._ir.precision import HALF

from .examples import example_of

_ARITHMETIC = {
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "add_",
    "sub_",
    "mul_",
    "div_",
}


def as_tensor(number: float | torch.Tensor) -> torch.Tensor:
    """PyTorch, too, rounds the number to the other operand's precision first."""
    return torch.as_tensor(number, dtype=torch.float32, device="cpu")


def _is_float32(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.dtype == torch.float32 and example.is_cpu


def _needs_tensor(node: fx.Node, number: fx.Node) -> bool:
    result, is_wrapped = example_of(node), is_wrapped_number(number)
    if is_wrapped and _is_float32(example_of(number)):
        return isinstance(result, torch.Tensor) and result.dtype != torch.float64
    is_plain_arithmetic = operator_name(node.target) in _ARITHMETIC and len(node.args) == 2 and not node.kwargs
    is_number = is_wrapped or isinstance(example_of(number), torch.SymFloat)
    # A tensor without axes takes the other operand's dtype, unless that has no axes either.
    is_half = isinstance(result, torch.Tensor) and result.dtype in HALF and result.is_cpu and result.dim() > 0
    return is_number and is_plain_arithmetic and (_is_float32(result) or is_half)


def pass_floats_as_tensors(graph: fx.Graph) -> None:
    uses = [(node, operand) for node in graph.nodes for operand in node.all_input_nodes]
    for node, number in uses:
        if _needs_tensor(node, number):
            with graph.inserting_before(node):
                tensor = graph.call_function(as_tensor, (number,))
            example = example_of(node).new_empty((), dtype=torch.float32, device="cpu")
            tensor.meta = node.meta | {"example_value": example}
            node.replace_input_with(number, tensor)
