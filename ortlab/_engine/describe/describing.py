"""Turns the recording of a call into the plain data model of a step."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.partition.ops import Kind, Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import NOTHING, Selection, Use, holdings
from ortlab._engine.recording import LooseOp, Port, PythonOpCall, Recording
from ortlab._engine.run.choices import modules_of
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import RegionRun
from ortlab._ir.dims import evaluate
from ortlab._ir.fragment import leaves
from ortlab._step.step import Node, Region

from .profiling import time_nodes
from .region_nodes import Ids, RegionNodes


@dataclass(eq=False)
class _Piece:
    """Nodes that autograd sees as one: a region, a PythonOp, or an operator in PyTorch."""

    forward: list[Node]
    result: Ids
    feeders: Sequence[Sequence["_Piece"]]  # for each operand
    # From the nodes that give the result's gradient: its own nodes, and those that give each operand's.
    backward: Callable[[Ids], tuple[list[Node], Sequence[Ids]]] | None
    seeds: list[str] = field(default_factory=list)


def _joined(feeders: Iterable[Sequence[_Piece]]) -> list[_Piece]:
    return list(dict.fromkeys(piece for pieces in feeders for piece in pieces))


def _ids(pieces: Sequence[_Piece]) -> Ids:
    return tuple(dict.fromkeys(name for piece in pieces for name in piece.result))


def _single(node: Node, feeders: Sequence[Sequence[_Piece]], differentiable: bool) -> _Piece:
    node = replace(node, inputs=_ids(_joined(feeders)))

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
        self._outputs: dict[int, list[Sequence[_Piece]]] = {}  # by event; a lone call has one entry for all its outputs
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

    def _made_at(self, port: Port | int | None) -> Sequence[_Piece]:
        if not isinstance(port, tuple):
            return ()
        outputs = self._outputs[port[0]]
        return outputs[min(port[1], len(outputs) - 1)]

    def _lone_call(self, index: int, event: PythonOpCall | LooseOp) -> None:
        feeders = list(map(self._made_at, event.inputs))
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
        self._outputs[index] = [
            _joined(feeders) if is_view else self._add(_single(node, feeders, event.differentiable))
        ]

    def _graph_call(self, index: int, call: GraphCall) -> None:
        made: dict[Value, Sequence[_Piece]] = {value: self._made_at(port) for value, port in call.sources.items()}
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
                made[step.result] = _joined(feeders)
        returned = [leaves(output, Value) for output in call.program.outputs or ()]
        self._outputs[index] = [_joined(made.get(value, ()) for value in values) for values in returned]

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
        return _joined(feeders)

    def _region(
        self, where: tuple[int, int], call: GraphCall, site: Site, run: RegionRun, feeders: Any
    ) -> list[_Piece]:
        variant, use = run.variant, self._uses.get(where)
        assert variant is not None
        self.ort_operators += site.operators - sum(bool(node.handover) for node in variant.flow.forward)
        rebuilt: Rebuilt = self._selection.get(use, NOTHING) if use else NOTHING
        sizes = tuple(call.sizes[symbol] for symbol in site.fragment.symbols)
        view = RegionNodes(f"region {len(self.regions) + 1}", variant, self._cut(variant, rebuilt), site, call, run)
        if self._timed:
            view.times = self._time(variant, rebuilt, sizes, call.fast, view.skips_in_backward)
        if use:
            view.held = {name: self._held.get((use, name), 0) for name in use.stash(rebuilt)}
        self.regions[view.id] = view.region()
        forward, result = view.forward(dict(zip(variant.flow.inputs, map(_ids, feeders), strict=True)))
        return self._add(_Piece(forward, result, feeders, view.backward if run.differentiable else None))


def _operator(name: str, call: GraphCall, op: Op) -> Node:
    def shapes(values: Sequence[Value]) -> tuple[Any, ...]:
        return tuple(value.meta.info(call.bindings) for value in values if value.meta)

    module = call.scope.path(op.origin.modules[-1][0])
    node = Node(name, op.name, "forward", "torch", module, op.reason, source=op.origin.source, is_counted=op.is_counted)
    return replace(
        node, input_shapes=shapes(op.operands), shapes=shapes([op.result]), flops=evaluate(op.flops, call.bindings)
    )
