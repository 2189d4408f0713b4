"""Where the time of a recorded block went, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from ortlab._base.lists import added_up

from .blocks import common_module

Part = Literal["forward", "backward", "optimizer", "other"]
Work = tuple[int, int]  # the moment of an event or a visit, and the step of its program
PARTS: tuple[Part, ...] = get_args(Part)
BUILDING = "tracing and building"
RECORDING = "recording"


class Activity(NamedTuple):
    """What a thread is doing. Where `work` is given, a description of the step finds the module and the node."""

    part: Part
    work: Work | None = None
    module: str = ""
    name: str = ""  # of an operator or, within "other", of a cause
    source: str = ""  # within "other": the user's line
    is_recomputed: bool = False
    node: str = ""


@dataclass(slots=True)
class Stretch:
    """The time from one change of activity to the next."""

    activity: Activity
    start: float  # seconds since the block began
    end: float
    seconds: float  # without what recording took meanwhile
    waited: float  # the part of those in which other programs had the processor
    nbytes: int  # the most that the block's tensors held


@dataclass(frozen=True, slots=True)
class Times:
    """All that a stopwatch measured."""

    stretches: Sequence[Stretch]  # of a very long block, only the last
    totals: Mapping[Activity, float]  # of all of it, by activities that name no module

    @property
    def parts(self) -> dict[Part, float]:
        return {part: sum((own for key, own in self.totals.items() if key.part == part), 0.0) for part in PARTS}

    @property
    def causes(self) -> dict[str, float]:
        """What "other" is made of, the longest first."""
        others = ((key.name or key.source, own) for key, own in self.totals.items() if key.part == "other")
        return dict(added_up((cause or "Python between operators", own) for cause, own in others).most_common())

    @property
    def recomputed(self) -> float:
        return sum(each.seconds for each in self.stretches if each.activity.is_recomputed)

    @property
    def waited_share(self) -> float:
        return sum(each.waited for each in self.stretches) / sum(each.seconds for each in self.stretches)

    @property
    def peak(self) -> Stretch:
        """Memory is known only between regions, so the module is the one around all of a region."""
        first = max(self.stretches, key=lambda each: each.nbytes)
        own = [each for each in self.stretches if first.activity.work and each.activity.work == first.activity.work]
        module = common_module([each.activity.module for each in own or [first]])
        return replace(first, activity=first.activity._replace(module=module))
