"""One run of a region in the plain data model: a node for each ONNX node of its sessions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import sympy

from ortlab._engine.gradient.joint import Joint
from ortlab._engine.op_log import NodeValues, Visit
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.stash import Halves
from ortlab._engine.recompute.uses import NOTHING
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import RegionRun
from ortlab._engine.run.variant import Variant
from ortlab._ir import graph as onnx
from ortlab._ir.dims import Bindings, evaluate
from ortlab._ir.fragment import constants_in
from ortlab._ir.serialize import to_model
from ortlab._step.blocks import common_module
from ortlab._step.step import Phase, RegionInfo, Stage, StepNode, merged

from .groups import Feeders, Ids, NodeGroup, Position, gradient_in_pytorch, result_ids

Profiler = Callable[..., Mapping[tuple[str, str], float]]  # as `time_nodes`


def _stages(joint: Joint, halves: Halves) -> dict[Stage, onnx.Graph]:
    graphs: dict[Stage, onnx.Graph] = {"exported": joint.exported, "gradient": joint.derived, "optimized": joint.graph}
    graphs |= {"forward": halves.forward, "backward": halves.backward}
    if not joint.receivers:
        del graphs["gradient"], graphs["backward"]
    return graphs


def _serialized(variant: Variant, graphs: Mapping[Stage, onnx.Graph], bindings: Bindings, stage: Stage) -> bytes:
    """A plain InferenceSession must run it, so what is handed to PyTorch is written in ONNX."""
    graph = graphs[stage]
    if any(node.handover for node in graph.nodes):
        strict = variant.all_in_ort(bindings)
        graph = _stages(strict.joint, strict.flow.cut(NOTHING))[stage]
    return to_model(graph, bindings).SerializeToString()


class RegionNodes(NodeGroup):
    """The group of one run of a region, which is the step of `call` that `at` names."""

    def __init__(
        self, at: Position, feeders: Feeders, call: GraphCall, run: RegionRun, halves: Halves, profiler: Profiler | None
    ) -> None:
        super().__init__(at, feeders, run.logs[0], [], (), ())
        site = call.program.steps[at.step]
        assert isinstance(site, Site) and run.variant is not None
        self._site = site
        self._variant = run.variant
        self._call = call
        self._modules = site.modules(call.scope)
        # Three sets of sizes: as it ran, as the profiler runs it, and as it would be with no row skipped.
        bindings = profiled = call.bindings
        totals = call.bindings_without_skipping
        self._halves = halves
        if run.skipping and run.counts and halves.rebuilt == run.rebuilt:
            self._halves = replace(halves, backward=run.skipping.graph)
            profiled = {**bindings, **run.skipping.totals(bindings)}
            bindings = {**bindings, **{symbol: sympy.Integer(count) for symbol, count in run.counts.items()}}
            totals = {**totals, **run.skipping.totals(totals)}
        costs = (Costs(run.variant.joint.graph, each) for each in (bindings, profiled, totals))
        self._costs, self._as_profiled, self._without_skipping = costs
        sizes = tuple(call.sizes[symbol] for symbol in site.fragment.symbols)
        skips = self._halves is not halves
        self._times = profiler(run.variant, halves.rebuilt, sizes, call.fast, skips) if profiler else {}
        self._made = dict(zip(run.variant.flow.inputs, map(result_ids, feeders), strict=True))  # by forward value
        self._last_of_call: dict[int, StepNode] = {}

    def describe(self, name: str, held: dict[str, int]) -> RegionInfo:
        """Writes its forward nodes. `held` has the bytes that it adds to the stash, by value."""
        variant = self._variant
        self._name = name
        self._held = held
        self.forward = self._nodes(self._halves.forward, "forward", self._made, self.log.node_values)
        self.result = self._made.get(self._halves.forward.outputs[0], ())
        graphs = _stages(variant.joint, self._halves)
        ids = dict(zip(self._call.program.inputs, self._call.argument_ids, strict=True))
        operands = zip(variant.flow.inputs, self._site.operands, strict=True)
        weights = {key: self.at.model.weight_names.get(ids.get(value, 0)) for key, value in operands if value.resident}
        return RegionInfo(
            name,
            self.at.model.path(common_module(self._modules)),
            tuple(graphs),
            functools.partial(_serialized, variant, graphs, self._call.bindings),
            str(variant.timing) if variant.timing and self._call.fast else "",
            {key: weight for key, weight in weights.items() if weight},
            variant.provider.name,
            self._call.program.regions[self._site].provider_reason,
        )

    def _nodes(
        self, graph: onnx.Graph, phase: Phase, made: dict[str, Ids], values: NodeValues | None, tag: str = ""
    ) -> list[StepNode]:
        given = dict(zip(self._variant.flow.inputs, self._site.operands, strict=True)) if phase == "forward" else {}
        nodes = []
        for node in graph.nodes:
            if onnx.SIZES in node.inputs:
                continue
            attributes = {key: str(value) for key, value in node.attributes.items() if not node.handover}
            if node.place.stands_for not in ("", node.op):
                attributes["part of"] = node.place.stands_for
            operands = [name for name in node.inputs if name and name not in graph.known]
            # A stashed input is counted at the first node that reads it.
            counted = [*node.outputs, *(name for name in node.inputs if name in graph.inputs)]
            roots = map(self._variant.flow.root, node.inputs)
            call = self._site.fragment.calls[node.place.call]
            described = self.at.node(
                f"{self._name}/{phase}{tag}/{node.name}",
                node.op.removesuffix("Backward").lower() if node.handover else node.op,
                self._modules[node.place.call],
                self._site.origins[node.place.call].source,
                phase=phase,
                runs_in="torch" if node.handover else "ort",
                reason=node.handover.reason if node.handover else "",
                recomputed=node.place.recomputed,
                inputs=tuple(dict.fromkeys(each for name in node.inputs for each in made.get(name, ()))),
                input_shapes=tuple(map(self._costs.info, operands)),
                shapes=tuple(self._costs.info(name) for name in node.outputs if name),
                stashed_bytes=sum(self._held.pop(name, 0) for name in counted) if phase == "forward" else 0,
                attributes=attributes,
                constants=constants_in(call.name, call.args) if phase == "forward" else (),
                counterpart=self._counterpart(node) if phase == "backward" else None,
                region=self._name,
                provider="" if node.handover else self._variant.provider.name,
                onnx_name=node.name,
                torch_op=call.name,
                flops=self._costs.flops(node),
                skipped_flops=self._skipped_flops(node),
                seconds=self._seconds(phase, node),
                values=merged(map(values.get, node.outputs)) if values else None,
                given_nonfinite=self._call.given_nonfinite([given[name] for name in roots if name in given]),
            )
            made.update(dict.fromkeys(node.outputs, (described.id,)))
            if phase == "forward":
                self._last_of_call[node.place.call] = described
                if len(self._site.operands) + node.place.call in self._variant.joint.differentiable:
                    self.flowing += (described.id,)
            nodes.append(described)
        return nodes

    def _skipped_flops(self, node: onnx.Node) -> int:
        if node.place.stands_for == onnx.LIVE_ROWS:  # with all rows, it would not be there
            return 0
        return self._without_skipping.flops(node) - self._costs.flops(node)

    def _seconds(self, phase: Phase, node: onnx.Node) -> float | None:
        """A backward pass that skips is timed on all rows, so each node counts for the share that it ran on."""
        seconds = self._times.get((phase, node.name))
        whole = self._as_profiled.flops(node)
        return seconds * self._costs.flops(node) / whole if seconds and whole else seconds

    def _counterpart(self, node: onnx.Node) -> str | None:
        """Where the optimizer removed the forward node, the nearest one that is left."""
        value = self._variant.joint.aliases.get(node.place.counterpart, node.place.counterpart)
        producer = self._variant.flow.producer.get(value)
        if producer and producer.place.call == node.place.call and value in self._made:
            return self._made[value][0]
        nearest = min(
            self._last_of_call,
            key=lambda call: (self._modules[call] != self._modules[node.place.call], abs(call - node.place.call)),
            default=None,
        )
        return None if nearest is None else self._last_of_call[nearest].id

    def differentiate(self, visit: Visit, tag: str, seeds: Ids) -> tuple[list[StepNode], Sequence[Ids]]:
        if visit.reason or visit.derivative > 1:
            return self._backward_in_pytorch(visit, tag, seeds)
        graph = self._halves.backward
        made = {graph.inputs[-1]: seeds}
        nodes = self._nodes(graph, "backward", made, visit.node_values, tag)
        gradients = dict(zip(self._variant.joint.receivers, graph.outputs, strict=False))
        return nodes, [made.get(gradients.get(at, ""), ()) for at in range(len(self.feeders))]

    def _backward_in_pytorch(self, visit: Visit, tag: str, seeds: Ids) -> tuple[list[StepNode], Sequence[Ids]]:
        """A chain of its operators. They share the FLOPs that were counted for the whole as they do in forward."""
        flowing = [at for at, node in self._last_of_call.items() if node.id in self.flowing]
        flops = {at: evaluate(self._site.flops[at], self._call.bindings) for at in flowing}
        runs_backwards = visit.derivative % 2 == 1  # a second derivative goes the way of forward
        calls = sorted((at for at in flops if flops[at]), reverse=runs_backwards)
        total = sum(flops.values())
        nodes: list[StepNode] = []
        for at in calls:
            forward = self._last_of_call[at]
            operator = replace(forward, op=forward.torch_op, onnx_name="", attributes={}, skipped_flops=0)
            node = gradient_in_pytorch(operator, visit, tag, seeds, visit.flops * flops[at] // total)
            nodes.append(replace(node, values=visit.values if at == calls[-1] else None, seconds=None))
            seeds = (node.id,)
        return nodes, [seeds] * len(self.feeders)
