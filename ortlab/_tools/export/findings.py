"""What the user should know about a finished draft: all that is fixed in it, and what was tried."""

import gc
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ortlab._base.errors import OrtlabError
from ortlab._base.nested import tensors_in
from ortlab._engine.assemble.optimizers import RATES, Updates
from ortlab._ir.precision import dtype_name
from ortlab._step.units import first_few

from .axes import can_change
from .draft import Draft
from .example import Axis
from .sizes import Condition

_MOST_LISTED = 4


def outside_constants(draft: Draft) -> list[Tensor]:
    """Tensors that the file stores and the model does not hold. Refuses one that looks like a part of the batch."""
    job = draft.job
    held = set(map(id, tensors_in([vars(each) for each in nn.Module.modules(job.model)], enters_objects=True)))
    constants = [draft.assembly.call.operands[at] for at in draft.assembly.constants]
    constants = [each for each in constants if id(each) not in held]
    batch = next((shape[0] for shape in draft.sizes.shapes.values() if shape), None)
    for each in constants:  # one that is as long as the batch has fixed the batch's size, or it would be symbolic
        if job.is_step and each.shape[:1] == (batch,):
            raise OrtlabError(
                f"the step reads a tensor of shape {list(each.shape)} from outside its arguments, so every batch would "
                "meet the same one. Pass it in the call, and name it in the loss: kwargs={'target': y}, "
                "loss=lambda output, target: ..."
            )
    return constants


def warnings_about(draft: Draft, axes: list[list[Axis]], cause: str) -> Iterator[str]:
    """Sizes that PyTorch takes and the file does not. `cause` is why an attempt with more freedom failed."""
    job, sizes = draft.job, draft.sizes
    for group in axes:
        name, axis = group[0]
        if isinstance(size := sizes.shapes[name][axis], int) and can_change(job, group):
            source = next(filter(None, (sizes.fixed_by(*each) for each in group)), "")
            why = f" ({cause})" if cause else ""
            if source:
                why = f", since {source} needs its value"
            yield f"axis {axis} of {name} is fixed at {size}{why}; the file refuses other sizes"
    for condition in draft.conditions:
        if condition in draft.surprises or (condition.is_certain and condition.is_branch):
            yield (
                f"the call depends on its sizes, and the file holds only the side where {draft.spell(condition)}; it "
                "refuses other sizes"
            )
    if draft.updates and not any(draft.updates.settings()[RATES]):
        yield f"the stored learning rate is 0, so the step trains nothing until you feed `{RATES}`"
    if complaint := draft.assembly.passes.recompute_complaint:
        yield f"the file recomputes what it can, but {complaint}"


def notes_about(draft: Draft, constants: list[Tensor]) -> Iterator[str]:
    job, sizes = draft.job, draft.sizes
    checked = " and ".join(" × ".join(map(str, each.values())) for each in draft.checked)
    yield (
        f"Agrees with PyTorch at {' × '.join(map(str, sizes.names.values()))} = {checked}."
        if sizes.names
        else "Agrees with PyTorch."
    )
    if draft.updates:
        yield from _about_schedule(draft.updates)
    if needs := sizes.ranges(each for each in draft.conditions if each not in sizes.unremarkable):
        yield f"Refuses a batch unless {', and '.join(needs)}."
    if settings := job.example.settings:
        yield f"Fixed: {', '.join(f'{name}={value!r:.40}' for name, value in settings.items())}."
    if constants:
        listed = first_few([f"{dtype_name(each.dtype)} {list(each.shape)}" for each in constants], _MOST_LISTED)
        yield f"Stores constants from outside the model: {listed}."
    asked = [(*question, answer) for question, answer in draft.assembly.passes.regime.conditions if question]
    forms = sorted((size > limit if answer else size <= limit for size, limit, answer in asked), key=str)
    if tuned := sizes.ranges(Condition(each) for each in forms if each.free_symbols):
        yield f"Tuned for {first_few(tuned, _MOST_LISTED)}. Other sizes work, but may cost memory, time or last digits."
    if job.is_step and job.recompute != "off":
        yield f"Recomputes {job.recompute if isinstance(job.recompute, str) else ', '.join(job.recompute)} in backward."
    if job.is_step and not job.model.training:
        yield "The model is in eval mode, so the step has no dropout and updates no running statistics."


def _about_schedule(updates: Updates) -> Iterator[str]:
    settings, groups = updates.settings(), updates.optimizer.param_groups
    if _has_scheduler(groups):
        driven = list(settings) if any("base_momentum" in each for each in groups) else [RATES]
        yield (
            f"A scheduler drives the optimizer, and is not in the file: you must feed {' and '.join(driven)} before "
            f"each step. Until you do, {RATES} stays {', '.join(f'{each:.3g}' for each in settings[RATES])}."
        )
    if idle := [str(at) for at in sorted(set(updates.groups.values())) if not settings[RATES][at]]:
        whose = f" for parameter group {', '.join(idle)}" if any(settings[RATES]) else ""
        yield f"The stored learning rate is 0{whose}, which trains nothing until you feed {RATES}."


def _has_scheduler(groups: list[dict[str, Any]]) -> bool:
    """Most schedulers leave a key in the groups. ReduceLROnPlateau leaves none, so it is looked for."""
    on_plateau = (each for each in gc.get_objects() if issubclass(type(each), ReduceLROnPlateau))
    optimizers = (getattr(each, "optimizer", None) for each in on_plateau)
    return any("initial_lr" in each for each in groups) or any(
        each and each.param_groups is groups for each in optimizers
    )
