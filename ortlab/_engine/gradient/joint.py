"""The joint graph of a fragment, whoever derived it."""

from dataclasses import dataclass, replace

import torch

from ortlab._engine.lower.half import widened_input
from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import Fragment, Meta
from ortlab._ir.graph import Graph, Node, OwnGradient, Place, ancestors

SEED = "output_grad"


def add_seed(g: Builder, fragment: Fragment) -> Term:
    """The gradient of the result, as a new input."""
    g.place = Place(len(fragment.calls) - 1, backward=True, counterpart=g.graph.outputs[0])
    return widened_input(g, SEED, Meta(fragment.metas[-1].dtype, g.graph.types[g.graph.outputs[0]].shape))


@dataclass
class Derived:
    """What a source of gradients returns. Its graph's outputs are the forward ones, then the gradients."""

    exported: Graph  # the forward pass alone
    receivers: list[int]  # the inputs that get a gradient; empty if the result needs none
    differentiable: set[int]  # the slots whose value has a gradient in PyTorch


@dataclass(eq=False)
class Joint:
    """Forward and backward in one graph, at each stage of its making. A variant keeps it."""

    builder: Builder  # of `graph`, for passes that add nodes to a part of it later
    exported: Graph
    derived: Graph
    graph: Graph  # optimized
    receivers: list[int]
    differentiable: set[int]
    updated: list[int]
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


def differentiable_part(graph: Graph, inputs: set[str]) -> tuple[list[Node], set[str]]:
    """The nodes between `inputs` and the result, and every value that has a gradient.

    A node with a gradient of its own reads just the values that its rules lead to.
    """
    live, nodes = set(inputs), []
    for node in graph.nodes:
        if node.gradient:
            pairs = [pair for pair in zip(node.gradient.inputs, node.gradient.rules, strict=True) if pair[0] in live]
            names, rules = tuple(name for name, _ in pairs), tuple(rule for _, rule in pairs)
            node = replace(node, inputs=names, gradient=OwnGradient(names, rules))
        if live.intersection(node.inputs) and graph.types[node.outputs[0]].dtype.is_floating_point:
            live.add(node.outputs[0])
            nodes.append(node)
    return ancestors(nodes, graph.outputs[:1]), live
