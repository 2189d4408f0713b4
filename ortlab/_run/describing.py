"""Turns the recording of a call into the plain data model of a step."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._lower import graph as onnx
from .._lower.dims import evaluate
from .._lower.fragment import leaves
from .._lower.serialize import to_model
from .._model.step import Node, Phase, Region, Stage
from .._partition.ops import Kind, Op, Value
from .._partition.regions import Site
from .._recompute.costs import Costs
from .._recompute.stash import Halves, Rebuilt
from .._recompute.uses import NOTHING, Selection, Use, common_module, holdings
from .._recording import LooseOp, PythonOpCall, Recording
from .._torch_internals.tracing import operator_name
from .choices import modules_of
from .profiling import time_nodes
from .program import GraphCall
from .region import RegionRun
from .variant import Variant

Ids = tuple[str, ...]


@dataclass(eq=False)
class _Piece:
    """Nodes that autograd sees as one: a region, a PythonOp, or an operator in PyTorch."""

    forward: list[Node]
    result: Ids
    feeders: Sequence[Sequence["_Piece"]]  # for each operand
    # From the nodes that give the result's gradient: its own nodes, and those that give each operand's.
    backward: Callable[[Ids], tuple[list[Node], Sequence[Ids]]] | None
    seeds: list[str] = field(default_factory=list)


def _ids(pieces: Sequence[_Piece]) -> Ids:
    return tuple(dict.fromkeys(name for piece in pieces for name in piece.result))


def _single(node: Node, feeders: Sequence[Sequence[_Piece]], differentiable: bool) -> _Piece:
    node = replace(node, inputs=_ids([piece for pieces in feeders for piece in pieces]))

    def backward(seeds: Ids) -> tuple[list[Node], Sequence[Ids]]:
        twin = replace(node, id=f"{node.id}/grad", phase="backward", counterpart=node.id, inputs=seeds, stashed_bytes=0)
        twin = replace(twin, input_shapes=node.shapes, shapes=node.input_shapes, flops=2 * node.flops)
        return [twin], [(twin.id,)] * len(feeders)

    return _Piece([node], (node.id,), feeders, backward if differentiable else None)


class Description:
    def __init__(
        self, recording: Recording, uses: Mapping[tuple[int, int], Use], selection: Selection | None, timed: bool
    ) -> None:
        """Without a selection, the step is described as it ran."""
        self.regions: dict[str, Region] = {}
        self.ort_operators = 0
        self._uses, self._timed = uses, timed
        self._cut = functools.cache(lambda variant, rebuilt: variant.flow.cut(rebuilt))
        self._time = functools.cache(time_nodes)
        if selection is None:
            selection = {use: recording.events[index].runs[at].rebuilt for (index, at), use in uses.items()}
        self._selection, self._held = selection, holdings(list(uses.values()), selection)
        self._pieces: list[_Piece] = []
        self._ports: dict[Any, Sequence[_Piece]] = {}
        for index, event in enumerate(recording.events):
            (self._graph_call if isinstance(event, GraphCall) else self._lone_call)(index, event)

    def nodes(self) -> tuple[Node, ...]:
        nodes = [node for piece in self._pieces for node in piece.forward]
        for piece in reversed(self._pieces):
            if piece.backward:
                own, gradients = piece.backward(tuple(dict.fromkeys(piece.seeds)))
                nodes += own
                for feeders, ids in zip(piece.feeders, gradients, strict=True):
                    for feeder in feeders:
                        feeder.seeds += ids
        return tuple(nodes)

    def _add(self, piece: _Piece) -> list[_Piece]:
        self._pieces.append(piece)
        return [piece]

    def _lone_call(self, index: int, event: PythonOpCall | LooseOp) -> None:
        feeders = [self._ports.get(port, ()) for port in event.inputs]
        node = Node(
            str(index),
            event.name,
            "forward",
            "torch",
            event.module,
            shapes=event.outputs,
            source=event.source,
            flops=event.flops,
        )
        if isinstance(event, PythonOpCall):
            tensors = tuple(each for each in event.info.arguments if not isinstance(each, str))
            node = replace(node, runs_in="pythonop", reason="a custom autograd Function runs its own Python")
            node = replace(node, input_shapes=tensors, stashed_bytes=event.stashed_bytes, python_op=event.info)
        else:
            node = replace(node, reason=event.reason)
        is_view = isinstance(event, LooseOp) and not event.reason
        made = (
            [each for pieces in feeders for each in pieces]
            if is_view
            else self._add(_single(node, feeders, event.differentiable))
        )
        self._ports.update({(index, at): made for at in range(max(len(event.outputs), 1) + len(event.inputs))})

    def _graph_call(self, index: int, call: GraphCall) -> None:
        made: dict[Value, Sequence[_Piece]] = {value: self._ports.get(port, ()) for value, port in call.sources.items()}
        for at, (step, run) in enumerate(zip(call.program.steps, call.runs, strict=True)):
            feeders = [made.get(value, ()) for value in step.operands]
            if isinstance(step, Site):
                assert isinstance(run, RegionRun)
                made[step.result] = (self._region if run.variant else self._rejected)(
                    (index, at), call, step, run, feeders
                )
            elif step.kind is Kind.TORCH:
                made[step.result] = self._add(_single(_operator(f"{index}.{at}", call, step), feeders, bool(run)))
                written = [value for value in step.operands if set(value.storages) & set(step.writes)]
                made.update(dict.fromkeys(written, made[step.result]))
            else:
                made[step.result] = [piece for pieces in feeders for piece in pieces]
        for at, output in enumerate(call.program.outputs or ()):
            self._ports[index, at] = [piece for value in leaves(output, Value) for piece in made.get(value, ())]

    def _rejected(
        self, where: tuple[int, int], call: GraphCall, site: Site, run: RegionRun, feeders: Any
    ) -> list[_Piece]:
        """A region that PyTorch ran, as a chain of its operators."""
        for at, (each, origin, module) in enumerate(
            zip(site.fragment.calls, site.origins, modules_of(site, call.scope), strict=True)
        ):
            if flops := evaluate(site.flops[at], call.bindings):
                node = Node(
                    f"{where[0]}.{where[1]}.{at}", operator_name(each.target), "forward", "torch", module, run.reason
                )
                node = replace(node, shapes=(each.meta.info(call.bindings),), source=origin.source, flops=flops)
                feeders = [self._add(_single(node, feeders, run.differentiable))]
        return [piece for pieces in feeders for piece in pieces]

    def _region(
        self, where: tuple[int, int], call: GraphCall, site: Site, run: RegionRun, feeders: Any
    ) -> list[_Piece]:
        variant, use = run.variant, self._uses.get(where)
        assert variant is not None
        self.ort_operators += site.operators
        rebuilt: Rebuilt = self._selection.get(use, NOTHING) if use else NOTHING
        sizes = tuple(call.sizes[symbol] for symbol in site.fragment.symbols)
        view = _RegionView(f"region {len(self.regions) + 1}", variant, self._cut(variant, rebuilt), site, call)
        if self._timed:
            view.times = self._time(variant, rebuilt, sizes, call.fast)
        if use:
            view.held = {name: self._held.get((use, name), 0) for name in view.halves.stash}
        self.regions[view.id] = view.region()
        forward, result = view.forward(dict(zip(variant.flow.inputs, map(_ids, feeders), strict=True)))
        return self._add(_Piece(forward, result, feeders, view.backward if run.differentiable else None))


def _operator(name: str, call: GraphCall, op: Op) -> Node:
    def shapes(values: Sequence[Value]) -> tuple[Any, ...]:
        return tuple(
            value.meta.info(call.bindings) for value in values if value.meta and not value.obstacle.count("depends")
        )

    module = call.scope.path(op.origin.modules[-1][0])
    node = Node(name, op.name, "forward", "torch", module, op.reason, source=op.origin.source)
    return replace(
        node, input_shapes=shapes(op.operands), shapes=shapes([op.result]), flops=evaluate(op.flops, call.bindings)
    )


class _RegionView:
    def __init__(self, name: str, variant: Variant, halves: Halves, site: Site, call: GraphCall) -> None:
        self.id, self.variant, self.halves, self.site = name, variant, halves, site
        self.modules, self.costs = modules_of(site, call.scope), Costs(variant.joint.graph, call.bindings)
        self.times: Mapping[tuple[str, str], float] = {}
        self._is_fast = call.fast
        self.held: dict[str, int] = {}
        self._made: dict[str, Ids] = {}
        self._last_of_call: dict[int, str] = {}

    def region(self) -> Region:
        joint, bindings = self.variant.joint, self.costs.bindings
        graphs: dict[Stage, onnx.Graph] = {
            "exported": joint.exported,
            "gradient": joint.derived,
            "optimized": joint.graph,
        }
        graphs |= {"forward": self.halves.forward, "backward": self.halves.backward}
        if not joint.receivers:
            del graphs["gradient"], graphs["backward"]
        return Region(
            self.id,
            common_module(self.modules),
            tuple(graphs),
            lambda stage: to_model(graphs[stage], bindings).SerializeToString(),
            str(self.variant.timing) if self.variant.timing and self._is_fast else "",
        )

    def _nodes(self, graph: onnx.Graph, phase: Phase, made: dict[str, Ids]) -> list[Node]:
        nodes, held = [], dict(self.held) if phase == "forward" else {}
        for node in graph.nodes:
            if onnx.SIZES in node.inputs:
                continue
            attributes = {key: getattr(value, "op", str(value)) for key, value in node.attributes.items()}
            if node.place.stands_for not in ("", node.op):
                attributes["part of"] = node.place.stands_for
            operands = [name for name in node.inputs if name and name not in graph.known]
            # A stashed input is counted at the first node that reads it.
            counted = [*node.outputs, *(name for name in node.inputs if name in graph.inputs)]
            described = Node(
                id=f"{self.id}/{phase}/{node.name}",
                op=node.op,
                phase=phase,
                runs_in="ort",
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
                seconds=self.times.get((phase, node.name)),
            )
            made.update(dict.fromkeys(node.outputs, (described.id,)))
            if phase == "forward":
                self._last_of_call[node.place.call] = described.id
            nodes.append(described)
        return nodes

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
        gradients = dict(zip(self.variant.joint.receivers, graph.outputs, strict=True))
        return nodes, [made.get(gradients.get(at, ""), ()) for at in range(len(self.site.operands))]
