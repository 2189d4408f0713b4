"""One attempt at an export, with one choice of the axes that may change: trace, assemble, write and check."""

import contextlib
import functools
import gc
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import sympy
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ortlab._base.errors import OrtlabError
from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import modules
from ortlab._capture.dynamo import conversion, symbolic_sizes
from ortlab._engine.lower.table import Unsupported
from ortlab._engine.origins import Scope
from ortlab._ir.dims import Bindings
from ortlab._ir.precision import INPUT_TYPES, dtype_name
from ortlab._step.units import first_few

from . import files
from .assembly import Assembly
from .check import Check
from .dynamic_shapes import Condition, Sizes, can_change, meets
from .example import Axis, Job, PyTorchFails
from .files import SEED_KEY
from .functionalize import NotExportable
from .optimizers import RATES, Updates
from .tracing import WholeTracer, place_of, tensors_of

_MOST_LISTED = 4


class NeedsFixedSizes(OrtlabError):
    """A refusal that might not hold if fewer axes could change."""


class Draft:
    """One attempt at an export. Making it writes the files and checks them against PyTorch, or raises."""

    def __init__(self, job: Job, axes: Sequence[Sequence[Axis]], path: Path) -> None:
        self.job = job
        self.path = path
        batch = job.example.tensors
        # Tracing takes a size of 1 for fixed, so a batch of one is traced as two.
        batches_of_one = [name for group in axes for name, axis in group if batch[name].shape[axis] == 1]
        traced = job.example.resized(dict.fromkeys(batches_of_one, (2,)))
        self._is_grown = bool(batches_of_one)
        if batches_of_one and not job.runs(traced):
            raise NeedsFixedSizes("PyTorch cannot run the call on a batch of 2")
        job.warm_up(traced)
        tracer = WholeTracer(job.model, traced, axes)
        with symbolic_sizes.without_choice_of_kernels():
            call = tracer.trace()
            with _refusing(call.scope), conversion.using_fake_tensors():
                self.assembly = Assembly(call)
        job.rewind()
        self.sizes = Sizes(self.assembly, batch, tracer.branches)
        self.conditions = list(self.sizes.certain)  # that the file checks; `_try_edges` may add more
        self.surprises: list[Condition] = []  # those outside which PyTorch would have given a result
        self.checked: list[Bindings] = []  # the sizes at which every output was compared
        self._require_example({name: each.shape for name, each in batch.items()} == self.sizes.at(self.sizes.example))
        with _refusing(call.scope):
            self._derive()
            self._write_and_check()
        job.rewind()
        if job.is_step:
            files.write_state(self.state(), path.with_suffix(".safetensors"))

    def _require_example(self, fits: bool = True) -> None:
        """A trace of a batch of 2 need not hold for the example's batch of 1."""
        unmet = [each for each in self.conditions if not meets(self.sizes.example, [each])]
        if unmet or not fits:
            where = f" at {unmet[0].source}" if unmet and unmet[0].source else ""
            raise NeedsFixedSizes(f"the call takes another way for a batch of 1{where}")

    def _derive(self) -> None:
        job = self.job
        assembly = self.assembly
        weights = tensors_of(self.job.model)
        groups = job.optimizer.param_groups if job.optimizer else [{"params": weights.values()}]
        listed = {id(each) for group in groups for each in group["params"] if each.requires_grad}
        if any(id(assembly.call.operands[at]) in listed for at in assembly.constants):
            raise OrtlabError("the optimizer trains a tensor that is no weight of the model; move it into the model")
        if assembly.writes_elsewhere:
            raise OrtlabError("the call changes a tensor that is not the model's; keep it there with register_buffer")
        if (changed := assembly.changed_keys) and not job.is_step:
            raise OrtlabError(f"an inference model cannot change {changed[0]}; do that only `if self.training`")
        wanted = [key for key, each in weights.items() if job.is_step and id(each) in listed]
        assembly.derive(wanted, self.sizes.example, job.recompute)
        if job.is_step and not assembly.trained:
            whose = "weight of the optimizer" if job.optimizer else "weight"
            raise OrtlabError(f"there is nothing to train: the loss depends on no {whose} that requires a gradient")
        for key in assembly.trained:
            if modules.has_gradient_hooks(weights[key]):
                raise OrtlabError(f"cannot export the gradient hook of {key}; remove it for the export")
            if key in changed:
                raise OrtlabError(f"cannot export a call that changes {key}, which is also trained")
        trained = {key: weights[key] for key in assembly.trained}
        self.updates = Updates(job.optimizer, trained) if job.optimizer else None
        self.seed = torch.randint(2**31 - 1, (1,))

    def state(self) -> dict[str, Tensor]:
        """What a step takes beside the batch, or what an inference model stores."""
        keys = {*self.assembly.call.state, *self.assembly.changed_keys}
        tensors = tensors_of(self.job.model)
        if self.job.is_step:  # and all that it does not use, but for dtypes that a browser lacks, such as float64
            listed = self.job.model.state_dict(keep_vars=True)
            keys.update(key for key, each in tensors.items() if key in listed and each.dtype in INPUT_TYPES)
        state = {key: each for key, each in tensors.items() if key in keys}
        if odd := next((key for key, each in state.items() if each.dtype not in INPUT_TYPES), None):
            raise OrtlabError(
                f"cannot export {odd}, which is {dtype_name(state[odd].dtype)}; convert it to float32 or int64"
            )
        more: dict[str, Tensor] = self.updates.state() if self.updates else {}
        if self.job.is_step:
            more[SEED_KEY] = self.seed
        names = [*self.assembly.shapes, *state, *more]
        if twice := next((name for name in (*self.assembly.shapes, *more) if names.count(name) > 1), None):
            raise OrtlabError(
                f"two inputs of the file would be called {twice!r}; rename the argument or the model's tensor"
            )
        return state | more

    def _write(self) -> Check:
        job, sizes = self.job, self.sizes
        job.rewind()
        messages = {each.formula: f"this file needs {self.spell(each)}" for each in self.conditions}
        graph = self.assembly.write(self.state(), messages, self.updates, job.is_step, job.gives_norm)
        if twice := graph.outputs.keys() & {*graph.inputs, *graph.stored}:
            raise OrtlabError(f"an input and an output would both be called {twice.pop()!r}; rename one of them")
        metadata = {
            "ortlab.kind": job.kind,
            "ortlab.conditions": json.dumps(list(dict.fromkeys(map(sizes.spell, messages)))),
        }
        self.outline = files.to_proto(graph, sizes.names, metadata)
        files.write_model(self.outline, {name: tensor for name, (_, tensor) in graph.stored.items()}, self.path)
        onnx.checker.check_model(self.path, full_check=True)
        return Check(job, self.path, graph.builder.graph, self.assembly, self.updates)

    def spell(self, condition: Condition) -> str:
        return self.sizes.spell(condition.formula) + (f" ({condition.source})" if condition.source else "")

    def _write_and_check(self) -> None:
        check, sizes = self._write(), self.sizes
        try:
            self._require_agreement(check, sizes.example, NeedsFixedSizes if self._is_grown else OrtlabError)
        except PyTorchFails as error:
            raise OrtlabError(f"the example gives nothing to check the file against: {error}") from None
        for bindings in sizes.others():
            with contextlib.suppress(PyTorchFails):
                self._require_agreement(check, bindings, OrtlabError)
                break
        if sizes.example and len(self.checked) < 2:
            raise NeedsFixedSizes("PyTorch runs the call at no other sizes near the example's")
        self._try_edges(check)
        if self.conditions != sizes.certain:  # the same nodes, behind further checks
            del check  # so that only one session holds the weights
            self._require_example()
            if fault := self._write().forward_disagreement(self.job.example, needs_finite_loss=True):
                raise OrtlabError(f"the exported graph disagrees with PyTorch once it checks its sizes: {fault}")

    def _require_agreement(self, check: Check, bindings: Bindings, refusal: type[OrtlabError]) -> None:
        example = self.job.example.resized(self.sizes.at(bindings))
        if fault := check.disagreement(example, clips=bindings != self.sizes.example):
            raise refusal(
                f"the exported graph disagrees with PyTorch at {self.sizes.in_words(bindings)}: {fault}. If the "
                "model does other things in its first call or while it is traced, call it once beforehand. Otherwise "
                "this is a fault in ortlab."
            )
        self.checked.append(bindings)

    def _try_edges(self, check: Check) -> None:
        """Tracing leaves out sizes of 1. The file takes them where it is seen to agree with PyTorch."""
        sizes = self.sizes

        @functools.cache
        def fault_at(needs_finite_loss: bool, *bindings: tuple[sympy.Symbol, sympy.Integer]) -> str:
            return check.forward_disagreement(self.job.example.resized(sizes.at(dict(bindings))), needs_finite_loss)

        def keep_unless_harmless(condition: Condition, edges: list[Bindings]) -> None:
            """Where PyTorch itself fails, the file needs the condition too, but that surprises nobody."""
            with contextlib.suppress(PyTorchFails):
                disagrees = any(fault_at(condition.is_branch, *each.items()) for each in edges)
                # A branch of the user's may well differ on other data, even if it agrees here.
                if not disagrees and not condition.is_users:
                    return
                self.surprises.append(condition)
            self.conditions.append(condition)

        for condition in sizes.conditions:
            if condition not in self.conditions and (edges := sizes.edges_of(condition, self.conditions)):
                keep_unless_harmless(condition, edges)
        if (least := sizes.smallest(self.conditions)) != sizes.example:
            not_all_least = sum(least.keys()) > sum(least.values())  # the symbols, against their least values
            keep_unless_harmless(Condition(not_all_least), [least])


@contextlib.contextmanager
def _refusing(scope: Scope) -> Iterator[None]:
    try:
        yield
    except NotExportable as error:
        raise (NeedsFixedSizes if error.may_be_sizes else OrtlabError)(
            f"cannot export {error.name} in {place_of(error.origin, scope)}: {error.reason}. Write it with the "
            "operators that ortlab runs in ONNX Runtime (docs/operators.md), or compute it beforehand and pass it as "
            "an argument."
        ) from None
    except Unsupported as reason:  # of a condition on the sizes
        raise NeedsFixedSizes(f"cannot export the call: {reason}") from None


def _outside_constants(draft: Draft) -> list[Tensor]:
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
    if message := draft.assembly.passes.recompute_problem:
        yield f"the file recomputes what it can, but {message}"


def notes_about(draft: Draft) -> Iterator[str]:
    """What the summary of an export says: all that is fixed in the file, and what was tried."""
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
    if constants := _outside_constants(draft):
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
    has_key = any("initial_lr" in each for each in groups)
    return has_key or any(each and each.param_groups is groups for each in optimizers)
