"""Gradients by PyTorch's formulas, for runtimes that have no gradient builder.

The forward graph is the one that ORT's builder would get. Its nodes are taken in reverse, each through its formula.
"""

from collections import defaultdict
from collections.abc import Collection

from ortlab._engine.lower.lowering import Lowered
from ortlab._engine.lower.table import require
from ortlab._ir.builder import Term
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Node, Place

from .formulas import FORMULAS, Forward
from .joint import Derived, add_seed
from .reach import differentiable_part


def differentiate(fragment: Fragment, lowered: Lowered, wanted: Collection[int]) -> Derived:
    g = lowered.builder
    exported, result = g.graph.snapshot(), g.term(g.graph.outputs[0])
    nodes, live = differentiable_part(g.graph, {lowered.slots[index] for index in wanted})
    differentiable = {index for index, name in enumerate(lowered.slots) if name in live}
    if result.name not in live:
        return Derived(exported, [], differentiable)

    shares: dict[str, list[Term]] = defaultdict(list)  # of each value's gradient, one for each use
    places: dict[str, Place] = {}  # where the last share arrives
    shares[result.name].append(add_seed(g, fragment))

    def total(name: str) -> Term:
        if len(shares[name]) == 1:
            return shares[name][0]
        g.place = places[name]
        return g.op("Sum", *shares[name])

    for node in reversed(nodes):
        dy = total(node.outputs[0])
        g.place = place = Place(node.place.call, backward=True, counterpart=node.outputs[0])
        for name, share in _gradients(node, dy, live):
            shares[name].append(share)
            places[name] = place
    receivers = [index for index in sorted(wanted) if lowered.slots[index] in shares]
    g.graph.outputs += [total(lowered.slots[index]).name for index in receivers]
    return Derived(exported, receivers, differentiable)


def _gradients(node: Node, dy: Term, live: Collection[str]) -> list[tuple[str, Term]]:
    """The share that the node adds to the gradient of each of its inputs."""
    if node.gradient:
        return [(name, rule(dy)) for name, rule in zip(node.gradient.inputs, node.gradient.rules, strict=True)]
    require(node.op in FORMULAS, f"ortlab has no formula for the gradient of ONNX's {node.op}")
    inputs, outputs = ([dy.g.term(name) for name in names if name] for names in (node.inputs, node.outputs))
    shares = FORMULAS[node.op](Forward(inputs, outputs, node.attributes), dy)
    return [(x.name, share().sum_to(x.shape)) for x, share in zip(inputs, shares, strict=False) if x.name in live]
