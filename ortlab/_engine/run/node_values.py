"""Adds to a graph the nodes that sum up its values, so that no tensor has to leave ORT to be looked at."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ortlab._engine.gradient.joint import SEED
from ortlab._engine.op_log import NodeValues
from ortlab._engine.providers.session import Session
from ortlab._ir.builder import NUMPY_TYPES
from ortlab._ir.dims import numel
from ortlab._ir.graph import RESHAPES, Graph, Node, Place, Type
from ortlab._ir.inference import ONNX_TYPES
from ortlab._step.values import Values

_SUMS = 7  # for each tensor, as `Values.from_sums` takes them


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
        self._graph = replace(graph, nodes=[], types=dict(graph.types), constants=dict(graph.constants))
        self._names: list[str] = []  # of the measured tensors
        self._reshapes = [node for node in graph.nodes if node.op in RESHAPES and node.outputs[0] in wanted]
        sums = []
        for node in graph.nodes:
            self._graph.nodes.append(node)
            for name in () if node.op in RESHAPES else filter(wanted.__contains__, node.outputs):
                self._names.append(name)
                # Right after the node, so that its output is freed as early as ever.
                sums += self._sum_squares(name) if is_brief and graph.types[name].shape else self._sum_up(name)
        table = [self._add("Concat", sums, torch.float64, len(sums), axis=0)] if sums else []
        self._session = open_session(replace(self._graph, outputs=[*graph.outputs, *table]))

    def run(self, tensors: list[torch.Tensor], sizes: torch.Tensor, values: NodeValues) -> list[torch.Tensor]:
        results = self._session.run(tensors, sizes)
        rows = results.pop().view(-1, _SUMS).tolist() if self._names else []
        values.update((name, Values.from_sums(*row)) for name, row in zip(self._names, rows, strict=True) if row[0])
        values.update((node.outputs[0], values[node.inputs[0]]) for node in self._reshapes if node.inputs[0] in values)
        return results

    def _add(self, op: str, inputs: list[str], dtype: torch.dtype, length: Any, **attributes: Any) -> str:
        name = f"measure_{len(self._graph.nodes)}"
        self._graph.types[name] = Type(dtype, length if isinstance(length, tuple) else (length,))
        self._graph.nodes.append(Node(name, op, tuple(inputs), (name,), attributes, "", Place()))
        return name

    def _constant(self, value: float, dtype: torch.dtype) -> str:
        name = f"measure_constant_{value}_{dtype}"
        self._graph.types[name] = Type(dtype, (1,))
        self._graph.constants[name] = np.array([value], NUMPY_TYPES[dtype])
        return name

    def _cast(self, name: str, dtype: torch.dtype) -> str:
        kind = self._graph.types[name]
        return name if kind.dtype == dtype else self._add("Cast", [name], dtype, kind.shape, to=ONNX_TYPES[dtype])

    def _sum_squares(self, name: str) -> list[str]:
        """Enough for an RMS, in one pass. Each row is summed by itself, since a long sum in float32 loses digits."""
        shape = self._graph.types[name].shape
        wide = torch.float64
        last = self._constant(-1, torch.int64)
        rows = self._add("ReduceSumSquare", [self._cast(name, torch.float32), last], torch.float32, (*shape[:-1], 1))
        rows = self._cast(self._add("Reshape", [rows, last], torch.float32, numel(shape[:-1])), wide)
        size = self._add("ReduceProd", [self._add("Shape", [name], torch.int64, len(shape))], torch.int64, 1)
        count = self._cast(size, wide)
        return [count, count, *[self._constant(0.0, wide)] * 4, self._add("ReduceSum", [rows], wide, 1)]

    def _sum_up(self, name: str) -> list[str]:
        kind = self._graph.types[name]
        wide = torch.float64
        dtype = wide if kind.dtype == wide else torch.float32
        length = numel(kind.shape)
        entries = self._cast(self._add("Reshape", [name, self._constant(-1, torch.int64)], kind.dtype, length), dtype)
        plus, minus, zero = (self._constant(value, dtype) for value in (math.inf, -math.inf, 0.0))
        is_finite = self._add("Less", [self._add("Abs", [entries], dtype, length), plus], torch.bool, length)

        def count(mask: str) -> str:
            return self._add("ReduceSum", [self._cast(mask, wide)], wide, 1)

        def finite_or(filler: str) -> str:
            return self._add("Where", [is_finite, entries, filler], dtype, length)

        return [
            self._cast(self._add("Shape", [entries], torch.int64, 1), wide),
            count(is_finite),
            *(count(self._add("Equal", [entries, each], torch.bool, length)) for each in (plus, minus)),
            self._cast(self._add("ReduceMin", [finite_or(plus)], dtype, 1), wide),
            self._cast(self._add("ReduceMax", [finite_or(minus)], dtype, 1), wide),
            self._add("ReduceSumSquare", [self._cast(finite_or(zero), wide)], wide, 1),
        ]
