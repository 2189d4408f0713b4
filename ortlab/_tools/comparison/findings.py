"""What a comparison found, as plain data, and the speed-up that follows. The dataclasses are the saved format."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from statistics import median
from typing import Literal

from ortlab._step.plans import CurvePoint

Kind = Literal["pytorch", "ortlab", "checkpoint", "compile"]
FEWEST_ROUNDS = 6  # with fewer, not even all of them agreeing reaches 95%
_SMALLEST_EFFECT = 1.02
_TURN_SECONDS = 0.04
_MOST_REPEATS = 20


@dataclass(frozen=True, slots=True)
class Sample:
    """The seconds of one timed step."""

    round: int
    forward: float
    backward: float
    rest: float  # after the last backward, such as an optimizer

    @property
    def total(self) -> float:
        return self.forward + self.backward + self.rest


@dataclass(frozen=True, slots=True)
class Moment:
    """Bytes above what the process held before the step."""

    seconds: float
    activations: int  # with scratch space: all that is not a weight or a weight's gradient
    gradients: int


@dataclass(frozen=True, slots=True)
class Memory:
    """What one contender's step held, in bytes."""

    weights: int  # parameters and buffers, counted
    kept: int  # at the end of forward
    timeline: tuple[Moment, ...]
    forward_seconds: float
    # What the peak rises by because ORT's arena keeps freed blocks; None if unknown. Saved files fix the name.
    pool: int | None = 0

    @property
    def at_peak(self) -> Moment:
        return max(self.timeline, key=lambda moment: moment.activations + moment.gradients)

    @property
    def peak(self) -> int:
        return self.weights + self.at_peak.activations + self.at_peak.gradients + (self.pool or 0)

    @property
    def most_activations(self) -> int:
        return max(moment.activations for moment in self.timeline)

    @property
    def activations(self) -> int:
        """What the peak grows by with each further batch of this size, and at least what forward keeps.

        Activations scale with the batch and gradients do not, so a larger batch may peak at another moment.
        """
        double, quadruple = (max(scale * m.activations + m.gradients for m in self.timeline) for scale in (2, 4))
        return max(self.kept, (quadruple - double) // 2)


@dataclass(frozen=True, slots=True)
class Difference:
    """The tensor that is furthest from PyTorch's, and its worst element."""

    where: str
    absolute: float
    relative: float
    tolerance: float
    pytorch: float | None = None  # in half precision both are measured from a float64 run: this is PyTorch's `relative`


def furthest(differences: Iterable[Difference]) -> Difference:
    """The one that is largest beside its own tolerance."""
    return max(differences, key=lambda each: each.relative / each.tolerance)


@dataclass(frozen=True, slots=True)
class Agreement:
    """How close one contender's numbers came to plain PyTorch's."""

    differences: dict[str, Difference]  # for those of "outputs", "gradients" and "buffers" that the step has
    own_random_numbers: bool  # the step is random, and the contender does not promise PyTorch's draws

    @property
    def verdict(self) -> Literal["unchecked", "matches", "not comparable", "differs"]:
        if not self.differences:
            return "unchecked"
        if all(each.relative <= each.tolerance for each in self.differences.values()):
            return "matches"
        return "not comparable" if self.own_random_numbers else "differs"


@dataclass(frozen=True, slots=True)
class ModuleTime:
    """Profiled seconds by operator, both passes together, of a module without its children."""

    module: str  # repeated blocks are folded: "blocks.*.mlp"
    pytorch: dict[str, float]
    ortlab: dict[str, float]

    @property
    def change(self) -> float:
        return sum(self.ortlab.values()) - sum(self.pytorch.values())


@dataclass(slots=True)
class SweepPoint:
    """One contender, measured at one size of a sweep."""

    axis: str
    size: int
    samples: list[Sample] = field(default_factory=list)
    activations: int | None = None
    error: str | None = None


@dataclass(slots=True)
class Entry:
    """All that was measured of one contender."""

    name: str
    kind: Kind
    options: dict[str, bool | str | tuple[str, ...]] = field(default_factory=dict)  # of `wrap`, defaults left out
    error: str | None = None
    first_seconds: float | None = None
    reused_trace: bool = False  # its first call followed that of a contender which differs only in recompute
    ort_share: float | None = None  # of the FLOPs
    provider: str | None = None  # that did most of ORT's work
    samples: list[Sample] = field(default_factory=list)
    memory: Memory | None = None
    agreement: Agreement | None = None
    modules: list[ModuleTime] = field(default_factory=list)
    sweep: list[SweepPoint] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Setup:
    """What was compared: the model, its inputs, its mode and its loss."""

    model: str
    inputs: str
    mode: str
    loss: str  # where the gradient came from, in words
    memory_method: str | None


@dataclass(slots=True)
class Findings:
    """All that a comparison measured, as plain data that can be saved."""

    setup: Setup
    environment: dict[str, str]
    entries: list[Entry]  # plain PyTorch first
    curve: tuple[CurvePoint, ...] = ()  # estimated; its `extra_seconds` count from `curve_origin`
    curve_origin: float = 0.0
    notes: list[str] = field(default_factory=list)
    not_finite: list[str] = field(default_factory=list)  # PyTorch's own tensors that hold NaN or infinity
    half_precision: str | None = None  # its name, if agreement was judged against a float64 run
    skipped: str = ""  # how much work ortlab left out, on rows that change nothing, and where
    variable: str = "model"  # by which the advice calls the model

    @property
    def finished(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.error is None]


class Speedup:
    """The median over the rounds of PyTorch's time divided by the contender's, with its 95% interval."""

    def __init__(self, baseline: Sequence[Sample], samples: Sequence[Sample]) -> None:
        """Pairs the turns of each round, so that drift in the machine cancels."""
        plain, other = _turns(baseline), _turns(samples)
        ratios = sorted(plain[index] / other[index] for index in plain.keys() & other.keys())
        # By the sign test, a ratio lies outside the interval while the chance of so few below the true median is 2.5%.
        chances = accumulate(math.comb(len(ratios), below) / 2 ** len(ratios) for below in range(len(ratios)))
        outside = max(0, sum(chance <= 0.025 for chance in chances) - 1)
        self.ratio = median(ratios)
        self.low = ratios[outside]
        self.high = ratios[-1 - outside]
        self.rounds = len(ratios)
        self.of_medians = typical(baseline) / typical(samples)  # the two times that are shown beside it
        self.sure = self.rounds >= FEWEST_ROUNDS
        least, most = sorted((self.ratio, self.of_medians))
        if not self.sure:
            self.verdict = "too few rounds to tell"
        elif self.low > 1 and least >= _SMALLEST_EFFECT:
            self.verdict = "faster"
        elif self.high < 1 and most <= 1 / _SMALLEST_EFFECT:
            self.verdict = "slower"
        else:
            self.verdict = "no measurable difference"
        self.is_measurable = self.verdict in ("faster", "slower")
        self.is_range = self.is_measurable and most / least >= _SMALLEST_EFFECT  # one cannot stand for both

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


def plan_repeats(step_seconds: float) -> int:
    return max(1, min(_MOST_REPEATS, int(_TURN_SECONDS / step_seconds)))
