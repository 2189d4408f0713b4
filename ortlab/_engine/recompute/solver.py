"""What the two solvers share: how a spec becomes a selection for one step, and what to say if it cannot be met."""

import difflib
import functools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from ortlab._base.errors import warn
from ortlab._step.plans import CurvePoint, Plan
from ortlab._step.units import first_few, format_bytes

from .spec import CHEAP, LAYERS, OFF, Budget, Peak, PlanFile, PlanList, RecomputeSpec

_CURVE_POINTS = 17
_MOST_NAMED = 8
_Where = TypeVar("_Where")
_What = TypeVar("_What")


class Solver(ABC, Generic[_Where, _What]):
    """Chooses what one step rebuilds. A selection maps places to what is rebuilt there, so `{}` is recompute off."""

    @abstractmethod
    def stash_bytes(self, selection: Mapping[_Where, _What]) -> int: ...

    @abstractmethod
    def extra_seconds(self, selection: Mapping[_Where, _What]) -> float: ...

    @abstractmethod
    def holders(self, selection: Mapping[_Where, _What]) -> Counter[str]:
        """The bytes of the stash, by module."""

    @abstractmethod
    def plans(self, selection: Mapping[_Where, _What]) -> list[tuple[Plan, int]]:
        """The rows of the plan table, each with how many of its places are selected."""

    @abstractmethod
    def _smallest(self, repeat_products: bool = True) -> Mapping[_Where, _What]:
        """The least stash and, among near ties, the least time."""

    @abstractmethod
    def _cheapest(self, most_bytes: float) -> Mapping[_Where, _What] | None:
        """The least time whose stash fits, or None if none does."""

    @abstractmethod
    def _layers(self) -> Mapping[_Where, _What]:
        """All of each block."""

    @abstractmethod
    def _listed(self, spec: PlanList) -> Mapping[_Where, _What]: ...

    @property
    @abstractmethod
    def _plans(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def _has_plan(self, name: str) -> bool:
        """It may go by another name here."""

    @functools.cached_property
    def stash_bytes_off(self) -> int:
        return self.stash_bytes({})

    def choose(self, spec: RecomputeSpec) -> Mapping[_Where, _What]:
        """A budget that cannot be met gets the smallest stash. A peak must be turned into another spec first."""
        assert not isinstance(spec, Peak)
        if isinstance(spec, PlanList):
            return self._listed(spec)
        if isinstance(spec, Budget):
            found = self._cheapest(spec.limit(self.stash_bytes_off))
            return self._smallest() if found is None else found
        if spec == CHEAP:
            return self._smallest(repeat_products=False)
        return self._layers() if spec == LAYERS else {}

    def problem(self, spec: RecomputeSpec, selection: Mapping[_Where, _What]) -> str:
        """What is wrong with the spec for this step, given what `choose` made of it, or ""."""
        if isinstance(spec, Budget) and (least := self.stash_bytes(selection)) > spec.limit(self.stash_bytes_off):
            share = math.ceil(100 * least / self.stash_bytes_off)
            return f"no plan fits {spec}: the smallest stash is {format_bytes(least)} ({least}B), or {share}%"
        return self._unknown_plans(spec) if isinstance(spec, PlanList) else ""

    def _unknown_plans(self, spec: PlanList) -> str:
        unknown = [plan.as_given for plan in spec.plans if not self._has_plan(plan.name)]
        if not unknown:
            return ""
        if isinstance(spec, PlanFile) and len(unknown) < len(spec.plans):
            skipped = first_few(unknown, _MOST_NAMED)
            warn(f"ortlab skips these names of the plan file, since this model has no such plans: {skipped}")
            return ""
        containing = [name for name in self._plans if unknown[0].lower() in name.lower()]
        nearest = (containing + difflib.get_close_matches(unknown[0], self._plans, cutoff=0))[:3]
        hint = f"the nearest are {', '.join(dict.fromkeys(nearest))}" if self._plans else "it has no plans"
        return f"this model has no plan {unknown[0]!r}; {hint}"

    def curve(self) -> tuple[CurvePoint, ...]:
        """The cheapest selections, from recompute off to the smallest stash."""
        budgets = np.linspace(self.stash_bytes_off, self.stash_bytes(self._smallest()), _CURVE_POINTS)
        found = (self._cheapest(round(budget)) or {} for budget in budgets)
        points = sorted({(self.stash_bytes(each), self.extra_seconds(each)) for each in found})
        # Neither solver is quite exact, so a point may be beaten by one that is both smaller and quicker.
        best = [point for at, point in enumerate(points) if all(point[1] < seconds for _, seconds in points[:at])]
        return tuple(CurvePoint(size, seconds, f"{size}B" if seconds else OFF) for size, seconds in reversed(best))


def peak_problem(spec: Peak, lowest: int) -> str:
    if lowest <= spec.limit:
        return ""
    found = f"the lowest peak is {format_bytes(lowest)} (peak:{lowest}B)"
    return f"no plan fits {spec}: {found}; ortlab.estimate says what would help"
