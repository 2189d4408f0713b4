"""What `export` returns: the files that it wrote, how to feed them, and all that is fixed in them."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import helper
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ortlab._ir.precision import dtype_name
from ortlab._step.units import counted, first_few, format_bytes
from ortlab._tools.notebook.netron import NetronView
from ortlab._tools.views.document import Displayable, Document, code, table

from .conditions import Condition
from .draft import Draft, can_change
from .example import Axis
from .files import GRADIENT, NEXT, SEED_KEY
from .optimizers import BETAS, MAX_NORM, MOMENTS, MOMENTUM, RATES, Updates

_MOST_ROWS = 8
_MOST_LISTED = 4
_KINDS = {"inference": "Inference model", "gradients": "Loss and gradients", "training step": "Training step"}
Cells = tuple[str, str, str]  # a name, a type and a shape


@dataclass(frozen=True, repr=False)
class Exported(Displayable):
    """The summary of an export. It is a path too, so `onnxruntime.InferenceSession(exported)` opens the model."""

    kind: str  # "inference", "gradients" or "training step"
    files: dict[Path, int]  # with their bytes; the model comes first
    notes: tuple[str, ...]
    outline: onnx.ModelProto = field(compare=False)  # the model without its weights
    batch: tuple[str, ...]

    @property
    def path(self) -> Path:
        return next(iter(self.files))

    def __fspath__(self) -> str:
        return str(self.path)

    def netron(self, module: str | None = None) -> NetronView:
        """Opens the file in Netron, as the output of a cell: all of it, or the nodes of one module."""
        return NetronView(self.outline, self.path.name, module)

    def _document(self) -> Document:
        """The batch and the results one by one, and the many tensors of the state as counts."""
        graph = self.outline.graph
        is_step = self.kind != "inference"
        inputs = [_described(each) for each in graph.input if each.name in self.batch]
        results = [each for each in graph.output if not (is_step and each.name.startswith((GRADIENT, NEXT)))]
        outputs = [*map(_described, results[:_MOST_ROWS]), *_counted("...", len(results[_MOST_ROWS:]), "more")]
        if is_step:
            inputs += self._state_rows()
            for prefix, meaning in (GRADIENT, "of gradients"), (NEXT, "to feed back"):
                outputs += _counted(f"{prefix}KEY", sum(each.name.startswith(prefix) for each in graph.output), meaning)
        rows = []
        for side, cells in ("In", inputs), ("Out", outputs):
            rows += [("" if at else side, code(name), *rest) for at, (name, *rest) in enumerate(cells)]
        ports = table(("", "Name", "Type", "Shape"), rows)
        files = " and ".join(f"{path.name} ({format_bytes(size)})" for path, size in self.files.items())
        return Document(_KINDS[self.kind], f"{len(graph.node):,} nodes in {files}", [ports, *self.notes])

    def _state_rows(self) -> list[Cells]:
        state = [each for each in self.outline.graph.input if each.name not in self.batch]
        own_keys = (RATES, MOMENTUM, BETAS, MAX_NORM, SEED_KEY) if self.kind == "training step" else (SEED_KEY,)
        settings = [_described(each) for each in state if each.name in own_keys]
        moments = sum(each.name.startswith(MOMENTS) and each.name not in own_keys for each in state)
        weights = _counted("KEY", len(state) - moments - len(settings), "of the state_dict")
        return weights + _counted(f"{MOMENTS}*", moments, "of its state") + settings


def _described(value: onnx.ValueInfoProto) -> Cells:
    kind = value.type.tensor_type
    shape = " × ".join(dim.dim_param or str(dim.dim_value) for dim in kind.shape.dim) or "scalar"
    return value.name, str(helper.tensor_dtype_to_np_dtype(kind.elem_type)), shape


def _counted(name: str, count: int, meaning: str) -> list[Cells]:
    """One row, or none if the count is 0."""
    return [(name, "", f"{counted(count, 'tensor')} {meaning}")] if count else []


def warnings_about(draft: Draft, axes: list[list[Axis]], cause: str) -> Iterator[str]:
    """Sizes that PyTorch takes and the file does not. `cause` is why an attempt with more freedom failed."""
    job = draft.job
    sizes = draft.sizes
    updates = draft.assembly.updates
    for group in axes:
        name, axis = group[0]
        if isinstance(size := sizes.shapes[name][axis], int) and can_change(job, group):
            source = next(filter(None, (sizes.fixed_by(*each) for each in group)), "")
            why = f", since {source} needs its value" if source else cause and f" ({cause})"
            yield f"axis {axis} of {name} is fixed at {size}{why}; the file refuses other sizes"
    for condition in draft.conditions:
        if condition in draft.surprises or (condition.is_certain and condition.is_branch):
            holds = f"the file holds only the side where {sizes.spell(condition.formula, condition.source)}"
            yield f"the call depends on its sizes, and {holds}; it refuses other sizes"
    if updates and not any(updates.settings()[RATES]):
        yield f"the stored learning rate is 0, so the step trains nothing until you feed `{RATES}`"
    if message := draft.assembly.passes.recompute_problem:
        yield f"the file recomputes what it can, but {message}"


def notes_about(draft: Draft) -> Iterator[str]:
    """What the summary of an export says: all that is fixed in the file, and what was tried."""
    job = draft.job
    sizes = draft.sizes
    updates = draft.assembly.updates
    checked = " and ".join(" × ".join(map(str, each.values())) for each in draft.checked)
    names = " × ".join(map(str, sizes.names.values()))
    yield f"Agrees with PyTorch at {names} = {checked}." if names else "Agrees with PyTorch."
    if updates:
        yield from _about_schedule(updates)
    if needs := sizes.ranges(each for each in draft.conditions if each not in sizes.unremarkable):
        yield f"Refuses a batch unless {', and '.join(needs)}."
    arguments = job.example.values.items()
    if fixed := [f"{name}={value!r:.40}" for name, value in arguments if isinstance(value, bool | int | float | str)]:
        yield f"Fixed: {', '.join(fixed)}."
    if constants := draft.assembly.outside_constants:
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
    settings = updates.settings()
    groups = updates.optimizer.param_groups
    # Most schedulers leave a key in the groups. ReduceLROnPlateau leaves none, so it is looked for.
    on_plateau = (each for each in gc.get_objects() if issubclass(type(each), ReduceLROnPlateau))
    optimizers = (getattr(each, "optimizer", None) for each in on_plateau)
    if any("initial_lr" in each for each in groups) or any(each and each.param_groups is groups for each in optimizers):
        driven = list(settings) if any("base_momentum" in each for each in groups) else [RATES]
        yield (
            f"A scheduler drives the optimizer, and is not in the file: you must feed {' and '.join(driven)} before "
            f"each step. Until you do, {RATES} stays {', '.join(f'{each:.3g}' for each in settings[RATES])}."
        )
    if idle := [str(at) for at in sorted(set(updates.groups.values())) if not settings[RATES][at]]:
        whose = f" for parameter group {', '.join(idle)}" if any(settings[RATES]) else ""
        yield f"The stored learning rate is 0{whose}, which trains nothing until you feed {RATES}."
