"""Predicts a rehearsed step's memory and extra time under a recompute spec."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ortlab._base.errors import OrtlabError
from ortlab._engine.fallback import Fallback
from ortlab._engine.recompute.checkpoint_solver import CheckpointSolver, Savings
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.region_solver import RegionSolver
from ortlab._engine.recompute.spec import CHEAP, LAYERS, OFF, Budget, Peak, RecomputeSpec, depends_on_sizes
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import NOTHING, Use
from ortlab._engine.run.variant import Variant
from ortlab._engine.tape import Tape, TapeSizes
from ortlab._step.memory import Footprint
from ortlab._step.plans import Checkpoints

from .passes import RegionPasses, idle_pads
from .timeline import Lifetimes, Timeline, UpdateCost, Way

_CHECK_SHARE = 0.25  # of the memory that backward takes besides the stash; an allowance
_LEAST_STEP = 0.004  # of the stash, by which a budget is lowered on the way to a peak


@dataclass(frozen=True)
class Outcome:
    """Of one spec at one size."""

    timeline: Timeline
    nbytes: np.ndarray
    stash_bytes: int
    extra_seconds: float
    problem: str  # why the spec is wrong for this step, or ""
    checkpoints: Checkpoints | None = None  # if PyTorch rebuilds

    @functools.cached_property
    def peak(self) -> int:
        return round(self.timeline.in_use(self.nbytes).max())

    @property
    def first_peak(self) -> int:
        """In a wrapper's first step, PyTorch runs each region beside ORT. That raises the peak."""
        if self.checkpoints is not None:
            return self.peak
        passing = self.peak - self.timeline.between_steps(self.nbytes) - self.stash_bytes
        return self.peak + round(_CHECK_SHARE * max(passing, 0))

    @property
    def footprint(self) -> Footprint:
        return self.timeline.footprint(self.nbytes)


class Forecast:
    """Made for one tape. If that has runs of regions, specs are for ORT; otherwise for PyTorch's checkpointing."""

    def __init__(self, tape: Tape, way: Way, update: UpdateCost) -> None:
        self._tape = tape
        self._savings = Savings(tape)
        self._way = way
        self._update = update
        self._runs = {each.region.at: each.region for each in tape.operations if each.region}
        self._timelines: dict[Hashable, Timeline] = {}
        self._passes: dict[Hashable, RegionPasses] = {}
        self._chosen: dict[Hashable, tuple[Any, str]] = {}  # a selection, and what is wrong with it
        self._use_of = functools.lru_cache(4096)(self._new_use)
        self._costs = functools.lru_cache(4096)(lambda each, sizes: Costs(each.flow.graph, each.fragment.bind(sizes)))
        self._value_bytes = functools.lru_cache(4096)(lambda passes, costs: passes.nbytes(costs.bindings))

    def outcome(self, spec: RecomputeSpec, sizes: TapeSizes, size_class: Hashable = None) -> Outcome:
        """Sizes of one `size_class` share the selection of a preset or a percentage, as the steps of a wrapper do."""
        if isinstance(spec, Peak):
            return self.outcome(self.spec_within(spec.limit, sizes), sizes)
        if size_class is None or depends_on_sizes(spec):
            size_class = sizes.nbytes.sum()
        if self._runs:
            return self._with_regions(spec, sizes, size_class)
        return self._with_checkpoints(spec, sizes, size_class)

    def spec_within(self, limit: float, sizes: TapeSizes) -> RecomputeSpec:
        """The cheapest spec whose peak is within the limit or, if there is none, the one with the lowest peak.

        Each byte less of stash lowers the peak by a byte at most, so the budget falls by what is still too much.
        """
        last = self.outcome(OFF, sizes)
        tried: dict[RecomputeSpec, Outcome] = {OFF: last}
        step = _LEAST_STEP * last.stash_bytes
        while last.peak > limit and last.stash_bytes and not last.problem:
            budget = max(0, last.stash_bytes - max(last.peak - limit, step))
            last = self.outcome(Budget.of_bytes(budget), sizes)
            step *= 1.5
            tried[Budget.of_bytes(max(budget, last.stash_bytes))] = last
        if len(tried) > 1:
            tried |= {preset: self.outcome(preset, sizes) for preset in (CHEAP, LAYERS)}
        return min(tried, key=lambda spec: (max(tried[spec].peak, limit), tried[spec].extra_seconds))

    def _with_checkpoints(self, spec: RecomputeSpec, sizes: TapeSizes, size_class: Hashable) -> Outcome:
        solver = CheckpointSolver(self._savings, sizes)
        key = spec, size_class
        if key not in self._chosen:
            chosen = solver.choose(spec)
            self._chosen[key] = chosen, solver.problem(spec, chosen)
        checkpoints, problem = self._chosen[key]
        stash = solver.stash_bytes(checkpoints)
        seconds = solver.extra_seconds(checkpoints)
        return Outcome(self._timeline(checkpoints, {}), sizes.nbytes, stash, seconds, problem, checkpoints)

    def _with_regions(self, spec: RecomputeSpec, sizes: TapeSizes, size_class: Hashable) -> Outcome:
        runs = {at: self._with_buffers(at, sizes) for at in sizes.symbols}
        uses = [use for at, use in runs.items() if self._runs[at].backward_at is not None]
        solver = RegionSolver(uses)
        key = spec, size_class, tuple(use.flow for use in uses)
        if key not in self._chosen:
            chosen = solver.choose(spec)
            self._chosen[key] = [chosen.get(use, NOTHING) for use in uses], solver.problem(spec, chosen)
        choices, problem = self._chosen[key]
        selection = dict(zip(uses, choices, strict=True))
        passes = {at: self._passes_of(at, use, selection.get(use, NOTHING)) for at, use in runs.items()}
        nbytes = np.concatenate([sizes.nbytes, *(self._value_bytes(passes[at], runs[at].costs) for at in runs)])
        stash = solver.stash_bytes(selection)
        seconds = solver.extra_seconds(selection)
        return Outcome(self._timeline({}, passes), nbytes, stash, seconds, problem)

    def _new_use(self, at: int, symbols: tuple[int, ...]) -> tuple[Use, Variant]:
        run = self._runs[at]
        if isinstance(variant := run.variant_at(symbols), Fallback):
            module = run.module or "the model"
            raise OrtlabError(f"at these sizes {module} would stay in PyTorch, because {variant.reason}")
        return replace(Use.of(run.site, run.scope, symbols, variant.flow), costs=self._costs(variant, symbols)), variant

    def _with_buffers(self, at: int, sizes: TapeSizes) -> Use:
        use, _ = self._use_of(at, sizes.symbols[at])
        operation = self._tape.operations[at]
        names = [*use.flow.inputs, use.flow.result]
        visible = zip(names, [*operation.reads, operation.made[0]], strict=True)
        buffers = {name: (index, round(sizes.nbytes[index])) for name, index in visible if name not in use.weights}
        return replace(use, buffers=buffers)

    def _passes_of(self, at: int, use: Use, rebuilt: Rebuilt) -> RegionPasses:
        """The form of the products, and where backward is split, change only slowly with the sizes."""
        _, variant = self._use_of(at, use.sizes)
        key = variant, rebuilt, round(math.log(math.prod(use.sizes), 4)), idle_pads(use.flow.graph, use.costs)
        if key not in self._passes:
            self._passes[key] = RegionPasses(variant, rebuilt, use.costs)
        return self._passes[key]

    def _timeline(self, checkpoints: Checkpoints, passes: dict[int, RegionPasses]) -> Timeline:
        key = frozenset(checkpoints.items()), tuple(passes.values())
        if key not in self._timelines:
            lifetimes = Lifetimes(self._savings, checkpoints, passes, self._way).all
            self._timelines[key] = Timeline(self._tape, lifetimes, self._update)
        return self._timelines[key]
