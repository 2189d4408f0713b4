"""A step that can be looked at later, whatever its models do in the meantime."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ortlab._base.nested import Inputs, tensors_in
from ortlab._engine.checkpoints import table as in_pytorch
from ortlab._engine.checkpoints.code import plain_code
from ortlab._engine.checkpoints.nearest import nearest_checkpoints
from ortlab._engine.describe.checkpointing import CheckpointedCalls
from ortlab._engine.describe.describing import describe_step
from ortlab._engine.describe.facts import StepPart
from ortlab._engine.describe.forward import UsesByRun
from ortlab._engine.recompute.choosing import choose
from ortlab._engine.recompute.spec import peak_limit_of
from ortlab._engine.recompute.table import list_plans, summarize, trace_curve
from ortlab._engine.recompute.uses import Selection, Use
from ortlab._engine.run.choices import uses_of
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
        spec = self._ordinary(spec)
        uses, selection = self._choose(spec)
        step = self._describe(uses, selection if spec else None, self._in_pytorch(spec), timed)
        return replace(step, recompute=spec) if spec else step

    def plans(self, spec: Spec | None = None) -> PlanTable:
        """Without `spec`, each model has the one that it ran under."""
        ordinary = self._ordinary(spec)
        (by_run, selection), checkpointed = self._choose(ordinary), self._in_pytorch(ordinary)
        step = self._describe(by_run, selection, checkpointed, timed=False)
        shown = spec or step.recompute
        if checkpointed and all(model.stays_in_pytorch for _, model in self.parts if model.options):
            table = _table_in_pytorch(shown, max(checkpointed, key=lambda each: each.savings.sizes.nbytes.sum()))
        else:
            uses = list(by_run.values())
            trees = [model.tree for _, model in self.parts if model.tree and not model.name]
            code = plain_code(nearest_checkpoints(ordinary or shown, selection, trees[0]), trees[0]) if trees else ""
            rows = list_plans(uses, selection, _batch_and_length(self.inputs[:1]))
            table = PlanTable(
                rows, summarize(shown, uses, selection, 0), lambda: trace_curve(uses), bool(self.parts), code
            )
        out_of_reach = max(step.stashed_bytes - table.summary.stash_bytes, 0)
        table.summary = replace(table.summary, out_of_reach_bytes=out_of_reach)
        return table

    def _ordinary(self, spec: Spec | None) -> Spec | None:
        """Only a rehearsal of the model can meet a peak, so here it stands for the spec that the step ran under."""
        return None if spec is None or peak_limit_of(spec) else spec

    def _describe(
        self, uses: UsesByRun, selection: Selection | None, checkpointed: list[CheckpointedCalls], timed: bool
    ) -> Step:
        return describe_step(self.parts, uses, selection, checkpointed, timed=timed, is_recorded=self.is_recorded)

    def _in_pytorch(self, spec: Spec | None) -> list[CheckpointedCalls]:
        groups: dict[str, list[StepPart]] = {}
        for part in self.parts:
            if part.model.options and part.model.stays_in_pytorch:
                groups.setdefault(part.model.name, []).append(part)
        return [CheckpointedCalls(own[0].model, [part.recording for part in own], spec) for own in groups.values()]

    def _choose(self, spec: Spec | None) -> tuple[UsesByRun, Selection]:
        """Each model solves its spec by itself, and for each backward pass that ends a step of its own."""
        uses: dict[Any, Use] = {}
        groups: dict[tuple[str, Spec, tuple[int, ...]], list[Use]] = {}
        for recording, model in self.parts:
            if model.options:
                own = uses_of(recording)
                uses |= own
                own_spec = "off" if model.stays_in_pytorch else spec or recording.choices.spec
                last_pass = tuple(recording.passes[-1:]) if self.is_recorded else ()
                groups.setdefault((model.name, own_spec, last_pass), []).extend(own.values())
        selection = {}
        for (name, own_spec, _), own_uses in groups.items():
            selection.update(choose(own_spec, own_uses))
            if name:  # in a record, each path starts with its model's name
                for use in own_uses:
                    use.classes = {f"{name}.{path}": kind for path, kind in use.classes.items() if path}
                    use.modules = tuple(".".join(filter(None, (name, path))) for path in use.modules)
        return uses, selection


def _table_in_pytorch(spec: Spec, calls: CheckpointedCalls) -> PlanTable:
    savings, checkpoints, tree = calls.savings, calls.checkpoints, calls.model.tree
    assert tree is not None
    rows, summary = in_pytorch.list_plans(savings, checkpoints), in_pytorch.summarize(spec, savings, checkpoints)
    return PlanTable(rows, summary, lambda: in_pytorch.trace_curve(savings), True, plain_code(checkpoints, tree))


def _batch_and_length(inputs: Any) -> dict[str, int]:
    """The first axis of the first input and, for tokens or a sequence of vectors, its second."""
    first = next((each for each in tensors_in(inputs) if each.dim()), None)
    if first is None:
        return {}
    sizes = {"batch": first.shape[0]}
    is_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    if is_sequence and first.shape[1] > 1:
        sizes["length"] = first.shape[1]
    return sizes
