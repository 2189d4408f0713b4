"""Finds the axes that may change, and makes drafts of the file with ever fewer of them until one is sound."""

import contextlib
import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import sympy

from ortlab._base.errors import OrtlabError
from ortlab._capture.dynamo import conversion, symbolic_sizes
from ortlab._engine.lower.table import Unsupported
from ortlab._ir.dims import Bindings

from . import files
from .assembly import Assembly
from .check import Check
from .conditions import Condition, Sizes, meets
from .example import Axis, Job, PyTorchFails
from .functionalize import PureCall
from .tracing import NeedsFixedSizes, WholeTracer

_MOST_TRIES = 16


class Draft:
    """One attempt at an export. Making it writes the files and checks them against PyTorch, or raises."""

    def __init__(self, job: Job, axes: Sequence[Sequence[Axis]], path: Path) -> None:
        self.job = job
        self.path = path
        batch = job.example.tensors
        # Tracing takes a size of 1 for fixed, so a batch of one is traced as two.
        batches_of_one = [name for group in axes for name, axis in group if batch[name].shape[axis] == 1]
        traced = job.example.resized(dict.fromkeys(batches_of_one, (2,)))
        if batches_of_one and not job.runs(traced):
            raise NeedsFixedSizes("PyTorch cannot run the call on a batch of 2")
        job.warm_up(traced)
        tracer = WholeTracer(job.model, traced, axes)
        with symbolic_sizes.without_choice_of_kernels():
            whole = tracer.trace()
            with conversion.using_fake_tensors():
                call = PureCall(whole)
        job.rewind()
        self.sizes = Sizes(call, batch, tracer.branches)
        self.conditions = list(self.sizes.certain)  # that the file checks; `_try_edges` may add more
        self.surprises: list[Condition] = []  # those outside which PyTorch would have given a result
        self.checked: list[Bindings] = []  # the sizes at which every output was compared
        self._require_example({name: each.shape for name, each in batch.items()} == self.sizes.at(self.sizes.example))
        try:
            self.assembly = Assembly(job, call, self.sizes.example)
            self._write_and_check(is_grown=bool(batches_of_one))
        except Unsupported as reason:  # of a condition on the sizes
            raise NeedsFixedSizes(f"cannot export the call: {reason}") from None
        if job.is_step:
            files.write_state(self.assembly.state(), path.with_suffix(".safetensors"))

    def _require_example(self, fits: bool = True) -> None:
        """A trace of a batch of 2 need not hold for the example's batch of 1."""
        unmet = [each for each in self.conditions if not meets(self.sizes.example, [each])]
        if unmet or not fits:
            where = f" at {unmet[0].source}" if unmet and unmet[0].source else ""
            raise NeedsFixedSizes(f"the call takes another way for a batch of 1{where}")

    def _write(self) -> Check:
        spell = self.sizes.spell
        messages = {each.formula: f"this file needs {spell(each.formula, each.source)}" for each in self.conditions}
        g = self.assembly.write(messages)
        conditions = json.dumps(list(dict.fromkeys(map(spell, messages))))
        metadata = {"ortlab.kind": self.job.kind, "ortlab.conditions": conditions}
        self.outline = files.to_proto(g, self.sizes.names, metadata)
        files.write_model(self.outline, g.stored, self.path)
        onnx.checker.check_model(self.path, full_check=True)
        return Check(self.assembly, self.path, g.graph)

    def _write_and_check(self, is_grown: bool) -> None:
        check = self._write()
        sizes = self.sizes
        try:
            self._require_agreement(check, sizes.example, NeedsFixedSizes if is_grown else OrtlabError)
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
            if fault := self._write().disagreement(self.job.example.resized({}), only_forward=True):
                raise OrtlabError(f"the exported graph disagrees with PyTorch once it checks its sizes: {fault}")

    def _require_agreement(self, check: Check, bindings: Bindings, refusal: type[OrtlabError]) -> None:
        example = self.job.example.resized(self.sizes.at(bindings))
        if fault := check.disagreement(example, clips=bindings != self.sizes.example):
            where = " and ".join(f"{self.sizes.names[symbol]} {size}" for symbol, size in bindings.items())
            where = where or "the example's sizes"
            raise refusal(
                f"the exported graph disagrees with PyTorch at {where}: {fault}. If the model does other things in its "
                "first call or while it is traced, call it once beforehand. Otherwise this is a fault in ortlab."
            )
        self.checked.append(bindings)

    def _try_edges(self, check: Check) -> None:
        """Tracing leaves out sizes of 1. The file takes them where it is seen to agree with PyTorch."""
        sizes = self.sizes

        @functools.cache
        def fault_at(needs_finite_loss: bool, *bindings: tuple[sympy.Symbol, sympy.Integer]) -> str:
            example = self.job.example.resized(sizes.at(dict(bindings)))
            return check.disagreement(example, only_forward=True, needs_finite_loss=needs_finite_loss)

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


def first_sound_draft(job: Job, axes: list[list[Axis]], path: Path) -> tuple[Draft, str]:
    """A draft in which as many of the axes as possible may change, and why an attempt with more of them failed."""
    batches = [group for group in axes if all(axis == 0 for _, axis in group)]
    lengths = [group for group in axes if group not in batches]
    attempts = [axes, batches, lengths] if batches and lengths else [axes]
    refusals: list[str] = []
    for changing in *filter(None, attempts), []:
        cause = refusals[0].partition(". ")[0] if refusals else ""  # without the way out
        try:
            return Draft(job, changing, path), cause
        except NeedsFixedSizes as error:
            refusals.append(str(error))
    raise OrtlabError(refusals[-1])


def without_constants_of_loss(job: Job) -> Job:
    """Decides which of the loss's own tensors belong to the batch, and makes the rest constants of the file.

    Class weights may be as long as the batch by chance. Unlike labels, they do not grow with it.
    """
    borrowed = job.example.borrowed
    if not borrowed:
        return job
    size = len(job.example.values[borrowed[0]])
    choices = (each for count in range(len(borrowed) + 1) for each in itertools.combinations(borrowed, count))
    for constants in itertools.islice(choices, _MOST_TRIES):
        values = {name: value for name, value in job.example.values.items() if name not in constants}
        trial = replace(job, example=replace(job.example, values=values))
        if can_change(trial, [(name, 0) for name, each in trial.example.tensors.items() if each.shape[:1] == (size,)]):
            return trial
    return job


def changing_axes(job: Job) -> list[list[Axis]]:
    """Groups of axes that change together: the first two of each tensor, and the third of three.

    So images keep their height and width. Axes that are equally long are one size, unless PyTorch takes them apart.
    """
    batch = job.example.tensors
    groups: dict[tuple[int, int], list[Axis]] = {}
    batch_size = next((each.shape[0] for each in batch.values() if each.dim()), None)
    lengths = {each.shape[1] for each in batch.values() if each.dim() == 2}
    for name, tensor in batch.items():
        for axis, size in enumerate(tensor.shape):
            is_length_in_mask = axis >= 2 and tensor.shape[1] == 1 and size in lengths  # as in [batch, 1, 1, length]
            may_change = axis < 2 or tensor.dim() == 3 or is_length_in_mask
            is_broadcast = size == 1 and not (axis == 0 and batch_size == 1)
            if may_change and not is_broadcast:
                groups.setdefault((axis, size), []).append((name, axis))
    return [part for (axis, _), group in groups.items() for part in (_apart(job, group) if axis else [group])]


def _apart(job: Job, group: list[Axis]) -> list[list[Axis]]:
    """A source and its translation may be equally long by chance. A mask goes with the tensor before it."""
    units: list[list[Axis]] = []
    for name, axis in group:
        if units and name.endswith("mask"):
            units[-1].append((name, axis))
        else:
            units.append([(name, axis)])
    free = [unit for unit in units if len(units) > 1 and can_change(job, unit)]
    tied = [axis for unit in units if unit not in free for axis in unit]
    return [tied, *free] if tied else free


def can_change(job: Job, group: Sequence[Axis]) -> bool:
    """Whether PyTorch takes the call with another size along just these axes."""
    shapes = {}  # up to the axis
    for name, axis in group:
        *before, size = job.example.tensors[name].shape[: axis + 1]
        shapes[name] = *before, size - 1 if size > 2 else size + 1
    return job.runs(job.example.resized(shapes))
