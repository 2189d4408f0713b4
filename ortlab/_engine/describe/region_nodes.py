"""One run of a region in the plain data model: a node for each ONNX node of its sessions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import sympy

from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.gradient.joint import Joint
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.stash import Halves
from ortlab._engine.recompute.uses import NOTHING, common_module
from ortlab._engine.run.choices import modules_of
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import RegionRun
from ortlab._engine.run.variant import Variant
from ortlab._ir import graph as onnx
from ortlab._ir.serialize import to_model
from ortlab._step.step import Node, Phase, Region, Stage

Ids = tuple[str, ...]


def _stages(joint: Joint, halves: Halves) -> dict[Stage, onnx.Graph]:
    graphs: dict[Stage, onnx.Graph] = {"exported": joint.exported, "gradient": joint.derived, "optimized": joint.graph}
    graphs |= {"forward": halves.forward, "backward": halves.backward}
    if not joint.receivers:
        del graphs["gradient"], graphs["backward"]
    return graphs


class RegionNodes:
    """Made for one description of a step, from what one run of a region did."""

    def __init__(
        self, name: str, variant: Variant, halves: Halves, site: Site, call: GraphCall, run: RegionRun
    ) -> None:
        bindings = profiled = call.bindings
        totals = call.bindings_without_skipping
        self.skips_in_backward = bool(run.skipping and run.counts) and halves.rebuilt == run.rebuilt
        if run.skipping and run.counts and self.skips_in_backward:
            halves = replace(halves, backward=run.skipping.graph)
            profiled = {**bindings, **run.skipping.totals(bindings)}
            bindings = {**bindings, **{symbol: sympy.Integer(count) for symbol, count in run.counts.items()}}
            totals = {**totals, **run.skipping.totals(totals)}
        self._without_skipping, self._as_profiled = (Costs(variant.joint.graph, each) for each in (totals, profiled))
        self.id, self.variant, self.halves, self.site = name, variant, halves, site
        self.modules, self.costs = modules_of(site, call.scope), Costs(variant.joint.graph, bindings)
        self._bindings = call.bindings
        self.times: Mapping[tuple[str, str], float] = {}
        self._is_fast = call.fast
        self.held: dict[str, int] = {}
        self._made: dict[str, Ids] = {}
        self._last_of_call: dict[int, str] = {}

    def region(self) -> Region:
        joint, bindings = self.variant.joint, self._bindings
        graphs = _stages(joint, self.halves)

        def model(stage: Stage) -> bytes:
            """A plain InferenceSession must run it, so what is handed to PyTorch is written in ONNX."""
            graph = graphs[stage]
            if any(node.handover for node in graph.nodes):
                strict = self.variant.all_in_ort(bindings)
                graph = _stages(strict.joint, strict.flow.cut(NOTHING))[stage]
            return to_model(graph, bindings).SerializeToString()

        return Region(
            self.id,
            common_module(self.modules),
            tuple(graphs),
            model,
            str(self.variant.timing) if self.variant.timing and self._is_fast else "",
        )

    def _nodes(self, graph: onnx.Graph, phase: Phase, made: dict[str, Ids]) -> list[Node]:
        nodes, held = [], dict(self.held) if phase == "forward" else {}
        for node in graph.nodes:
            if onnx.SIZES in node.inputs:
                continue
            attributes = {key: str(value) for key, value in node.attributes.items() if not node.handover}
            if node.place.stands_for not in ("", node.op):
                attributes["part of"] = node.place.stands_for
            operands = [name for name in node.inputs if name and name not in graph.known]
            # A stashed input is counted at the first node that reads it.
            counted = [*node.outputs, *(name for name in node.inputs if name in graph.inputs)]
            described = Node(
                id=f"{self.id}/{phase}/{node.name}",
                op=node.op.removesuffix("Backward").lower() if node.handover else node.op,
                phase=phase,
                runs_in="torch" if node.handover else "ort",
                reason=node.handover.reason if node.handover else "",
                module=self.modules[node.place.call],
                recomputed=node.place.recomputed,
                inputs=tuple(dict.fromkeys(each for name in node.inputs for each in made.get(name, ()))),
                input_shapes=tuple(map(self.costs.info, operands)),
                shapes=tuple(self.costs.info(name) for name in node.outputs if name),
                stashed_bytes=sum(held.pop(name, 0) for name in counted),
                source=self.site.origins[node.place.call].source,
                attributes=attributes,
                counterpart=self._counterpart(node) if phase == "backward" else None,
                region=self.id,
                onnx_name=node.name,
                torch_op=operator_name(self.site.fragment.calls[node.place.call].target),
                flops=self.costs.flops(node),
                skipped_flops=self._skipped_flops(node),
                seconds=self._seconds(phase, node),
            )
            made.update(dict.fromkeys(node.outputs, (described.id,)))
            if phase == "forward":
                self._last_of_call[node.place.call] = described.id
            nodes.append(described)
        return nodes

    def _skipped_flops(self, node: onnx.Node) -> int:
        if node.place.stands_for == onnx.LIVE_ROWS:  # with all rows, it would not be there
            return 0
        return self._without_skipping.flops(node) - self.costs.flops(node)

    def _seconds(self, phase: Phase, node: onnx.Node) -> float | None:
        """A backward pass that skips is timed on all rows, so each node counts for the share that it ran on."""
        seconds, whole = self.times.get((phase, node.name)), self._as_profiled.flops(node)
        return seconds * self.costs.flops(node) / whole if seconds and whole else seconds

    def _counterpart(self, node: onnx.Node) -> str | None:
        """Where the optimizer removed the forward node, the nearest one that is left."""
        value = self.variant.joint.aliases.get(node.place.counterpart, node.place.counterpart)
        producer = self.variant.flow.producer.get(value)
        if producer and producer.place.call == node.place.call and value in self._made:
            return self._made[value][0]
        nearest = min(
            self._last_of_call,
            key=lambda call: (self.modules[call] != self.modules[node.place.call], abs(call - node.place.call)),
            default=None,
        )
        return None if nearest is None else self._last_of_call[nearest]

    def forward(self, feeders: dict[str, Ids]) -> tuple[list[Node], Ids]:
        self._made = dict(feeders)
        nodes = self._nodes(self.halves.forward, "forward", self._made)
        return nodes, self._made.get(self.halves.forward.outputs[0], ())

    def backward(self, seeds: Ids) -> tuple[list[Node], Sequence[Ids]]:
        graph = self.halves.backward
        made = {graph.inputs[-1]: seeds}
        nodes = self._nodes(graph, "backward", made)
        gradients = dict(zip(self.variant.joint.receivers, graph.outputs, strict=False))
        return nodes, [made.get(gradients.get(at, ""), ()) for at in range(len(self.site.operands))]
