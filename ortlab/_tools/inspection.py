"""Holds a step so that it can be looked at later, and has the public functions that look at it or change its stash."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ortlab._base.errors import OrtlabError
from ortlab._base.lists import grouped
from ortlab._base.nested import Inputs, tensors_in
from ortlab._capture.state import state_of
from ortlab._engine import providers
from ortlab._engine.describe.checkpointing import CheckpointedCalls
from ortlab._engine.describe.facts import ModelFacts, StepPart
from ortlab._engine.describe.whole_step import describe_step
from ortlab._engine.recompute.checkpoint_code import nearest_checkpoints, plain_code
from ortlab._engine.recompute.checkpoint_solver import CheckpointSolver
from ortlab._engine.recompute.past_calls import UsesByRun, uses_of
from ortlab._engine.recompute.region_solver import RegionSolver
from ortlab._engine.recompute.solver import Solver
from ortlab._engine.recompute.spec import OFF, Peak, RecomputeSpec, parse_spec
from ortlab._engine.recompute.uses import Selection, Use
from ortlab._engine.steps import Steps
from ortlab._step.plans import Spec, StashSummary
from ortlab._step.step import Step
from ortlab._step.times import Times

from .notebook.kernel import name_of
from .views.plans import PlanTable
from .views.report import Report


class HeldStep:
    """The logs of one step. It keeps no model alive, and no tensor but `inputs`."""

    def __init__(
        self,
        parts: Sequence[StepPart],
        inputs: Sequence[Inputs] = (),
        transitions: Sequence[str] = (),
        is_recorded: bool = False,
    ) -> None:
        self.is_recorded = is_recorded  # as a whole block, with all its models, and not as one wrapper's last step
        self._parts = parts
        self.inputs = inputs  # of each call of one wrapper
        self.transitions = transitions
        self._times: Times | None = None  # of a timed record

    @property
    def parts(self) -> Sequence[StepPart]:
        return self._parts

    def describe(self, spec: RecomputeSpec | None = None, timed: bool = False) -> Step:
        """As it ran or, with `spec`, as it would under that."""
        spec = _unless_peak(spec)
        uses, selection = self._choose(spec or OFF)  # what it ran under need not be solved again
        times = self._times if timed and spec is None else None
        chosen = selection if spec else None
        step = describe_step(self.parts, uses, chosen, self._in_pytorch(spec), self.is_recorded, timed, times)
        return replace(step, recompute=spec or step.recompute)

    def plans(self, spec: RecomputeSpec | None = None, variable: str = "model") -> PlanTable:
        """Without `spec`, each model has the one that it ran under. The table's code calls the model `variable`."""
        ordinary = _unless_peak(spec)
        uses, selection = self._choose(ordinary)
        checkpointed = self._in_pytorch(ordinary)
        step = describe_step(self.parts, uses, selection, checkpointed, self.is_recorded)
        if checkpointed and all(model.stays_in_pytorch for _, model in self.parts if model.options):
            calls = max(checkpointed, key=lambda each: each.savings.sizes.nbytes.sum())
            code = plain_code(calls.checkpoints, calls.savings.modules, variable)
            return self._table(spec, step, calls.solver, calls.checkpoints, code)
        tree = next((model.tree for _, model in self.parts if model.tree and not model.name), None)
        in_force = ordinary or parse_spec(step.recompute)
        code = plain_code(nearest_checkpoints(in_force, selection, tree), tree, variable) if tree else ""
        solver = RegionSolver(list(uses.values()), _batch_and_length(self.inputs[:1]))
        return self._table(spec, step, solver, selection, code)

    def _table(self, spec: RecomputeSpec | None, step: Step, solver: Solver, selection: Any, code: str) -> PlanTable:
        holders = solver.holders(selection)
        summary = StashSummary(
            spec=spec or step.recompute,
            stash_bytes=holders.total(),
            stash_bytes_off=solver.stash_bytes_off,
            extra_seconds=solver.extra_seconds(selection),
            holders=dict(holders),
            out_of_reach_bytes=max(step.stashed_bytes - holders.total(), 0),
            in_pytorch=isinstance(solver, CheckpointSolver),
        )
        rows = sorted(solver.plans(selection), key=lambda row: -row[0].saved_bytes)
        return PlanTable(rows, summary, solver.curve, bool(self.parts), code)

    def _in_pytorch(self, spec: RecomputeSpec | None) -> list[CheckpointedCalls]:
        parts = (part for part in self.parts if part.model.options and part.model.stays_in_pytorch)
        groups = grouped(parts, lambda part: part.model.name)
        return [CheckpointedCalls(own[0].model, [part.call_log for part in own], spec) for own in groups.values()]

    def _choose(self, spec: RecomputeSpec | None) -> tuple[UsesByRun, Selection]:
        """Each model solves its spec by itself, and for each backward pass that ends a step of its own."""
        uses: UsesByRun = {}
        groups: dict[tuple[str, RecomputeSpec, tuple[int, ...]], list[Use]] = {}
        for call_log, model in self.parts:
            if model.options:
                own = uses_of(call_log)
                uses |= own
                own_spec = OFF if model.stays_in_pytorch else spec or call_log.recompute.choices.spec
                last_pass = tuple(call_log.backward.passes[-1:]) if self.is_recorded else ()
                groups.setdefault((model.name, own_spec, last_pass), []).extend(own.values())
        selection: dict[Use, frozenset[str]] = {}
        for (name, own_spec, _), own_uses in groups.items():
            selection.update(RegionSolver(own_uses).choose(own_spec))
            if name:  # in a record, each path starts with its model's name
                for use in own_uses:
                    use.classes = {f"{name}.{path}": kind for path, kind in use.classes.items() if path}
                    use.modules = tuple(".".join(filter(None, (name, path))) for path in use.modules)
        return uses, selection


def _unless_peak(spec: RecomputeSpec | None) -> RecomputeSpec | None:
    """Only a rehearsal of the model can meet a peak, so here it stands for the spec that the step ran under."""
    return None if isinstance(spec, Peak) else spec


def _batch_and_length(inputs: Sequence[Inputs]) -> dict[str, int]:
    """The first axis of the first input and, for tokens or a sequence of vectors, its second."""
    first = next((each for each in tensors_in(inputs) if each.dim()), None)
    if first is None:
        return {}
    sizes = {"batch": first.shape[0]}
    is_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    if is_sequence and first.shape[1] > 1:
        sizes["length"] = first.shape[1]
    return sizes


Subject = torch.nn.Module | HeldStep  # a wrapper stands for its last step


def last_step(subject: Subject) -> HeldStep:
    """It has no parts if the wrapper was never called."""
    if isinstance(subject, HeldStep):
        return subject
    state = state_of(subject)
    calls = state.engine.steps.current()
    facts = ModelFacts.of(state.model, state.engine.options)
    inputs = [found for call in calls if (found := state.inputs.get(call.stands_for or call))]
    if not inputs and state.last_inputs:
        inputs = [state.last_inputs]
    return HeldStep([StepPart(call, facts) for call in calls], inputs, list(map(str, state.transitions)))


@contextlib.contextmanager
def keeping_last_step(wrapped: torch.nn.Module, meanwhile: HeldStep | None = None) -> Iterator[None]:
    """Calls that are made within it are forgotten at its end. Until then, the last step is none, or `meanwhile`."""
    state = state_of(wrapped)
    steps = state.engine.steps
    inputs = state.last_inputs
    state.engine.steps = Steps()
    for part in meanwhile.parts if meanwhile else ():
        state.engine.steps.add(part.call_log)
    try:
        yield
    finally:
        state.engine.steps = steps
        state.last_inputs = inputs


def recompute_of(wrapped: torch.nn.Module) -> Spec:
    return state_of(wrapped).engine.options.recompute


def describe(subject: Subject, *, recompute: Any = None, timed: bool = False) -> Step:
    """The step as it ran or, with `recompute`, as it would under that spec."""
    step = last_step(subject)
    if not step.parts and not step.is_recorded:
        raise OrtlabError("this wrapped model has not been called yet, so there is no step to show")
    return step.describe(None if recompute is None else parse_spec(recompute), timed)


def report(wrapped: Subject) -> Report:
    """Where the last step ran, and why. A step is every call that shares a backward pass, or a record.

        >>> model = ortlab.wrap(model)
        >>> model(batch).backward()
        >>> ortlab.report(model).flops_share
        0.99

    The result displays itself. It gives `operators_share` and `flops_share`, the parts of the forward pass that ORT
    ran, and `left_out`, whose entries have `op`, `module`, `source`, `reason` and `count`.
    """
    held = last_step(wrapped)
    step = held.describe()
    return Report(replace(step, model=step.model or type(wrapped).__name__), held.transitions)


def plans(wrapped: Subject) -> PlanTable:
    """What recompute could save on the last step: a list of plans that displays itself.

        >>> [plan.name for plan in ortlab.plans(model) if plan.saved_bytes > 10_000_000]
        ['FusedMatMul+Add+Softmax+', 'Gelu+', 'Gemm+']

    Its `summary` has the true stash under the current spec, its `curve` the cheapest time for each size of stash, and
    its `code` the choice as plain PyTorch. `save(path)` writes the enabled plans as an ORTModule plan file.
    """
    if isinstance(wrapped, HeldStep):
        return wrapped.plans()
    table = last_step(wrapped).plans(state_of(wrapped).engine.recompute.spec, name_of(wrapped) or "model")
    table.summary = replace(table.summary, spec=recompute_of(wrapped))
    return table


def set_recompute(wrapped: torch.nn.Module, spec: Any) -> PlanTable:
    """Trades time for activation memory, from the next call on, and returns the plan table.

        >>> ortlab.set_recompute(model, "50%")
        >>> ortlab.set_recompute(model, ["Gelu+", "blocks.*.attention"])

    `spec` is "off", "cheap", "layers", a budget for the stash ("50%", "300MB") or for the whole step ("peak:4GB"), a
    list of plan names and module patterns, or the path of an ORTModule plan file. A bad spec, or a budget that cannot
    be met, raises and changes nothing. In a model that stays in PyTorch, its own checkpointing carries the spec out.
    """
    if isinstance(wrapped, HeldStep):
        raise TypeError("a record cannot be changed; give the spec to one of its wrapped models")
    state = state_of(wrapped)
    spec = parse_spec(spec)
    if state.peaks and state.last_inputs and isinstance(spec, Peak):
        state.peaks.set(spec, state.last_inputs)
    else:
        state.engine.set_recompute(spec)
    providers.release_memory()
    return plans(wrapped)
