"""The sessions of a variant for one choice of stash."""

import math
from collections.abc import Sequence

import torch

from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.staging import stages
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._ir.dims import Bindings
from ortlab._ir.graph import Graph

from .measuring import NodeValues
from .pipeline import Pipeline
from .replay import plan_replay
from .rereading import Rereading
from .saving import saves_result
from .skipper import RowCounts, Skipper
from .variant import Sized, Variant


class Doubted(Exception):
    """The input holds values on which an ORT kernel is known to differ from PyTorch's."""


class Runner:
    """Runs a variant's forward and backward passes. The variant keeps one for each stash and number of threads."""

    def __init__(self, variant: Variant, rebuilt: Rebuilt, sized: Sized, profile_folder: str | None = None) -> None:
        """It runs at any sizes; `sized` only guides where backward is split."""
        joint, flow = variant.joint, variant.flow
        self.fragment, self.receivers, self.updated = variant.fragment, joint.receivers, joint.updated
        self.halves = flow.cut(rebuilt)
        shared = {*flow.inputs, self.halves.forward.outputs[0]}

        def pipeline(
            phase: str, graph: Graph, releasable: Sequence[str] = (), live: Bindings | None = None
        ) -> Pipeline:
            graph = variant.as_run(graph, sized.bindings, live or {})
            costs = Costs(graph, {**sized.bindings, **(live or {})})
            prefix = profile_folder and f"{profile_folder}/{phase}"
            return Pipeline(graph, stages(graph, costs, releasable), variant.threads, bool(rebuilt), prefix)

        self.skipper: Skipper | None = None
        self.pipelines = {"forward": pipeline("forward", self.halves.forward)}
        if self.receivers:
            own = [name for name in self.halves.backward.inputs[:-1] if name not in shared]
            self.pipelines["backward"] = pipeline("backward", self.halves.backward, own)
            if skipping := variant.skipping(self.halves):
                self.pipelines["skipping"] = pipeline("skipping", skipping.graph, own, skipping.totals(sized.bindings))
                self.skipper = Skipper(skipping, self.pipelines["skipping"])
        available = [*flow.inputs, *self.halves.forward.outputs]
        self._stash = [available.index(name) for name in self.halves.stash]
        # The user may overwrite a result unless PyTorch would have saved it too.
        self._copies_result = len(flow.inputs) in self._stash and not saves_result(variant.fragment)
        self._doubts = slice(1 + len(joint.updated), len(joint.forward_outputs))
        self.replay = plan_replay(variant.fragment, flow, self.halves.stash, variant.resident)
        self.rereading = Rereading(variant, self.halves, rebuilt, self.replay.linked)

    def forward(
        self, inputs: Sequence[torch.Tensor], sized: Sized, trusting: bool = False, values: NodeValues | None = None
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The result and the stash. Running statistics are updated in place."""
        outputs = self.pipelines["forward"].run(list(inputs), sized.table, values)
        if not trusting and not all(map(math.isfinite, outputs[self._doubts])):
            raise Doubted
        for at, new in zip(self.updated, outputs[1:], strict=False):
            inputs[at].data.copy_(new.view_as(inputs[at]))  # like PyTorch, without a new version
        available = [*inputs, *outputs]
        result = outputs[0].clone() if self._copies_result else outputs[0]
        return _shaped(result, sized.result_shape), [available[at] for at in self._stash]

    def backward(
        self,
        stash: list[torch.Tensor],
        grad: torch.Tensor,
        sized: Sized,
        counts: RowCounts | None = None,
        values: NodeValues | None = None,
    ) -> list[torch.Tensor | None]:
        """One entry for each input. Empties `stash`, so that its parts are freed as they are spent.

        Given `counts`, it skips the rows that are zero, and puts there how many were left.
        """
        stash[len(self.halves.backward.inputs) - 1 :] = [grad]
        if self.skipper and counts is not None:
            results = self.skipper.run(stash, sized, counts, values)
        else:
            results = self.pipelines["backward"].run(stash, sized.table, values)
        gradients: list[torch.Tensor | None] = [None] * len(sized.input_shapes)
        for at, gradient in zip(self.receivers, results, strict=True):
            gradients[at] = _shaped(gradient, sized.input_shapes[at])
        return gradients


def _shaped(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Detached, since autograd forbids in-place changes to a view that a Function returns."""
    return tensor if tensor.shape == shape else tensor.view(shape).detach()
