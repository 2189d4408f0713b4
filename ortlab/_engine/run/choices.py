"""Carries a recompute spec from step to step."""

import weakref
from collections.abc import Hashable, Iterator

from ortlab._base.torch_internals.checkpoints import running_checkpoint
from ortlab._engine.partition.ops import Storage, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.choosing import guess
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.spec import budget_of
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import NOTHING, Selection, Use
from ortlab._engine.recording import Port, Recording, Scope
from ortlab._ir.fragment import leaves
from ortlab._step.plans import Spec

from .program import GraphCall
from .region import RegionRun
from .variant import Variant

MAX_CHOICES = 20_000
_first_runs: weakref.WeakKeyDictionary[object, dict[Hashable, Rebuilt]] = weakref.WeakKeyDictionary()  # by checkpoint


class Choices:
    """Gives the same answer for as long as it lives, so that code which a checkpoint repeats stashes the same."""

    def __init__(self, spec: Spec, chosen: dict[Hashable, Rebuilt] | None = None) -> None:
        self.spec, self._chosen = spec, chosen or {}
        self.has_guessed = False
        budget = budget_of(spec)
        self._by_size = bool(budget and not budget.is_share)
        self._guesses: dict[Hashable, Rebuilt] = {}

    def rebuilt(self, site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Rebuilt:
        """A checkpoint around the wrapper calls it again in backward, when other choices may have replaced these."""
        chosen = self._choose(site, scope, sizes, variant)
        if (checkpoint := running_checkpoint()) is None:
            return chosen
        return _first_runs.setdefault(checkpoint, {}).setdefault((site, scope, variant, sizes), chosen)

    def _choose(self, site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Rebuilt:
        if self.spec == "off":
            return NOTHING
        key = (site, scope, variant), sizes if self._by_size else ()
        if key not in self._chosen:
            use, self.has_guessed = _use(site, scope, sizes, variant), True
            alike = variant, sizes, None if isinstance(self.spec, str) else use.modules
            if alike not in self._guesses:
                self._guesses[alike] = guess(self.spec, use)
            self._chosen[key] = self._guesses[alike]
        return self._chosen[key]

    def settled(self, uses: list[Use], selection: Selection) -> "Choices":
        """With the selection made for a whole step in place of the guesses."""
        chosen = dict(self._chosen) if len(self._chosen) < MAX_CHOICES else {}
        for use in reversed(uses):  # a layer that runs twice has one key, and the first run rebuilds the most
            chosen[use.key, use.sizes if self._by_size else ()] = selection.get(use, NOTHING)
        return Choices(self.spec, chosen)


def modules_of(site: Site, scope: Scope) -> tuple[str, ...]:
    return tuple(scope.path(origin.modules[-1][0]) for origin in site.origins)


def _use(site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Use:
    flow = variant.flow
    weights = frozenset(name for name, resident in zip(flow.inputs, variant.resident, strict=True) if resident)
    costs = Costs(flow.graph, site.fragment.bind(sizes))
    return Use((site, scope, variant), flow, sizes, costs, modules_of(site, scope), weights)


def region_runs(recording: Recording) -> Iterator[tuple[tuple[int, int], GraphCall, Site, RegionRun]]:
    """Each run of a region, with the index of its event and of its step there."""
    for index, event in enumerate(recording.events):
        if isinstance(event, GraphCall):
            for at, (step, run) in enumerate(zip(event.program.steps, event.runs, strict=True)):
                if isinstance(step, Site) and isinstance(run, RegionRun):
                    yield (index, at), event, step, run


def uses_of(recording: Recording) -> dict[tuple[int, int], Use]:
    """The runs that stash, each knowing which memory it shares with the others."""
    uses = {}
    for (index, at), event, site, run in region_runs(recording):
        if run.variant and run.differentiable:
            sizes = tuple(event.sizes[symbol] for symbol in site.fragment.symbols)
            use = uses[index, at] = _use(site, event.scope, sizes, run.variant)
            flow, bindings = use.flow, event.bindings
            visible = zip(
                [*flow.inputs, flow.root(flow.joint.forward_outputs[0])], [*site.operands, site.result], strict=True
            )
            use.buffers = {
                name: (_identity(recording, index, value), meta.info(bindings).nbytes)
                for name, value in visible
                if name not in use.weights and (meta := value.storages[0].meta or value.meta)
            }
    return uses


def _identity(recording: Recording, index: int, value: Value) -> Hashable:
    """Follows a value's memory back through the graphs that only passed it on."""
    event: GraphCall = recording.events[index]
    storage: Storage = value.storages[0]
    source: Port | int | None = next((made for each, made in event.sources.items() if storage in each.storages), None)
    if source is None:
        return index, storage
    if isinstance(source, tuple) and isinstance(earlier := recording.events[source[0]], GraphCall):
        outputs = leaves(earlier.program.outputs[source[1]], Value)
        return _identity(recording, source[0], outputs[0]) if outputs and outputs[0].storages else source
    return source
