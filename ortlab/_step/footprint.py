"""What a step is predicted to hold in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

MemoryPart = Literal["weights", "optimizer", "gradients", "activations", "scratch"]
PeakMoment = Literal["forward", "backward", "update"]


@dataclass(frozen=True, slots=True)
class Footprint:
    """The predicted memory of one step, under one setting and at one size."""

    parts: Mapping[MemoryPart, int]  # bytes at the peak
    moment: PeakMoment  # of the peak
    module: str  # that is running then
    holders: Mapping[str, int]  # module path -> bytes of activations and scratch at the peak, largest first
    course: Mapping[MemoryPart, Sequence[float]]  # bytes after each allocation of the step
    peak_at: int  # an index into the course
    forward_end: int  # likewise
    accumulating: int  # the peak if the gradients of an earlier batch are still there

    @property
    def peak(self) -> int:
        return sum(self.parts.values())
