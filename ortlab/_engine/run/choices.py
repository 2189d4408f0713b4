"""Carries a recompute spec from step to step."""

import operator
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ortlab._base.torch_internals.checkpoints import running_checkpoint
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.choosing import choose, complaint, guess
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.spec import budget_of
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import NOTHING, Selection, Use
from ortlab._engine.recording import Recording, Scope
from ortlab._step.plans import Checkpoints, Spec

from .program import GraphCall
from .region import RegionRun
from .variant import Variant

MAX_CHOICES = 20_000
_first_runs: weakref.WeakKeyDictionary[object, dict[Hashable, Any]] = weakref.WeakKeyDictionary()  # by checkpoint


class _Share(NamedTuple):
    """One run's part of a budget. It also serves smaller sizes, which stash less."""

    sizes: tuple[int, ...]
    rebuilt: Rebuilt


class Choices(ABC):
    """What a running call rebuilds, under one spec. A `Chooser` replaces it when a step has shown more.

    It gives the same answer for as long as it lives, so that code which a checkpoint repeats stashes the same.
    """

    def __init__(self, spec: Spec) -> None:
        budget = budget_of(spec)
        self.spec, self.is_budget = spec, budget is not None
        self._depends_on_sizes = budget is not None and not budget.is_share

    def rebuilt(self, call: Recording, site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Rebuilt:
        """A checkpoint around the wrapper calls it again in backward, when other choices may have replaced these."""
        return _as_in_first_run((site, scope, variant, sizes), self._rebuilt(call, site, scope, sizes, variant))

    def checkpoints(self, call: Recording, graph: GraphCall) -> Checkpoints:
        """They hold for the whole call, and for a checkpoint's second run of it."""
        if call.checkpoints is None:
            call.checkpoints = _as_in_first_run((graph.program, graph.scope), self._checkpoints(call, graph))
        return call.checkpoints

    def _rebuilt(self, call: Recording, site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Rebuilt:
        return NOTHING

    def _checkpoints(self, call: Recording, first: GraphCall) -> Checkpoints:
        return {}

    @abstractmethod
    def solved_for(self, calls: Sequence[Recording]) -> tuple["Choices", str]:
        """With the selection for a whole step in place of the guesses, and what is wrong with the spec for it."""


class RegionChoices(Choices):
    """For a model in ORT: what each run of a region rebuilds."""

    def __init__(
        self, spec: Spec, chosen: dict[Hashable, Rebuilt] | None = None, shares: dict[Hashable, _Share] | None = None
    ) -> None:
        super().__init__(spec)
        self._chosen = chosen or {}  # by run and, if they matter, its sizes
        self._shares = shares or {}  # where several calls share a budget: by run and place in the step
        self._guesses: dict[Hashable, Rebuilt] = {}

    def _key(self, run: Hashable, sizes: tuple[int, ...]) -> Hashable:
        return run, sizes if self._depends_on_sizes else ()

    def _rebuilt(self, call: Recording, site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Rebuilt:
        if self.spec == "off":
            return NOTHING
        run = site, scope, variant
        share = self._shares.get((run, call.place))
        if share and all(map(operator.le, sizes, share.sizes)):
            return share.rebuilt
        needs_share = self.is_budget and (call.place > 0 or share is not None)
        if not needs_share and (chosen := self._chosen.get(self._key(run, sizes))) is not None:
            return chosen
        call.has_guessed = True
        return self._guess(use_of(site, scope, sizes, variant), variant)

    def _guess(self, use: Use, variant: Variant) -> Rebuilt:
        """Equal blocks get the same guess, unless the spec may name their modules."""
        key = variant, use.sizes, None if isinstance(self.spec, str) else use.modules
        if key not in self._guesses:
            self._guesses[key] = guess(self.spec, use)
        return self._guesses[key]

    def solved_for(self, calls: Sequence[Recording]) -> tuple["RegionChoices", str]:
        places = {use: call.place for call in calls for use in uses_of(call).values()} if self.spec != "off" else {}
        if not places:
            return self, ""
        selection = choose(self.spec, list(places))
        return self._with_selection(selection, places), complaint(self.spec, list(places), selection)

    def _with_selection(self, selection: Selection, places: Mapping[Use, int]) -> "RegionChoices":
        # A layer that runs twice in a call has one key, and its first run rebuilds the most, so that is entered last.
        last_first = [(use, selection.get(use, NOTHING)) for use in reversed(list(places))]
        if self.is_budget and len(set(places.values())) > 1:
            shares: dict[Hashable, _Share] = {
                (use.key, places[use]): _Share(use.sizes, rebuilt) for use, rebuilt in last_first
            }
            return RegionChoices(self.spec, {}, shares)
        chosen = dict(self._chosen) if len(self._chosen) < MAX_CHOICES else {}
        chosen.update((self._key(use.key, use.sizes), rebuilt) for use, rebuilt in last_first)
        return RegionChoices(self.spec, chosen, self._shares)


def _as_in_first_run(key: Hashable, chosen: Any) -> Any:
    checkpoint = running_checkpoint()
    return chosen if checkpoint is None else _first_runs.setdefault(checkpoint, {}).setdefault(key, chosen)


def modules_of(site: Site, scope: Scope) -> tuple[str, ...]:
    return tuple(scope.path(origin.modules[-1][0]) for origin in site.origins)


def use_of(site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Use:
    flow = variant.flow
    weights = frozenset(name for name, resident in zip(flow.inputs, variant.resident, strict=True) if resident)
    costs = Costs(flow.graph, site.fragment.bind(sizes))
    classes = {scope.path(name): kind for origin in set(site.origins) for name, kind in origin.modules}
    operators = tuple(operator_name(call.target) for call in site.fragment.calls)
    return Use((site, scope, variant), flow, sizes, costs, modules_of(site, scope), weights, {}, classes, operators)


def region_runs(*calls: Recording) -> Iterator[tuple[GraphCall, Site, RegionRun]]:
    for event in (event for call in calls for event in call.events):
        if isinstance(event, GraphCall):
            for step, run in zip(event.program.steps, event.runs, strict=False):
                if isinstance(step, Site) and isinstance(run, RegionRun):
                    yield event, step, run


def uses_of(*calls: Recording) -> dict[tuple[int, Site], Use]:
    """The runs that stash, by their event's moment and their site. Each knows which memory it shares with others."""
    uses = {}
    for event, site, run in region_runs(*(each for call in calls for each in call.runs_with_stash)):
        if run.variant and run.differentiable:
            sizes = tuple(event.sizes[symbol] for symbol in site.fragment.symbols)
            use = uses[event.moment, site] = use_of(site, event.scope, sizes, run.variant)
            flow, bindings = use.flow, event.bindings
            visible = zip(
                [*flow.inputs, flow.root(flow.joint.forward_outputs[0])], [*site.operands, site.result], strict=True
            )
            use.buffers = {
                name: (event.buffer(value), meta.info(bindings).nbytes)
                for name, value in visible
                if name not in use.weights and (meta := value.storages[0].meta or value.meta)
            }
    return uses
