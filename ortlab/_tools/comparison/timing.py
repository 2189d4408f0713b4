"""How long to time for, and from the timed samples a speed-up that says how sure it is."""

import math
from collections.abc import Sequence
from itertools import groupby
from statistics import median
from typing import Literal

from .findings import Sample

_FEWEST_ROUNDS = 6  # with fewer, not even all of them agreeing reaches 95%
_SMALLEST_EFFECT = 1.02
_TURN_SECONDS = 0.04
_ROUNDS_SECONDS = 12.0
_MOST_ROUNDS = 15
_MOST_REPEATS = 20


class Speedup:
    """The median over the rounds of PyTorch's time divided by the contender's, with its 95% interval."""

    def __init__(self, baseline: Sequence[Sample], samples: Sequence[Sample]) -> None:
        """Pairs the turns of each round, so that drift in the machine cancels."""
        plain, other = _turns(baseline), _turns(samples)
        ratios = sorted(plain[index] / other[index] for index in plain.keys() & other.keys())
        outside = _beyond_interval(len(ratios))
        self.ratio = median(ratios)
        self.low = ratios[outside]
        self.high = ratios[-1 - outside]
        self.rounds = len(ratios)
        self.of_medians = typical(baseline) / typical(samples)  # the two times that are shown beside it

    @property
    def sure(self) -> bool:
        return self.rounds >= _FEWEST_ROUNDS

    @property
    def verdict(self) -> Literal["too few rounds to tell", "faster", "slower", "no measurable difference"]:
        if not self.sure:
            return "too few rounds to tell"
        if self.low > 1 and min(self.ratio, self.of_medians) >= _SMALLEST_EFFECT:
            return "faster"
        if self.high < 1 and max(self.ratio, self.of_medians) <= 1 / _SMALLEST_EFFECT:
            return "slower"
        return "no measurable difference"

    @property
    def is_measurable(self) -> bool:
        return self.verdict in ("faster", "slower")

    @property
    def is_range(self) -> bool:
        """Whether the two ratios are too far apart for one of them to stand for both."""
        low, high = sorted((self.ratio, self.of_medians))
        return self.is_measurable and high / low >= _SMALLEST_EFFECT

    def __str__(self) -> str:
        if not self.is_measurable:
            return self.verdict
        ratios = (self.ratio, self.of_medians) if self.is_range else (self.of_medians,)
        factors = sorted(each if self.verdict == "faster" else 1 / each for each in ratios)
        return f"{'–'.join(f'{each:.2f}' for each in factors)}× {self.verdict}"


def typical(samples: Sequence[Sample], part: str = "total") -> float:
    return median(getattr(sample, part) for sample in samples)


def _turns(samples: Sequence[Sample]) -> dict[int, float]:
    return {index: typical(list(turn)) for index, turn in groupby(samples, lambda sample: sample.round)}


def _beyond_interval(count: int) -> int:
    """How many values at each end lie outside the sign test's 95% interval for their median."""
    outside = 0
    # The chance that at most `outside + 1` values lie below the true median may be 2.5%.
    while sum(math.comb(count, below) for below in range(outside + 2)) / 2**count <= 0.025:
        outside += 1
    return outside


def plan_rounds(step_seconds: float, contenders: int) -> int:
    return max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_ROUNDS_SECONDS / (step_seconds * contenders))))


def plan_repeats(step_seconds: float) -> int:
    return max(1, min(_MOST_REPEATS, int(_TURN_SECONDS / step_seconds)))
