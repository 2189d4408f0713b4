"""Makes the joint graph of a fragment: lowers it, adds backward by ORT's builder or by formulas, and optimizes both."""

from collections.abc import Collection
from dataclasses import replace

from ortlab._engine.lower.gelu_pattern import written_gelus
from ortlab._engine.lower.half import widened_input
from ortlab._engine.lower.lowering import lower
from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Graph, Node, OwnGradient, Place, ancestors
from ortlab._ir.regime import Regime

from . import formulas, ort_builder
from .joint import SEED, Joint
from .kernels import written_out_copy
from .optimize import optimize
from .storage import narrow_outputs, stashed_in_half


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
    aliases = optimize(g, writes_out)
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
