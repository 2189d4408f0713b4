"""The public functions that look at a wrapped model's last step, and the one that changes its stash."""

from typing import Any

import torch

from ortlab._base.errors import OrtlabError
from ortlab._capture.state import state_of
from ortlab._engine.describe.describing import Description
from ortlab._engine.fitness import misfit_of
from ortlab._engine.recompute.choosing import choose
from ortlab._engine.recompute.spec import normalize
from ortlab._engine.recompute.table import list_plans, summarize, trace_curve
from ortlab._engine.recording import PythonOpCall
from ortlab._engine.run import memory
from ortlab._engine.run.choices import uses_of
from ortlab._ir.fragment import leaves
from ortlab._step.step import Step

from .views.plans import PlanTable
from .views.report import Report


def describe(wrapped: torch.nn.Module, *, recompute: Any = None, timed: bool = False) -> Step:
    """The last step as it ran or, with `recompute`, as it would under that spec."""
    state = state_of(wrapped)
    recording = state.engine.last
    if recording is None:
        raise OrtlabError("this wrapped model has not been called yet, so there is no step to show")
    uses = uses_of(recording)
    selection = None if recompute is None else choose(normalize(recompute), list(uses.values()))
    description = Description(recording, uses, selection, timed)
    return Step(
        model=type(state.model).__name__,
        nodes=description.nodes(),
        regions=description.regions,
        modules={path: type(module).__name__ for path, module in state.model.named_modules(remove_duplicate=False)},
        training=recording.training,
        grad_enabled=recording.grad_enabled,
        gradients=state.engine.options.source,
        ort_operators=description.ort_operators,
        notes=tuple(recording.notes),
        misfit=misfit_of(state.model),
    )


def report(wrapped: torch.nn.Module) -> Report:
    """Where the last step ran, and why.

        >>> model = ortlab.wrap(model)
        >>> model(batch).backward()
        >>> ortlab.report(model).flops_share
        0.99

    The result displays itself. It gives `operators_share` and `flops_share`, the parts of the forward pass that ORT
    ran, and `left_out`, whose entries have `op`, `module`, `source`, `reason` and `count`.
    """
    state = state_of(wrapped)
    step = describe(wrapped) if state.engine.last else None
    options = state.engine.options
    spec = state.engine.last.choices.spec if state.engine.last else options.recompute
    return Report(type(state.model).__name__, step, [str(each) for each in state.transitions], spec, options.fast)


def plans(wrapped: torch.nn.Module) -> PlanTable:
    """What recompute could save on the last step: a list of plans that displays itself.

        >>> [plan.name for plan in ortlab.plans(model) if plan.saved_bytes > 10_000_000]
        ['FusedMatMul+Add+Softmax+', 'Gelu+', 'Gemm+']

    Its `summary` has the true stash under the current spec, its `curve` the cheapest time for each size of stash, and
    `save(path)` writes the enabled plans as an ORTModule plan file.
    """
    state = state_of(wrapped)
    recording, spec = state.engine.last, state.engine.options.recompute
    uses = list(uses_of(recording).values()) if recording else []
    selection = choose(spec, uses)
    saved = (
        sum(event.stashed_bytes for event in recording.events if isinstance(event, PythonOpCall)) if recording else 0
    )
    rows = list_plans(uses, selection, _batch_and_length(state.last_inputs))
    return PlanTable(
        rows, summarize(spec, uses, selection, saved), lambda: trace_curve(uses), was_called=bool(recording)
    )


def set_recompute(wrapped: torch.nn.Module, spec: Any) -> PlanTable:
    """Trades time for activation memory, from the next call on, and returns the plan table.

        >>> ortlab.set_recompute(model, "50%")
        >>> ortlab.set_recompute(model, ["Gelu+", "blocks.*.attention"])

    `spec` is "off", "cheap", "layers", a budget ("50%", "300MB"), a list of plan names and module patterns, or the
    path of an ORTModule plan file. A bad spec, or a budget that cannot be met, raises and changes nothing.
    """
    state_of(wrapped).engine.set_recompute(spec)
    memory.release()
    return plans(wrapped)


def _batch_and_length(inputs: Any) -> dict[str, int]:
    """The first axis of the first input and, for tokens or a sequence of vectors, its second."""
    first = next((each for each in leaves(inputs, torch.Tensor) if each.dim()), None)
    if first is None:
        return {}
    is_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    named = zip(("batch", "length"), first.shape[: 1 + is_sequence], strict=False)
    return {name: size for name, size in named if size > 1 or name == "batch"}
