"""From timed samples to a speed-up that says how sure it is."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from .records import Sample

FEWEST_ROUNDS = 6  # with fewer, not even all of them agreeing reaches 95%
_SMALLEST_EFFECT = 1.02


@dataclass(frozen=True, slots=True)
class Speedup:
    """The median over the rounds of PyTorch's time divided by the contender's, with its 95% interval."""

    ratio: float
    low: float
    high: float
    rounds: int

    @property
    def sure(self) -> bool:
        return self.rounds >= FEWEST_ROUNDS

    @property
    def verdict(self) -> str:
        if not self.sure:
            return "too few rounds to tell"
        if self.low > 1 and self.ratio >= _SMALLEST_EFFECT:
            return "faster"
        if self.high < 1 and self.ratio <= 1 / _SMALLEST_EFFECT:
            return "slower"
        return "no measurable difference"

    def __str__(self) -> str:
        if self.verdict == "faster":
            return f"{self.ratio:.2f}× faster"
        if self.verdict == "slower":
            return f"{1 / self.ratio:.2f}× slower"
        return self.verdict


def typical(samples: Sequence[Sample], part: str = "total") -> float:
    return median(getattr(sample, part) for sample in samples)


def speedup(baseline: Sequence[Sample], samples: Sequence[Sample]) -> Speedup:
    """Pairs the turns of each round, so that drift in the machine cancels."""
    plain, other = _turns(baseline), _turns(samples)
    ratios = sorted(plain[index] / other[index] for index in plain.keys() & other.keys())
    outside = _beyond_interval(len(ratios))
    return Speedup(median(ratios), ratios[outside], ratios[-1 - outside], len(ratios))


def _turns(samples: Sequence[Sample]) -> dict[int, float]:
    rounds = defaultdict(list)
    for sample in samples:
        rounds[sample.round].append(sample)
    return {index: typical(turn) for index, turn in rounds.items()}


def _beyond_interval(count: int) -> int:
    """How many values at each end lie outside the sign test's 95% interval for their median."""
    outside, tail = 0, 1
    while (tail := tail + math.comb(count, outside + 1)) * 40 <= 2**count:
        outside += 1
    return outside
