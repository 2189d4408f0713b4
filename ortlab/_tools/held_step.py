"""A step that can be looked at later, whatever its models do in the meantime."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ortlab._capture.state import Inputs
from ortlab._engine.describe.describing import describe_step
from ortlab._engine.describe.facts import StepPart
from ortlab._engine.describe.forward import UsesByRun
from ortlab._engine.recompute.choosing import choose
from ortlab._engine.recompute.table import list_plans, summarize, trace_curve
from ortlab._engine.recompute.uses import Selection, Use
from ortlab._engine.run.choices import uses_of
from ortlab._ir.fragment import leaves
from ortlab._step.plans import Spec
from ortlab._step.step import Step

from .views.plans import PlanTable


class HeldStep:
    """The recordings of one step. It keeps no model alive, and no tensor but `inputs`."""

    is_recorded = False

    def __init__(
        self, parts: Sequence[StepPart], inputs: Sequence[Inputs] = (), transitions: Sequence[str] = ()
    ) -> None:
        self._parts = parts
        self.inputs = inputs  # of each call of one wrapper
        self.transitions = transitions

    @property
    def parts(self) -> Sequence[StepPart]:
        return self._parts

    @property
    def is_fast(self) -> bool:
        return any(part.model.options and part.model.options.fast for part in self.parts)

    def describe(self, spec: Spec | None = None, timed: bool = False) -> Step:
        """As it ran or, with `spec`, as it would under that."""
        uses, selection = self._choose(spec)
        step = describe_step(self.parts, uses, selection if spec else None, timed=timed, is_recorded=self.is_recorded)
        return replace(step, recompute=spec) if spec else step

    def plans(self, spec: Spec | None = None) -> PlanTable:
        """Without `spec`, each model has the one that it ran under."""
        by_run, selection = self._choose(spec)
        step = describe_step(self.parts, by_run, selection, timed=False, is_recorded=self.is_recorded)
        uses = list(by_run.values())
        summary = summarize(spec or step.recompute, uses, selection, 0)
        summary = replace(summary, out_of_reach_bytes=max(step.stashed_bytes - summary.stash_bytes, 0))
        rows = list_plans(uses, selection, _batch_and_length(self.inputs[:1]))
        return PlanTable(rows, summary, lambda: trace_curve(uses), was_called=bool(self.parts))

    def _choose(self, spec: Spec | None) -> tuple[UsesByRun, Selection]:
        """Each model solves its spec by itself, and for each backward pass that ends a step of its own."""
        uses: dict[Any, Use] = {}
        groups: dict[tuple[str, Spec, tuple[int, ...]], list[Use]] = {}
        for recording, model in self.parts:
            if model.options:
                own = uses_of(recording)
                uses |= own
                key = (
                    model.name,
                    spec or recording.choices.spec,
                    tuple(recording.passes[-1:]) if self.is_recorded else (),
                )
                groups.setdefault(key, []).extend(own.values())
        selection = {use: rebuilt for key, own in groups.items() for use, rebuilt in choose(key[1], own).items()}
        for (name, *_), own_uses in groups.items():
            for use in own_uses if name else ():
                use.modules = tuple(".".join(filter(None, (name, path))) for path in use.modules)
        return uses, selection


def _batch_and_length(inputs: Any) -> dict[str, int]:
    """The first axis of the first input and, for tokens or a sequence of vectors, its second."""
    first = next((each for each in leaves(inputs, torch.Tensor) if each.dim()), None)
    if first is None:
        return {}
    is_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    named = zip(("batch", "length"), first.shape[: 1 + is_sequence], strict=False)
    return {name: size for name, size in named if size > 1 or name == "batch"}
