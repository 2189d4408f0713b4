"""A region: one fragment, wherever it occurs. Builds what a call needs, and says when PyTorch must run it."""

import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from cachetools import FIFOCache

from ortlab._base.errors import first_line, report_own_fault
from ortlab._base.ort_internals import EngineFailure, is_readable
from ortlab._base.torch_internals.tracing import private_autograd, profiled_as
from ortlab._engine import providers, stopwatch
from ortlab._engine.call_log import Build, CallLog
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.lower.table import Unsupported
from ortlab._engine.op_log import Detail, NodeValues, OpLog
from ortlab._engine.options import Options
from ortlab._engine.origins import Origin, Scope
from ortlab._engine.partition.regions import Site
from ortlab._engine.providers.base import Placement
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import NOTHING
from ortlab._engine.rows.backward import Skipping
from ortlab._ir.fragment import Fragment
from ortlab._ir.regime import Conditions, Regime
from ortlab._step.blocks import common_module
from ortlab._step.units import first_few

from .autograd import BackwardContext, run_differentiably
from .check import CheckSchedule, RegionCheck, has_zero_gradient
from .eager import EagerRunner
from .rows import RowCounts
from .runner import NotFinite, Runner
from .variant import MAX_RUNNERS, MAX_SIZES, NO_MEMORY, Sized, Variant

MAX_VARIANTS = 16  # for one region: sets of trainable inputs
_Key = tuple[tuple[int, ...], str, Conditions]  # of a variant: the wanted inputs, the source, and when it is right

_LONGEST_GIST = 160  # characters of an error from ORT
_OUT_OF_RANGE = Fallback(Cause.VALUES, "an index is out of range")
_NOT_FINITE = Fallback(
    Cause.VALUES, "its input holds NaN, infinity or a value out of range, on which an ORT kernel differs from PyTorch's"
)


class SiteCall(NamedTuple):
    """What a region is given each time that a call comes to one of its sites."""

    inputs: list[torch.Tensor]
    sizes: tuple[int, ...]  # of the fragment's symbols
    options: Options
    log: CallLog
    site: Site
    scope: Scope


class RegionRun(NamedTuple):
    """How one call ran a region: through a variant, or in PyTorch for a reason."""

    variant: Variant | None
    logs: tuple[OpLog, ...]  # one, or in PyTorch one for each call of the fragment
    rebuilt: Rebuilt = NOTHING
    skipping: Skipping | None = None
    counts: RowCounts | None = None  # filled by its backward pass, if that skips rows
    fallback: Fallback | None = None

    @property
    def differentiable(self) -> bool:
        return any(log.differentiable for log in self.logs)


class _Built(NamedTuple):
    """A variant, with what its region has checked and opened for it."""

    variant: Variant
    checks: CheckSchedule
    runners: FIFOCache[tuple[Rebuilt, int, bool], Runner]


class Region:
    """One fragment with all that was built for it. Every place that has the fragment shares it."""

    def __init__(self, fragment: Fragment, resident: tuple[bool, ...], placement: Placement) -> None:
        self.fragment = fragment
        self.resident = resident
        self._built = FIFOCache[_Key, _Built | Fallback](MAX_VARIANTS)
        self._by_kind = FIFOCache[Hashable, _Built | Fallback](MAX_SIZES)  # for each kind of call seen lately
        self._eager = EagerRunner()
        self._place(placement)

    def _place(self, placement: Placement) -> None:
        self.provider, self.provider_reason = placement
        self._handicap = self.provider.handicap(self.fragment)
        self._built.clear()
        self._by_kind.clear()

    def run(self, call: SiteCall) -> tuple[torch.Tensor, RegionRun]:
        try:
            outcome = self._in_ort(call)
        except NotFinite:
            outcome = _NOT_FINITE
        return self.in_pytorch(call, outcome) if isinstance(outcome, Fallback) else outcome

    def in_pytorch(self, call: SiteCall, fallback: Fallback) -> tuple[torch.Tensor, RegionRun]:
        inputs, sizes, options, call_log, *_ = call
        fallback.permit(options.strict and self.provider.computes, "strict=True, but a region would stay in PyTorch")
        key = sizes, torch.is_grad_enabled(), tuple([each.requires_grad for each in inputs])
        result, logs = self._eager.run_fragment(key, self.fragment, inputs, self.fragment.bind(sizes), call_log)
        return result, RegionRun(None, logs, fallback=fallback)

    def _in_ort(self, call: SiteCall) -> tuple[torch.Tensor, RegionRun] | Fallback:
        inputs, sizes, options, call_log, site, scope = call
        if self._handicap and options.heeds_handicap_of(self.provider):
            providers.recommend_for_handicap(self.provider)
            return Fallback(Cause.SPEED, self._handicap)
        built = self.built_for(wanted_inputs(inputs), sizes, options, call_log)
        if isinstance(built, Fallback):
            return built
        variant = built.variant
        sized = variant.sized(sizes)
        if sized.fallback or not all(map(is_readable, inputs)):
            return sized.fallback or NO_MEMORY
        if not sized.holds_indices(inputs):
            return _OUT_OF_RANGE
        has_backward = bool(variant.joint.receivers)
        rebuilt = call_log.recompute.rebuilt_in(site, scope, sizes, variant.flow) if has_backward else NOTHING
        is_due = built.checks.is_due(sized.elements, call_log)
        if is_due and (fault := self._check(built, rebuilt, inputs, sized, call_log)):
            if placement := providers.instead_of(self.provider, self.fragment, fault):
                self._place(placement)
                return self._in_ort(call)
            rejection = self._built[variant.wanted, variant.source, variant.conditions] = _rejected(fault, call_log)
            self._by_kind.clear()
            return rejection
        runner = self._runner(built, rebuilt, sized, call_log)
        if options.fast and not rebuilt and not options.strict:
            if variant.timing is None:
                with stopwatch.building():
                    variant.timing = RegionCheck(variant, runner, inputs, sized).measure()
            if variant.timing.fallback:
                return variant.timing.fallback
        name = partial(_region_name, site.origins, scope)
        is_measured = call_log.detail & (Detail.VALUES | Detail.LAYERS)
        log = OpLog(bool(runner.receivers), node_values=NodeValues(call_log.detail) if is_measured else None)
        if runner.receivers:
            context = BackwardContext(log, call_log.backward.hook(), call_log.detail, options.strict, {}, name)
            skipping = runner.skipper.skipping if runner.skipper else None
            run = RegionRun(variant, (log,), rebuilt, skipping, context.counts)
            with profiled_as(name):
                return run_differentiably(runner, sized, context, *inputs)[0], run
        with torch.no_grad(), profiled_as(name):
            return runner.forward(inputs, sized, values=log.node_values)[0], RegionRun(variant, (log,))

    def built_for(
        self, wanted: tuple[int, ...], sizes: tuple[int, ...], options: Options, call_log: CallLog
    ) -> _Built | Fallback:
        """Builds the variant if need be, but opens and checks nothing."""
        source = options.source if wanted else ""
        kind = wanted, source, sizes, options.strict
        if (built := self._by_kind.get(kind)) is None:
            regime = Regime(self.provider.builds_for(self.fragment), self.fragment.bind(sizes), options.strict)
            fitting = (key for key in self._built if key[:2] == (wanted, source) and regime.meets(key[2]))
            key = next(fitting, None) or self._build(wanted, source, regime, call_log)
            built = self._by_kind[kind] = self._built[key]
        return built

    def _cause_of_build(self, wanted: tuple[int, ...], source: str) -> str:
        if any(key[:2] == (wanted, source) for key in self._built):
            return "a size passed the limit beyond which it is worked on in parts, or strict changed"
        if wanted and {other for _, other, _ in self._built} - {source, ""}:
            return "the source of gradients changed"
        return "other inputs need gradients"

    def _build(self, wanted: tuple[int, ...], source: str, regime: Regime, call_log: CallLog) -> _Key:
        start = time.perf_counter()
        cause = self._cause_of_build(wanted, source)
        built: _Built | Fallback
        try:
            with stopwatch.building():
                variant = Variant(self.fragment, self.resident, wanted, source, regime)
            built = _Built(variant, CheckSchedule(variant), FIFOCache(MAX_RUNNERS))
        except Unsupported as reason:
            built = _rejected(f"its graph could not be built ({reason})", call_log)
        except MemoryError:
            raise
        except Exception as error:
            built = Fallback(Cause.OWN_FAULT, report_own_fault(error, "building a graph"))
        if len(self._built) == MAX_VARIANTS:
            self._by_kind.clear()
            call_log.note(f"A region reached its bound of {MAX_VARIANTS} gradient graphs, and dropped the oldest.")
        key = wanted, source, regime.conditions
        self._built[key] = built
        seconds = time.perf_counter() - start
        call_log.builds.append(Build("gradient graph" if wanted else "forward graph", cause, seconds))
        return key

    @staticmethod
    def _runner(built: _Built, rebuilt: Rebuilt, sized: Sized, call_log: CallLog) -> Runner:
        variant, _, runners = built
        key = rebuilt, variant.threads, variant.provider.uses_arena
        runner = runners.get(key)
        if runner is None:
            start = time.perf_counter()
            is_new_choice = all(known[0] != rebuilt for known in runners)
            cause = "the recompute choice changed" if is_new_choice else "the number of threads changed"
            if len(runners) == MAX_RUNNERS:
                call_log.note(f"A region reached its bound of {MAX_RUNNERS} sets of sessions, and dropped the oldest.")
            with stopwatch.building():
                runner = runners[key] = Runner(variant, rebuilt, sized)
            if variant.provider.uses_arena and (len(runners) > 1 or not call_log.builds):
                call_log.builds.append(Build("session", cause, time.perf_counter() - start))
        return runner

    def _check(
        self, built: _Built, rebuilt: Rebuilt, inputs: Sequence[torch.Tensor], sized: Sized, call_log: CallLog
    ) -> str:
        """Why the variant cannot be trusted, or "". An error in PyTorch's run, or a lack of memory, goes through."""
        start = time.perf_counter()
        with stopwatch.building(), private_autograd():
            try:
                check = RegionCheck(built.variant, self._runner(built, rebuilt, sized, call_log), inputs, sized)
            except EngineFailure as error:
                self.fragment.run([each.detach().clone() for each in inputs], sized.bindings)
                return f"ORT could not open it ({_gist(error)})"
            expected = check.expected()
            try:
                fault = check.disagreement(expected)
            except EngineFailure as error:
                fault = _gist(error)
        if fault:
            return f"ORT disagreed with PyTorch when it was checked: {fault}"
        check.runner.rest()
        built.checks.passed(sized.elements, call_log, has_zero_gradient(expected))
        if call_log.builds:
            last = call_log.builds[-1]
            call_log.builds[-1] = Build(last.kind, last.cause, last.seconds + time.perf_counter() - start)
        return ""


def wanted_inputs(inputs: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Those that need a gradient."""
    return tuple([at for at, each in enumerate(inputs) if each.requires_grad]) if torch.is_grad_enabled() else ()


def _region_name(origins: Sequence[Origin], scope: Scope) -> str:
    """For torch.profiler: the module around all of a region or, if that is the whole model, those within it."""
    paths = list(dict.fromkeys(map(scope.module_of, origins)))
    return f"ortlab: {common_module(paths) or first_few(list(filter(None, paths)), 8) or origins[0].modules[0][1]}"


def _rejected(reason: str, call_log: CallLog) -> Fallback:
    call_log.note(f"A region stays in PyTorch because {reason}.")
    return Fallback.rejected(reason)


def _gist(error: Exception) -> str:
    return first_line(error)[:_LONGEST_GIST]
