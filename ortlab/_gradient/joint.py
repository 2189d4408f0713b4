"""The joint graph of a fragment, whoever derived it."""

from dataclasses import dataclass

from .._ir.graph import Graph
from .._lower.lowering import Lowered

SEED = "output_grad"


@dataclass
class Derived:
    """What a source of gradients returns. Its graph's outputs are the forward ones, then the gradients."""

    lowered: Lowered
    exported: Graph  # the forward pass alone
    receivers: list[int]  # the inputs that get a gradient; empty if the result needs none
    differentiable: set[int]  # the slots whose value has a gradient in PyTorch


@dataclass(eq=False)
class Joint:
    exported: Graph
    derived: Graph
    graph: Graph  # optimized
    receivers: list[int]
    differentiable: set[int]
    updated: list[int]
    slots: list[str]  # each slot's value in the optimized graph, if it still has one
    aliases: dict[str, str]  # values that the optimizer replaced

    @property
    def forward_outputs(self) -> list[str]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.receivers)]

    @property
    def gradients(self) -> list[str]:
        return self.graph.outputs[len(self.forward_outputs) :]
