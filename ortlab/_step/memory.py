"""What a step is predicted to hold in memory, as plain data."""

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


@dataclass(frozen=True, slots=True)
class SettingRow:
    """One setting of an estimate, at the sizes of its call."""

    setting: str  # "pytorch", "checkpoint", or a recompute spec
    peak: int  # bytes
    extra_seconds: float  # that rebuilding adds to a step
    parts: Mapping[MemoryPart, int]  # of the peak
    code: str  # that sets it
    fits: bool | None = None  # None without a limit
    largest_batch: int | None = None  # within the limit, at the call's length; None without a limit or such an axis
    largest_length: int | None = None  # likewise, at the call's batch
    gaps: int = 0  # bytes that malloc is taken to hold besides the peak; counted only with a limit
