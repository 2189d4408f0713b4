"""The joint graph of a fragment, whoever derived it."""

from dataclasses import dataclass

import torch

from ortlab._ir.builder import Builder
from ortlab._ir.graph import Graph

SEED = "output_grad"  # the input that holds the gradient of the result


@dataclass(eq=False)
class Joint:
    """Forward and backward in one graph, at each stage of its making. A variant keeps it."""

    builder: Builder  # of `graph`, for passes that add nodes to a part of it later
    exported: Graph  # the forward pass alone
    derived: Graph  # before it is optimized
    graph: Graph  # optimized
    receivers: list[int]  # the inputs that get a gradient; empty if the result needs none
    differentiable: set[int]  # the slots whose value has a gradient in PyTorch
    updated: list[int]  # the inputs that forward overwrites
    slots: list[str]  # each slot's value in the optimized graph, if it still has one
    aliases: dict[str, str]  # values that the optimizer replaced
    half: dict[str, torch.dtype]  # float32 values that are stashed in a half dtype
    written_gelus: set[str]  # the results of GELUs that the model wrote as arithmetic

    @property
    def forward_outputs(self) -> list[str]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.receivers)]

    @property
    def gradients(self) -> list[str]:
        return self.graph.outputs[len(self.forward_outputs) :]
