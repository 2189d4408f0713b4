"""Which axes of the batch are traced as symbolic, and which of them share a size."""

from collections.abc import Sequence

from .example import Axis
from .job import Job


def changing_axes(job: Job) -> list[list[Axis]]:
    """Groups of axes that change together: the first two of each tensor, and the third of three.

    So images keep their height and width. Axes that are equally long are one size, unless PyTorch takes them apart.
    """
    batch = job.example.tensors
    groups: dict[tuple[int, int], list[Axis]] = {}
    first = next((each.shape[0] for each in batch.values() if each.dim()), None)
    lengths = {each.shape[1] for each in batch.values() if each.dim() == 2}
    for name, tensor in batch.items():
        for axis, size in enumerate(tensor.shape):
            may_change = axis < 2 or tensor.dim() == 3 or (size in lengths and tensor.shape[1] == 1)  # a mask
            if may_change and (size > 1 or (axis == 0 and first == 1)):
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
        *before, size = batch[name].shape[: axis + 1]
        return *before, size - 1 if size > 2 else size + 1

    return job.runs(job.example.resized({name: changed(name, axis) for name, axis in group}))
