"""Makes the joint graph of a fragment: lowers it, adds backward by ORT's builder or by formulas, and optimizes both."""

from collections.abc import Collection
from dataclasses import replace

from ortlab._engine.lower.gelu_pattern import written_gelus
from ortlab._engine.lower.half import widened_input
from ortlab._engine.lower.lowering import lower
from ortlab._ir.builder import Builder
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Graph, Node, Place, ancestors
from ortlab._ir.precision import HALF
from ortlab._ir.regime import Regime

from . import formulas, ort_builder
from .fusions import drop_copies, drop_spare_results
from .kernels import write_out_kernels
from .rewriting import Rewriter
from .storage import convert_just_in_time, move_conversions, narrow_outputs, stashed_in_half

SEED = "output_grad"  # the input that holds the gradient of the result


class Joint:
    """Forward and backward of a fragment in one graph, at each stage of its making. A variant keeps it."""

    def __init__(self, fragment: Fragment, wanted: Collection[int], source: str, regime: Regime) -> None:
        """Backward gives the gradients of the `wanted` inputs."""
        g, slots = lower(fragment, wanted, regime)
        self.builder = g  # for passes that add nodes to a part of the graph later
        self.graph = g.graph  # optimized, in the end
        self.exported = g.graph.snapshot()  # the forward pass alone
        self.updated = [slots.index(name) for name in g.updates]  # the inputs that forward overwrites
        nodes, live = _differentiable_part(g.graph, {slots[index] for index in wanted})
        self.differentiable = {index for index, name in enumerate(slots) if name in live}  # slots, as in PyTorch
        read = {name for node in nodes for name in node.inputs}
        self.receivers = [index for index in sorted(wanted) if slots[index] in read]  # the inputs that get a gradient
        if self.receivers:
            result = g.term(g.graph.outputs[0])
            g.place = Place(len(fragment.calls) - 1, backward=True, counterpart=result.name)
            seed = widened_input(g, SEED, replace(fragment.metas[-1], shape=result.shape))
            backward = ort_builder.backward if source == "ort" else formulas.backward
            g.graph.outputs += [each.name for each in backward(nodes, live, [slots[at] for at in self.receivers], seed)]
        forward = [fragment.metas[-1].dtype, *[None] * (len(self.exported.outputs) - 1)]
        narrow_outputs(g.on(self.exported), forward)
        narrow_outputs(g, forward + [fragment.inputs[at].dtype for at in self.receivers])
        self.derived = g.graph.snapshot()  # before it is optimized
        # Formulas give the same graph on every build of ORT, so they use no kernel of the training build.
        writes_out = bool(wanted) and not (source == "ort" and regime.provider.has_gradient_kernels)
        if writes_out:
            write_out_kernels(Rewriter(g.on(self.derived)))
        self.aliases = _optimize(g, writes_out)
        self.forward_outputs = g.graph.outputs[: len(forward)]
        self.gradients = g.graph.outputs[len(forward) :]
        self.slots = [self.aliases.get(name, name) for name in slots]  # the value of each, if it still has one
        self.half = stashed_in_half(g.graph, fragment, self.slots)
        self.written_gelus = {self.slots[index] for index in written_gelus(fragment)}  # by the model, as arithmetic


def _differentiable_part(graph: Graph, inputs: set[str]) -> tuple[list[Node], set[str]]:
    """The nodes between `inputs` and the result, and every value that has a gradient.

    A node with a gradient of its own reads just the values that its rules lead to.
    """
    live, nodes = set(inputs), []
    for node in graph.nodes:
        if node.gradient is not None:
            gradient = [(name, rule) for name, rule in node.gradient if name in live]
            node = replace(node, inputs=tuple(name for name, _ in gradient), gradient=gradient)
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
