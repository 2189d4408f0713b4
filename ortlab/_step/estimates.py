"""What an estimate found, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass

from .footprint import MemoryPart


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
