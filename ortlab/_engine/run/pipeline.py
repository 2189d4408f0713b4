"""Runs a graph that is cut into stages: sessions, and between them the nodes that are handed to PyTorch."""

import time
from collections.abc import Sequence

import torch

from ortlab._engine.op_log import values_of
from ortlab._engine.recompute.staging import Stage
from ortlab._ir.graph import SIZES, Graph, Node

from . import memory
from .measuring import MeasuringSession, NodeValues
from .session import Session


class Pipeline:
    """The stages of one pass of one runner. Each value is let go after the last stage that reads it."""

    def __init__(
        self, graph: Graph, stages: Sequence[Stage], threads: int, is_frugal: bool, profile_prefix: str | None
    ) -> None:
        """With `is_frugal`, what PyTorch's nodes allocated goes back to the system after each run, at some cost."""
        self._trims = is_frugal and any(isinstance(each, Node) for each in stages)
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._stages = [
            each if isinstance(each, Node) else Session(each, threads, profile_prefix and f"{profile_prefix}{at}")
            for at, each in enumerate(stages)
        ]
        self._graphs, self._threads = stages, threads
        self._measuring: dict[int, MeasuringSession] = {}  # by stage, once values were asked for
        self.sessions = [each for each in self._stages if isinstance(each, Session)]
        self.seconds: dict[str, float] = {}  # of each node in PyTorch, when it last ran
        self._is_whole = len(stages) == 1 and stages[0] is graph
        last_use = {name: at for at, stage in enumerate(stages) for name in stage.inputs}
        self._spent = [
            [name for name, last in last_use.items() if last == at and name not in graph.outputs]
            for at in range(len(stages))
        ]

    def run(
        self, tensors: list[torch.Tensor], sizes: torch.Tensor, values: NodeValues | None = None
    ) -> list[torch.Tensor]:
        """May empty `tensors`, so that they are freed as they are spent. Given `values`, it measures each node."""
        if self._is_whole:
            return self._run_stage(0, tensors, sizes, values)
        at_hand = dict(zip(self._inputs, tensors, strict=True))
        tensors.clear()
        for at, (stage, spent) in enumerate(zip(self._stages, self._spent, strict=True)):
            operands = [at_hand[name] for name in stage.inputs if name != SIZES]
            at_hand.update(zip(stage.outputs, self._run_stage(at, operands, sizes, values), strict=True))
            del operands
            for name in spent:
                del at_hand[name]
        if self._trims:
            memory.trim_heap()
        return [at_hand[name] for name in self._outputs]

    def _run_stage(
        self, at: int, operands: list[torch.Tensor], sizes: torch.Tensor, values: NodeValues | None
    ) -> list[torch.Tensor]:
        stage, graph = self._stages[at], self._graphs[at]
        if isinstance(stage, Node):
            results = self._in_pytorch(stage, operands)
            if values is not None:
                measured = zip(stage.outputs, map(values_of, results), strict=True)
                values.update((name, found) for name, found in measured if found)
            return results
        if values is None:
            return stage.run(operands, sizes)
        assert isinstance(graph, Graph)
        if at not in self._measuring:
            self._measuring[at] = MeasuringSession(graph, self._threads)
        return self._measuring[at].run(operands, sizes, values)

    def _in_pytorch(self, node: Node, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        assert node.handover is not None
        start = time.perf_counter()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = [each.contiguous() for each in node.handover.run(*(each.contiguous() for each in operands))]
        self.seconds[node.name] = time.perf_counter() - start
        return results
