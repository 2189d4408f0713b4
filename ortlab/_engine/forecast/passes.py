"""When each value inside a region's sessions is allocated and freed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ortlab._engine.providers.session import without_last_reshapes
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.staging import Stage, stages
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.run.variant import Variant
from ortlab._ir.dims import Bindings
from ortlab._ir.graph import RESHAPES, Body, Graph, Node


@dataclass(slots=True)
class Stay:
    """One value's time in memory, as shares of its pass."""

    start: float
    end: float
    node: Node | None  # that makes it; None for an input
    place: int = 0  # among the stays of both passes


class RegionPasses:
    """The two passes of one graph under one recompute choice, cut into stages as a runner would cut them."""

    def __init__(self, variant: Variant, rebuilt: Rebuilt, costs: Costs) -> None:
        flow = self.flow = variant.flow
        halves = self.halves = flow.cut(rebuilt)
        self._graphs = forward, backward = [
            variant.as_run(each, costs.bindings, {}) for each in (halves.forward, halves.backward)
        ]
        self.forward = _stays(forward, Costs(forward, costs.bindings))
        self.backward: dict[str, Stay] = {}
        if flow.joint.receivers:
            self.backward = _stays(backward, Costs(backward, costs.bindings), halves.releasable)
        for place, stay in enumerate([*self.forward.values(), *self.backward.values()]):
            stay.place = place

    def nbytes(self, bindings: Bindings) -> np.ndarray:
        """Of each stay, by its place."""
        passes = zip((Costs(each, bindings) for each in self._graphs), (self.forward, self.backward), strict=True)
        sizes = [costs.nbytes(name) if costs.is_known(name) else 0 for costs, stays in passes for name in stays]
        return np.array(sizes, dtype=float)


def idle_pads(graph: Graph, costs: Costs) -> frozenset[str]:
    """Those that add nothing at these sizes. A loop of one size is traced for that size, and so has none of them."""
    pads = (node for node in graph.nodes if node.op == "Pad" and costs.is_known(node.outputs[0]))
    return frozenset(node.outputs[0] for node in pads if costs.nbytes(node.outputs[0]) == costs.nbytes(node.inputs[0]))


def _stays(graph: Graph, costs: Costs, releasable: Collection[str] = ()) -> dict[str, Stay]:
    """A session frees its own values after their last use, but holds its inputs until it returns."""
    parts = [(part, *_as_run(part)) for part in stages(graph, costs, releasable)]
    tick = 1 / (1 + sum(len(nodes) for _, nodes, _ in parts))
    stays, now = {name: Stay(0, 0, None) for name in graph.inputs}, 0.0
    idle = idle_pads(graph, costs)
    for part, nodes, fetched in parts:
        owners = dict(zip(fetched, part.outputs, strict=True))  # the value whose memory each view shares
        for node in nodes:
            start, now = now, now + tick
            for name in node.inputs:
                if stay := stays.get(owners.get(name, name)):
                    stay.end = now
            if (node.op in RESHAPES or node.outputs[0] in idle) and node.outputs[0] not in fetched:
                owners[node.outputs[0]] = owners.get(node.inputs[0], node.inputs[0])
            else:
                made = filter(None, (*node.outputs, *_temporaries(node, costs)))
                stays |= {owners.get(name, name): Stay(start, now, node) for name in made}
        for name in stays.keys() & {*part.inputs, *part.outputs}:
            stays[name].end = now
    for name in graph.outputs:
        stays[name].end = 1
    return stays


def _as_run(stage: Stage) -> tuple[Sequence[Node], Sequence[str]]:
    """The nodes that run, and the values that they put out. A session leaves a last reshape to PyTorch, as a view."""
    if isinstance(stage, Node):
        return [stage], stage.outputs
    lean, _ = without_last_reshapes(stage)
    return lean.nodes, lean.outputs


def _temporaries(node: Node, costs: Costs) -> list[str]:
    """The two largest values inside a loop or a branch. Of two branches, the lighter is the usual one."""

    def largest_in(body: Body) -> list[str]:
        made = (name for each in body.nodes if each.op not in RESHAPES for name in each.outputs)
        in_place = body.results if node.op == "If" else ()  # a branch writes straight into the node's result
        own = (name for name in made if name and name not in in_place and costs.is_known(name))
        return sorted(own, key=costs.nbytes)[-2:]

    return min(map(largest_in, node.bodies), key=lambda names: sum(map(costs.nbytes, names)), default=[])
