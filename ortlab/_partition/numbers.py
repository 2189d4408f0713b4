"""Lets arithmetic with a Python float that changes between calls, such as a schedule, run in ORT."""

import torch
from torch import fx

from .._torch_internals.tracing import operator_name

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


def as_tensor(number: float) -> torch.Tensor:
    """PyTorch, too, rounds the number to the other operand's precision first."""
    return torch.tensor(number, dtype=torch.float32, device="cpu")


def pass_floats_as_tensors(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if operator_name(node.target) not in _ARITHMETIC or node.kwargs or len(node.args) != 2:
            continue
        examples = {each: each.meta.get("example_value") for each in node.all_input_nodes}
        floats = [each for each, example in examples.items() if isinstance(example, torch.SymFloat)]
        tensors = [each for each in examples.values() if isinstance(each, torch.Tensor)]
        if floats and tensors and tensors[0].dtype == torch.float32 and tensors[0].is_cpu:
            with graph.inserting_before(node):
                tensor = graph.call_function(as_tensor, (floats[0],))
            tensor.meta = node.meta | {"example_value": tensors[0].new_empty(())}
            node.replace_input_with(floats[0], tensor)
