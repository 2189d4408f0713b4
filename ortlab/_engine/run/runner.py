"""The sessions of a variant for one choice of stash, and the nodes that PyTorch runs between them."""

import contextlib
import math
import time
from collections.abc import Sequence
from functools import cached_property, partial

import torch

from ortlab._engine.op_log import NodeValues, values_of
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.staging import Stage, stages
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.stopwatch import count_memory
from ortlab._ir.dims import Bindings
from ortlab._ir.graph import SIZES, Graph, Node

from .double_backward import Replay
from .node_values import MeasuringSession, users_values
from .rows import RowCounts, Rows, RowSkipper
from .saved_tensors import InputGuard, saves_result
from .variant import Sized, Variant


class Pipeline:
    """The stages of one pass of one runner. Each value is let go after the last stage that reads it."""

    def __init__(
        self, variant: Variant, graph: Graph, stages: Sequence[Stage], is_frugal: bool, profile: str | None
    ) -> None:
        """With `is_frugal`, what PyTorch's nodes allocated goes back to the system after each run, at some cost."""
        self._provider = variant.provider
        self._device = variant.fragment.device
        self._open = partial(self._provider.open, device=self._device, threads=variant.threads)
        self._trims = is_frugal and any(isinstance(each, Node) for each in stages)
        self._graph = graph
        self._stages = stages
        graphs = ((at, each) for at, each in enumerate(stages) if isinstance(each, Graph))
        self.sessions = {at: self._open(each, profile_prefix=profile and f"{profile}{at}") for at, each in graphs}
        self._results = variant.joint.slots[len(variant.fragment.inputs) :]
        self._measuring: dict[tuple[int, bool], MeasuringSession] = {}  # by stage and brevity, once they are needed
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
        at_hand = dict(zip(self._graph.inputs, tensors, strict=True))
        tensors.clear()
        for at, (stage, spent) in enumerate(zip(self._stages, self._spent, strict=True)):
            operands = [at_hand[name] for name in stage.inputs if name != SIZES]
            at_hand.update(zip(stage.outputs, self._run_stage(at, operands, sizes, values), strict=True))
            del operands
            for name in spent:
                del at_hand[name]
        if self._trims:
            self._provider.trim_heap()
        return [at_hand[name] for name in self._graph.outputs]

    @cached_property
    def _measured(self) -> set[str]:
        return users_values(self._graph, self._results)

    def _run_stage(
        self, at: int, operands: list[torch.Tensor], sizes: torch.Tensor, values: NodeValues | None
    ) -> list[torch.Tensor]:
        stage = self._stages[at]
        if isinstance(stage, Node):
            results = self._in_pytorch(stage, operands)
            if values is not None:
                measured = zip(stage.outputs, map(values_of, results), strict=True)
                values.update((name, found) for name, found in measured if found and name in self._measured)
            return results
        if values is None:
            return self.sessions[at].run(operands, sizes)
        if (key := (at, values.is_brief)) not in self._measuring:
            self._measuring[key] = MeasuringSession(stage, self._measured, values.is_brief, self._open)
        results = self._measuring[key].run(list(operands), sizes, values)
        return self.sessions[at].run(operands, sizes) if self._provider.fuses_nodes else results

    def _in_pytorch(self, node: Node, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        assert node.handover is not None
        start = time.perf_counter()
        device = self._device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else contextlib.nullcontext():
            results = [each.contiguous() for each in node.handover.run(*map(torch.Tensor.contiguous, operands))]
        self.seconds[node.name] = time.perf_counter() - start
        return results


class NotFinite(Exception):
    """The input holds values on which an ORT kernel is known to differ from PyTorch's."""


class Runner:
    """Runs a variant's forward and backward passes. Its region keeps one for each stash and number of threads."""

    def __init__(self, variant: Variant, rebuilt: Rebuilt, sized: Sized, profile_folder: str | None = None) -> None:
        """It runs at any sizes; `sized` only guides where backward is split."""
        joint, flow = variant.joint, variant.flow
        self.fragment = variant.fragment
        self.receivers = joint.receivers
        self.updated = joint.updated
        self.halves = flow.cut(rebuilt)

        def pipeline(phase: str, graph: Graph, live: Bindings) -> Pipeline:
            graph = variant.as_run(graph, sized.bindings, live)
            releasable = () if phase == "forward" else self.halves.releasable
            parts = stages(graph, Costs(graph, {**sized.bindings, **live}), releasable)
            return Pipeline(variant, graph, parts, bool(rebuilt), profile_folder and f"{profile_folder}/{phase}")

        self.skipper: RowSkipper | None = None
        self.pipelines = {"forward": pipeline("forward", self.halves.forward, {})}
        if self.receivers:
            self.pipelines["backward"] = pipeline("backward", self.halves.backward, {})
            if skipping := variant.skipping(self.halves):
                self.pipelines["skipping"] = pipeline("skipping", skipping.graph, skipping.totals(sized.bindings))
                self.skipper = RowSkipper(skipping)
        available = [*flow.inputs, *self.halves.forward.outputs]
        self._stash = [available.index(name) for name in self.halves.stash]
        # The user may overwrite a result unless PyTorch would have saved it too.
        self._copies_result = len(flow.inputs) in self._stash and not saves_result(variant.fragment)
        self._runtime_checks = slice(1 + len(joint.updated), len(joint.forward_outputs))
        self.replay = Replay(variant.fragment, flow, self.halves.stash, variant.resident)
        needed = set(variant.wanted).difference(self.replay.linked)
        self.guard = InputGuard(variant.fragment, flow, self.halves, variant.resident, needed)

    def rest(self) -> None:
        """After a check, which has run both backward passes. A loop seldom needs both."""
        if self.skipper:
            for session in *self.pipelines["backward"].sessions.values(), *self.pipelines["skipping"].sessions.values():
                session.rest()

    def forward(
        self, inputs: Sequence[torch.Tensor], sized: Sized, trusting: bool = False, values: NodeValues | None = None
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The result and the stash. Running statistics are updated in place."""
        outputs = self.pipelines["forward"].run(list(inputs), sized.table, values)
        if not trusting and not all(map(math.isfinite, outputs[self._runtime_checks])):
            raise NotFinite
        for at, new in zip(self.updated, outputs[1:], strict=False):
            inputs[at].data.copy_(new.view_as(inputs[at]))  # like PyTorch, without a new version
        available = [*inputs, *outputs]
        result = outputs[0].clone() if self._copies_result else outputs[0]
        count_memory((result, outputs))
        return _shaped(result, sized.result_shape), [available[at] for at in self._stash]

    def backward(
        self,
        stash: list[torch.Tensor],
        grad: torch.Tensor,
        sized: Sized,
        counts: RowCounts | None = None,
        values: NodeValues | None = None,
        foreseen: Rows | None = None,
    ) -> list[torch.Tensor | None]:
        """One entry for each input. Empties `stash`, so that its parts are freed as they are spent.

        Given `counts`, it skips the rows that are zero, and puts there how many were left.
        """
        stash[len(self.halves.backward.inputs) - 1 :] = [grad]
        if self.skipper and counts is not None and self.skipper.skipping.is_given_rows:
            stash[:0] = rows = (foreseen or self.skipper.rows_in(grad, sized)).to(grad.device)
            counts[self.skipper.skipping.sets[0].count] = len(rows.indices)
            results = self.pipelines["skipping"].run(stash, sized.table, values)
        elif self.skipper and counts is not None:
            results = self.pipelines["skipping"].run(stash, sized.table, values)
            counts.update({live.count: int(results.pop()) for live in reversed(self.skipper.skipping.sets)})
        else:
            results = self.pipelines["backward"].run(stash, sized.table, values)
        count_memory(results)
        gradients: list[torch.Tensor | None] = [None] * len(sized.input_shapes)
        for at, gradient in zip(self.receivers, results, strict=True):
            gradients[at] = _shaped(gradient, sized.input_shapes[at])
        return gradients


def _shaped(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Detached, since autograd forbids in-place changes to a view that a Function returns."""
    return tensor if tensor.shape == shape else tensor.view(shape).detach()
