"""The public functions that look at a wrapped model's last step, and the one that changes its stash."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ortlab._base.errors import OrtlabError
from ortlab._capture.state import state_of
from ortlab._engine import providers
from ortlab._engine.describe.facts import ModelFacts, StepPart
from ortlab._engine.recompute.spec import Peak, parse_spec
from ortlab._engine.steps import Steps
from ortlab._step.plans import Spec
from ortlab._step.step import Step

from .held_step import HeldStep
from .notebook.kernel import name_of
from .views.plans import PlanTable
from .views.report import Report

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
