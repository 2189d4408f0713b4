"""Adds to a graph the nodes that sum up its values, so that no tensor has to leave ORT to be looked at."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from ortlab._engine.gradient.joint import SEED
from ortlab._engine.op_log import NodeValues
from ortlab._engine.providers.session import Session
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import numel
from ortlab._ir.graph import RESHAPES, Graph
from ortlab._step.step import Values

_SUMS = 7  # for each tensor, as `Values.from_sums` takes them
_WIDE = torch.float64


def users_values(graph: Graph, results: Collection[str]) -> set[str]:
    """The values of one pass that the user's program has too: what one of its operators hands to another.

    `results` are those of its operators. The rest are steps within our formulas, which may overflow on purpose.
    """
    floats = {name for name, kind in graph.types.items() if kind.dtype.is_floating_point and not kind.is_list}
    if SEED in graph.inputs:
        candidates = {SEED}  # the gradients
        for node in graph.nodes:
            if candidates.intersection(node.inputs):
                candidates.update(floats.intersection(node.outputs))
        found = set(graph.outputs)
    else:
        candidates = floats
        found = {graph.outputs[0], *results}
    producers = graph.producers()
    for node in reversed(graph.nodes):
        is_same = node.op in RESHAPES and node.outputs[0] in found
        found.update(
            n for n in node.inputs if n in producers and (is_same or producers[n].place.call != node.place.call)
        )
    return found & candidates


class MeasuringSession:
    """Gives what a session of the same graph gives, and the values of its nodes. A pipeline makes one on request."""

    def __init__(
        self, graph: Graph, wanted: Collection[str], is_brief: bool, open_session: Callable[[Graph], Session]
    ) -> None:
        g = Builder.resuming(replace(graph, nodes=[]))
        self._names: list[str] = []  # of the measured tensors
        self._reshapes = [node for node in graph.nodes if node.op in RESHAPES and node.outputs[0] in wanted]
        sums = []
        for node in graph.nodes:
            g.graph.nodes.append(node)
            for name in () if node.op in RESHAPES else filter(wanted.__contains__, node.outputs):
                self._names.append(name)
                # Right after the node, so that its output is freed as early as ever.
                sums += (_sum_squares if is_brief and graph.types[name].shape else _sum_up)(g.term(name))
        table = [g.concat(sums, 0).name] if sums else []
        self._session = open_session(replace(g.graph, outputs=[*graph.outputs, *table]))

    def run(self, tensors: list[torch.Tensor], sizes: torch.Tensor, values: NodeValues) -> list[torch.Tensor]:
        results = self._session.run(tensors, sizes)
        rows = results.pop().view(-1, _SUMS).tolist() if self._names else []
        values.update((name, Values.from_sums(*row)) for name, row in zip(self._names, rows, strict=True) if row[0])
        values.update((node.outputs[0], values[node.inputs[0]]) for node in self._reshapes if node.inputs[0] in values)
        return results


def _flat(x: Term) -> Term:
    """Unlike `Term.reshape`, it adds nothing to the table of sizes, which the runner has filled already."""
    return x.g.op("Reshape", x, x.g.sizes([-1]), shape=(numel(x.shape),))


def _count(x: Term) -> Term:
    return x.apply("Shape", dtype=torch.int64, shape=(x.rank,)).apply("ReduceProd", shape=(1,)).cast(_WIDE)


def _sum_squares(x: Term) -> list[Term]:
    """Enough for an RMS, in one pass. Each row is summed by itself, since a long sum in float32 loses digits."""
    rows = x.g.op("ReduceSumSquare", x.cast(torch.float32), x.g.sizes([-1]), shape=(*x.shape[:-1], 1))
    count = _count(x)
    return [count, count, *[x.g.constant([0], _WIDE)] * 4, _flat(rows).cast(_WIDE).apply("ReduceSum")]


def _sum_up(x: Term) -> list[Term]:
    entries = _flat(x).cast(torch.promote_types(x.dtype, torch.float32))
    is_finite = entries.apply("Abs") < math.inf

    def finite_or(filler: float) -> Term:
        return x.g.op("Where", is_finite, entries, x.g.lift(filler, entries.dtype))

    masks = is_finite, entries.equals(math.inf), entries.equals(-math.inf)
    return [
        _count(entries),
        *(mask.cast(_WIDE).apply("ReduceSum") for mask in masks),
        finite_or(math.inf).apply("ReduceMin").cast(_WIDE),
        finite_or(-math.inf).apply("ReduceMax").cast(_WIDE),
        finite_or(0).cast(_WIDE).apply("ReduceSumSquare", shape=(1,)),
    ]
