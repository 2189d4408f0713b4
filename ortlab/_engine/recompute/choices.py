"""What a running call looks up: the selections that have been solved so far, under one spec."""

import operator
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ortlab._step.plans import Checkpoints

from .modules import ModuleTree, around_each_block
from .region_solver import guess
from .spec import OFF, Budget, PlanList, RecomputeSpec, depends_on_sizes
from .stash import Rebuilt
from .uses import NOTHING, Selection, Use

MAX_CHOICES = 20_000


class _Share(NamedTuple):
    """One run's part of a budget that several calls share. It also serves smaller sizes, which stash less."""

    sizes: tuple[int, ...]
    rebuilt: Rebuilt


@dataclass(frozen=True, slots=True, eq=False)
class Choices:
    """Its answers never change, so that code which a checkpoint repeats stashes the same. The policy replaces it.

    `place` is that of a call among those of its step.
    """

    spec: RecomputeSpec = OFF
    modules: ModuleTree | None = None  # of a model that stays in PyTorch, whose few regions rebuild nothing
    _solved: Mapping[Hashable, Any] = field(default_factory=dict)  # what a run rebuilds, or a call's checkpoints
    _shares: Mapping[tuple[Hashable, int], _Share] = field(default_factory=dict)  # by run and place
    _guesses: dict[Hashable, Rebuilt] = field(default_factory=dict, init=False)

    def rebuilt(self, run: Hashable, sizes: tuple[int, ...], place: int) -> Rebuilt | None:
        """For a run of a region, or None if that is still to be solved."""
        if self.modules or self.spec == OFF:
            return NOTHING
        if share := self._shares.get((run, place)):
            return share.rebuilt if all(map(operator.le, sizes, share.sizes)) else None
        return self._solved.get(self._key(run, sizes, place))

    def guess_rebuilt(self, use: Use) -> Rebuilt:
        """Equal blocks get the same guess, unless the spec may name their modules."""
        key = use.flow, use.sizes, use.modules if isinstance(self.spec, PlanList) else None
        if key not in self._guesses:
            self._guesses[key] = guess(self.spec, use)
        return self._guesses[key]

    def checkpoints(self, graph: Hashable, sizes: tuple[int, ...], place: int) -> Checkpoints | None:
        """For a call that starts with this graph, or None if that is still to be solved."""
        return self._solved.get(self._key(graph, sizes, place)) if self.modules else {}

    def guess_checkpoints(self) -> Checkpoints:
        assert self.modules is not None
        named = self.modules.checkpoints_for(self.spec)
        return around_each_block(self.modules.classes) if named is None else named

    def with_rebuilt(self, selection: Selection, places: Mapping[Use, int]) -> "Choices":
        # A layer that runs twice in a call has one key, and its first run rebuilds the most, so that is entered last.
        last_first = [(use, selection.get(use, NOTHING)) for use in reversed(list(places))]
        if isinstance(self.spec, Budget) and len(set(places.values())) > 1:
            shares = {(use.key, places[use]): _Share(use.sizes, rebuilt) for use, rebuilt in last_first}
            return replace(self, _solved={}, _shares=shares)
        return self._with({self._key(use.key, use.sizes, 0): rebuilt for use, rebuilt in last_first})

    def with_checkpoints(self, chosen: Checkpoints, calls: Iterable["CallChoices"]) -> "Choices":
        return self._with({self._key(*call.first_graph, call.place): chosen for call in calls if call.first_graph})

    def _with(self, solved: Mapping[Hashable, Any]) -> "Choices":
        newest = deque([*self._solved.items(), *solved.items()], maxlen=max(MAX_CHOICES, len(solved)))
        return replace(self, _solved=dict(newest))

    def _key(self, run: Hashable, sizes: tuple[int, ...], place: int) -> Hashable:
        return run, sizes if depends_on_sizes(self.spec) else (), place if isinstance(self.spec, Budget) else 0


@dataclass(slots=True)
class CallChoices:
    """What one call recomputes. Its choices are fixed once it runs."""

    choices: Choices = field(default_factory=Choices)
    place: int = 0  # among the calls of its step
    checkpoints: Checkpoints | None = None  # that ortlab puts around modules in PyTorch; chosen at its first graph
    first_graph: tuple[Hashable, tuple[int, ...]] | None = None  # with its sizes
    is_checkpointing: bool = False  # at this moment
    has_guessed: bool = False  # since no step had shown this call yet
