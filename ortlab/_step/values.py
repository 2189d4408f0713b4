"""What is known of a tensor's values once the tensor itself is gone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Values:
    """A summary of a tensor. `low`, `high` and `rms` are those of its finite entries, and 0 if there are none."""

    count: int
    low: float
    high: float
    rms: float
    nans: int = 0
    plus_infinities: int = 0
    minus_infinities: int = 0

    @classmethod
    def from_sums(
        cls, count: float, finite: float, plus: float, minus: float, low: float, high: float, squares: float
    ) -> "Values":
        """From the counts of all, finite, +inf and -inf entries, and the finite ones' extremes and sum of squares."""
        measures = (low, high, math.sqrt(squares / finite)) if finite else (0.0, 0.0, 0.0)
        return cls(int(count), *measures, int(count - finite - plus - minus), int(plus), int(minus))

    @property
    def nonfinite(self) -> int:
        return self.nans + self.plus_infinities + self.minus_infinities

    @property
    def nonfinite_in_words(self) -> str:
        """Such as "3 NaN and 1 -inf", or ""."""
        counts = {"NaN": self.nans, "inf": self.plus_infinities, "-inf": self.minus_infinities}
        return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def merged(parts: Iterable[Values | None]) -> Values | None:
    """The values of several tensors taken as one."""
    known = [part for part in parts if part]
    if len(known) < 2:
        return next(iter(known), None)
    with_finite = [part for part in known if part.count > part.nonfinite]
    return Values.from_sums(
        sum(part.count for part in known),
        sum(part.count - part.nonfinite for part in known),
        sum(part.plus_infinities for part in known),
        sum(part.minus_infinities for part in known),
        min((part.low for part in with_finite), default=0.0),
        max((part.high for part in with_finite), default=0.0),
        sum(part.rms * part.rms * (part.count - part.nonfinite) for part in known),
    )
