"""Which axes of the batch are traced as symbolic, and which of them share a size."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from .example import Axis
from .job import Job

_MOST_TRIES = 16


def without_constants_of_loss(job: Job) -> Job:
    """A loss's class weights may be as long as the batch by chance. Unlike labels, they do not grow with it."""
    borrowed = job.example.borrowed
    if not borrowed:
        return job
    size = len(job.example.values[borrowed[0]])
    choices = (each for count in range(len(borrowed) + 1) for each in itertools.combinations(borrowed, count))
    for constants in itertools.islice(choices, _MOST_TRIES):
        trial = replace(job, example=job.example.without(constants))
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
    batch = job.example.tensors

    def changed(name: str, axis: int) -> tuple[int, ...]:
        """The shape up to that axis."""
        *before, size = batch[name].shape[: axis + 1]
        return *before, size - 1 if size > 2 else size + 1

    return job.runs(job.example.resized({name: changed(name, axis) for name, axis in group}))
