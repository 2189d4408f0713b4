"""Makes the joint graph of a fragment: lowers it, adds backward by ORT's builder or by formulas, and optimizes both."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from ortlab._engine.lower.gelu_pattern import written_gelus
from ortlab._engine.lower.half import widened_input
from ortlab._engine.lower.lowering import lower
from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Graph, Node, OwnGradient, Place, ancestors
from ortlab._ir.precision import HALF
from ortlab._ir.regime import Regime

from . import formulas, ort_builder
from .fusions import drop_copies, drop_spare_results
from .kernels import write_out_kernels, written_out_copy
from .rewriting import Rewriter
from .storage import convert_just_in_time, move_conversions, narrow_outputs, stashed_in_half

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


def derive(fragment: Fragment, wanted: Collection[int], source: str, regime: Regime) -> Joint:
    """The optimized graph of a fragment, with the gradients of the `wanted` inputs."""
    lowered = lower(fragment, wanted, regime)
    g = lowered.builder
    exported = g.graph.snapshot()
    nodes, live = _differentiable_part(g.graph, {lowered.slots[index] for index in wanted})
    read = {name for node in nodes for name in node.inputs}
    receivers = [index for index in sorted(wanted) if lowered.slots[index] in read]
    if receivers:
        backward = ort_builder.backward if source == "ort" else formulas.backward
        gradients = backward(nodes, live, [lowered.slots[index] for index in receivers], _seed(g, fragment))
        g.graph.outputs += [each.name for each in gradients]
    forward = [fragment.metas[-1].dtype, *[None] * (len(exported.outputs) - 1)]
    narrow_outputs(g, exported, forward)
    narrow_outputs(g, g.graph, forward + [fragment.inputs[at].dtype for at in receivers])
    g.graph.prune()
    exported.prune()
    # Formulas give the same graph on every build of ORT, so they use no kernel of the training build.
    writes_out = bool(wanted) and not (source == "ort" and regime.provider.has_gradient_kernels)
    unoptimized = written_out_copy(g) if writes_out else g.graph.snapshot()
    aliases = _optimize(g, writes_out)
    slots = [aliases.get(name, name) for name in lowered.slots]
    return Joint(
        builder=g,
        exported=exported,
        derived=unoptimized,
        graph=g.graph,
        receivers=receivers,
        differentiable={index for index, name in enumerate(lowered.slots) if name in live},
        updated=lowered.updated,
        slots=slots,
        aliases=aliases,
        half=stashed_in_half(g.graph, fragment, slots),
        written_gelus={slots[index] for index in written_gelus(fragment)},
    )


def _seed(g: Builder, fragment: Fragment) -> Term:
    """The gradient of the result, as a new input."""
    result = g.term(g.graph.outputs[0])
    g.place = Place(len(fragment.calls) - 1, backward=True, counterpart=result.name)
    return widened_input(g, SEED, replace(fragment.metas[-1], shape=result.shape))


def _differentiable_part(graph: Graph, inputs: set[str]) -> tuple[list[Node], set[str]]:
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


def _optimize(g: Builder, writes_out_kernels: bool) -> dict[str, str]:
    """Applies the provider's passes, once, before the graph is cut. Returns what became of each replaced value.

    ORT's own optimizer stays off: some of its fusions change results, and it loses track of where nodes came from.
    """
    rewriter = Rewriter(g)
    changes = [drop_copies, *g.regime.provider.passes]
    if any(each.dtype in HALF for each in g.graph.types.values()):
        changes.append(move_conversions)
    for change in *changes, drop_copies, drop_spare_results:
        rewriter.apply(change)
    if writes_out_kernels:
        write_out_kernels(rewriter)
    convert_just_in_time(g.graph)
    return {name: rewriter.current(name) for name in rewriter.aliases}
