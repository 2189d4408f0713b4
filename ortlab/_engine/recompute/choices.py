"""What a running call looks up: the selections that have been solved so far, under one spec."""

import operator
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ortlab._base.torch_internals.autograd import running_checkpoint
from ortlab._engine import stopwatch
from ortlab._engine.origins import Scope
from ortlab._engine.partition.regions import Site
from ortlab._step.plans import Checkpoints

from .modules import ModuleTree, around_each_block
from .region_solver import guess
from .spec import OFF, Budget, PlanList, RecomputeSpec, depends_on_sizes
from .stash import Dataflow, Rebuilt
from .uses import NOTHING, Selection, Use

MAX_CHOICES = 20_000
_first_runs: weakref.WeakKeyDictionary[object, dict[Hashable, Any]] = weakref.WeakKeyDictionary()  # by checkpoint
# One run's sizes, and its part of a budget that several calls share. That also serves smaller sizes, which stash less.
_Share = tuple[tuple[int, ...], Rebuilt]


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
            largest, rebuilt = share
            return rebuilt if all(map(operator.le, sizes, largest)) else None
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

    def with_rebuilt(self, selection: Selection, places: Mapping[Use, int]) -> "Choices":
        # A layer that runs twice in a call has one key, and its first run rebuilds the most, so that is entered last.
        last_first = [(use, selection.get(use, NOTHING)) for use in reversed(list(places))]
        if isinstance(self.spec, Budget) and len(set(places.values())) > 1:
            shares = {(use.key, places[use]): (use.sizes, rebuilt) for use, rebuilt in last_first}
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

    def rebuilt_in(self, site: Site, scope: Scope, sizes: tuple[int, ...], flow: Dataflow) -> Rebuilt:
        """The values that this run of a region leaves out of its stash."""
        if (rebuilt := self.choices.rebuilt((site, scope, flow), sizes, self.place)) is None:
            self.has_guessed = True
            with stopwatch.building():
                rebuilt = self.choices.guess_rebuilt(Use.of(site, scope, sizes, flow))
        return _as_in_first_run((site, scope, flow, sizes), rebuilt)

    def checkpoints_in(self, graph: Hashable, sizes: Iterable[int]) -> Checkpoints:
        """The modules that the call checkpoints. Its first graph decides, since that tells its mode and sizes."""
        if self.checkpoints is None:
            self.first_graph = graph, tuple(sizes)
            chosen = self.choices.checkpoints(*self.first_graph, self.place)
            if chosen is None and (modules := self.choices.modules):
                self.has_guessed = True
                named = modules.checkpoints_for(self.choices.spec)
                chosen = around_each_block(modules.classes) if named is None else named
            self.checkpoints = _as_in_first_run(graph, chosen)
        return self.checkpoints


def _as_in_first_run(key: Hashable, chosen: Any) -> Any:
    """A checkpoint around the wrapper calls it again in backward, by when the choices may have been replaced."""
    checkpoint = running_checkpoint()
    return chosen if checkpoint is None else _first_runs.setdefault(checkpoint, {}).setdefault(key, chosen)
