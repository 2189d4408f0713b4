"""One run of a region in the plain data model: a node for each ONNX node of its sessions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import sympy

from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.gradient.joint import Joint
from ortlab._engine.op_log import NodeValues, Visit
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.stash import Halves
from ortlab._engine.recompute.uses import NOTHING
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.recompute import modules_of
from ortlab._engine.run.region import RegionRun
from ortlab._ir import graph as onnx
from ortlab._ir.dims import evaluate
from ortlab._ir.fragment import constants_in
from ortlab._ir.serialize import to_model
from ortlab._step.blocks import common_module
from ortlab._step.step import Phase, RegionInfo, Stage, StepNode
from ortlab._step.values import merged

from .facts import ModelFacts
from .groups import Ids, gradient_in_pytorch


def _stages(joint: Joint, halves: Halves) -> dict[Stage, onnx.Graph]:
    graphs: dict[Stage, onnx.Graph] = {"exported": joint.exported, "gradient": joint.derived, "optimized": joint.graph}
    graphs |= {"forward": halves.forward, "backward": halves.backward}
    if not joint.receivers:
        del graphs["gradient"], graphs["backward"]
    return graphs


class RegionNodes:
    """Writes the nodes of one run of a region, for both passes. It lives while one step is described."""

    def __init__(
        self,
        name: str,
        halves: Halves,
        site: Site,
        call: GraphCall,
        run: RegionRun,
        placed: Callable[[StepNode], StepNode],
    ) -> None:
        """`placed` gives a node its place in the whole step."""
        variant = run.variant
        assert variant is not None
        self._call = call
        self._log = run.logs[0]
        self._placed = placed
        # Three sets of sizes: as it ran, as the profiler runs it, and as it would be with no row skipped.
        bindings = profiled = call.bindings
        totals = call.bindings_without_skipping
        self.skips_in_backward = bool(run.skipping and run.counts) and halves.rebuilt == run.rebuilt
        if run.skipping and run.counts and self.skips_in_backward:
            halves = replace(halves, backward=run.skipping.graph)
            profiled = {**bindings, **run.skipping.totals(bindings)}
            bindings = {**bindings, **{symbol: sympy.Integer(count) for symbol, count in run.counts.items()}}
            totals = {**totals, **run.skipping.totals(totals)}
        self._without_skipping, self._as_profiled = (Costs(variant.joint.graph, each) for each in (totals, profiled))
        self.id = name
        self.variant = variant
        self.halves = halves
        self.site = site
        self.modules = modules_of(site, call.scope)
        self.costs = Costs(variant.joint.graph, bindings)
        self._bindings = call.bindings
        self.times: Mapping[tuple[str, str], float] = {}
        self._is_fast = call.fast
        self.held: dict[str, int] = {}
        self.flowing: Ids = ()
        self._forward: list[StepNode] = []
        self._made: dict[str, Ids] = {}
        self._last_of_call: dict[int, str] = {}

    def region(self, facts: ModelFacts) -> RegionInfo:
        joint = self.variant.joint
        bindings = self._bindings
        graphs = _stages(joint, self.halves)

        def model(stage: Stage) -> bytes:
            """A plain InferenceSession must run it, so what is handed to PyTorch is written in ONNX."""
            graph = graphs[stage]
            if any(node.handover for node in graph.nodes):
                strict = self.variant.all_in_ort(bindings)
                graph = _stages(strict.joint, strict.flow.cut(NOTHING))[stage]
            return to_model(graph, bindings).SerializeToString()

        ids = dict(zip(self._call.program.inputs, self._call.argument_ids, strict=True))
        operands = zip(self.variant.flow.inputs, self.site.operands, strict=True)
        names = {name: facts.weight_names.get(ids.get(value, 0), "") for name, value in operands if value.resident}
        return RegionInfo(
            self.id,
            facts.path(common_module(self.modules)),
            tuple(graphs),
            model,
            str(self.variant.timing) if self.variant.timing and self._is_fast else "",
            {name: key for name, key in names.items() if key},
            self.variant.provider.name,
            self._call.program.regions[self.site].provider_reason,
        )

    def _nodes(
        self, graph: onnx.Graph, phase: Phase, made: dict[str, Ids], values: NodeValues | None, tag: str = ""
    ) -> list[StepNode]:
        given = dict(zip(self.variant.flow.inputs, self.site.operands, strict=True)) if phase == "forward" else {}
        nodes = []
        held = dict(self.held) if phase == "forward" else {}
        for node in graph.nodes:
            if onnx.SIZES in node.inputs:
                continue
            attributes = {key: str(value) for key, value in node.attributes.items() if not node.handover}
            if node.place.stands_for not in ("", node.op):
                attributes["part of"] = node.place.stands_for
            operands = [name for name in node.inputs if name and name not in graph.known]
            # A stashed input is counted at the first node that reads it.
            counted = [*node.outputs, *(name for name in node.inputs if name in graph.inputs)]
            measured = merged(map(values.get, node.outputs)) if values else None
            roots = map(self.variant.flow.root, node.inputs)
            call = self.site.fragment.calls[node.place.call]
            torch_op = operator_name(call.target)
            described = StepNode(
                id=f"{self.id}/{phase}{tag}/{node.name}",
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
                constants=constants_in(torch_op, call.args) if phase == "forward" else (),
                counterpart=self._counterpart(node) if phase == "backward" else None,
                region=self.id,
                provider="" if node.handover else self.variant.provider.name,
                onnx_name=node.name,
                torch_op=torch_op,
                flops=self.costs.flops(node),
                skipped_flops=self._skipped_flops(node),
                seconds=self._seconds(phase, node),
                values=measured,
                given_nonfinite=self._call.given_nonfinite([given[name] for name in roots if name in given]),
            )
            made.update(dict.fromkeys(node.outputs, (described.id,)))
            if phase == "forward":
                self._last_of_call[node.place.call] = described.id
                if len(self.site.operands) + node.place.call in self.variant.joint.differentiable:
                    self.flowing += (described.id,)
            nodes.append(described)
        return nodes

    def _skipped_flops(self, node: onnx.Node) -> int:
        if node.place.stands_for == onnx.LIVE_ROWS:  # with all rows, it would not be there
            return 0
        return self._without_skipping.flops(node) - self.costs.flops(node)

    def _seconds(self, phase: Phase, node: onnx.Node) -> float | None:
        """A backward pass that skips is timed on all rows, so each node counts for the share that it ran on."""
        seconds = self.times.get((phase, node.name))
        whole = self._as_profiled.flops(node)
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

    def forward(self, feeders: dict[str, Ids]) -> tuple[list[StepNode], Ids]:
        self._made = dict(feeders)
        nodes = self._nodes(self.halves.forward, "forward", self._made, self._log.node_values)
        self._forward = list(map(self._placed, nodes))
        return self._forward, self._made.get(self.halves.forward.outputs[0], ())

    def backward(self, visit: Visit, tag: str, seeds: Ids) -> tuple[list[StepNode], Sequence[Ids]]:
        if visit.reason or visit.derivative > 1:
            return self._backward_in_pytorch(visit, tag, seeds)
        graph = self.halves.backward
        made = {graph.inputs[-1]: seeds}
        nodes = self._nodes(graph, "backward", made, visit.node_values, tag)
        gradients = dict(zip(self.variant.joint.receivers, graph.outputs, strict=False))
        by_operand = [made.get(gradients.get(at, ""), ()) for at in range(len(self.site.operands))]
        return list(map(self._placed, nodes)), by_operand

    def _backward_in_pytorch(self, visit: Visit, tag: str, seeds: Ids) -> tuple[list[StepNode], Sequence[Ids]]:
        """A chain of its operators. They share the FLOPs that were counted for the whole as they do in forward."""
        by_id = {node.id: node for node in self._forward}
        flowing = set(self.flowing)
        flops = {
            at: evaluate(self.site.flops[at], self._bindings)
            for at, name in self._last_of_call.items()
            if name in flowing
        }
        runs_backwards = visit.derivative % 2 == 1  # a second derivative goes the way of forward
        calls = sorted((at for at in flops if flops[at]), reverse=runs_backwards)
        total = sum(flops.values())
        nodes: list[StepNode] = []
        for at in calls:
            forward = by_id[self._last_of_call[at]]
            node = gradient_in_pytorch(forward, visit, tag, seeds, visit.flops * flops[at] // total)
            values = visit.values if at == calls[-1] else None
            nodes.append(
                replace(
                    node, op=forward.torch_op, onnx_name="", attributes={}, values=values, seconds=None, skipped_flops=0
                )
            )
            seeds = (node.id,)
        return nodes, [seeds] * len(self.site.operands)
