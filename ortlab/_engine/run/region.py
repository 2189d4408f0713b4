"""A region: one fragment, wherever it occurs. Builds what a call needs, and says when PyTorch must run it."""

import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from ortlab._base.errors import OrtlabWarning, StrictError, first_line, report_own_fault, user_stacklevel
from ortlab._base.ort_internals import EngineFailure
from ortlab._base.readable import is_readable
from ortlab._base.torch_internals.tracing import private_autograd
from ortlab._engine.call_log import Build, CallLog
from ortlab._engine.lower.table import Unsupported
from ortlab._engine.op_log import Detail, OpLog
from ortlab._engine.options import Options
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import NOTHING
from ortlab._engine.rows.backward import Skipping
from ortlab._ir.fragment import Fragment
from ortlab._ir.regime import Conditions, Regime

from . import memory
from .check import Trial, has_zero_gradient
from .function import Ties, run_differentiably
from .in_pytorch import Logbook
from .runner import Doubted, Runner
from .skipper import RowCounts
from .variant import MAX_SIZES, NO_MEMORY, Sized, Variant

MAX_VARIANTS = 16  # for one region: sets of trainable inputs
MAX_RUNNERS = 8  # for one variant: recompute choices and thread counts

_LONGEST_GIST = 160  # characters of an error from ORT
_DOUBTED = "its input holds NaN, infinity or a value out of range, on which an ORT kernel differs from PyTorch's"


class RegionRun(NamedTuple):
    """How one call ran a region."""

    variant: Variant | None  # None if PyTorch ran it
    rebuilt: Rebuilt
    reason: str
    logs: tuple[OpLog, ...]  # one, or in PyTorch one for each call of the fragment
    is_quicker: bool = False  # PyTorch ran it because fast=True measured that to be quicker
    skipping: Skipping | None = None
    counts: RowCounts | None = None  # filled by its backward pass, if that skips rows

    @property
    def differentiable(self) -> bool:
        return any(log.differentiable for log in self.logs)


class _Key(NamedTuple):
    """What tells the variants of a region apart."""

    wanted: tuple[int, ...]  # the inputs that need a gradient
    source: str
    conditions: Conditions  # under which the graph is the right one


class Region:
    """One fragment with all that was built for it. Every place that has the fragment shares it."""

    def __init__(self, fragment: Fragment, resident: tuple[bool, ...]) -> None:
        self.fragment, self.resident = fragment, resident
        self._variants: dict[_Key, Variant | str] = {}  # or why there is none
        self._keys: dict[Hashable, _Key] = {}  # of each kind of call seen lately
        self._logbook = Logbook()

    def __call__(
        self,
        inputs: list[torch.Tensor],
        sizes: tuple[int, ...],
        options: Options,
        call_log: CallLog,
        choose: Callable[[Variant], Rebuilt],
    ) -> tuple[torch.Tensor, RegionRun]:
        wanted = tuple([at for at, each in enumerate(inputs) if each.requires_grad]) if torch.is_grad_enabled() else ()
        source = options.source if wanted else ""
        kind = wanted, source, sizes, options.strict
        if (key := self._keys.get(kind)) is None:
            key = self._find(wanted, source, Regime(self.fragment.bind(sizes), options.strict), call_log)
            if len(self._keys) >= MAX_SIZES:
                self._keys.clear()
            self._keys[kind] = key
        variant = self._variants[key]
        if isinstance(variant, str):
            return self._in_pytorch(inputs, sizes, call_log, variant, options.strict)
        sized = variant.sized(sizes)
        if sized.obstacle or not all(map(is_readable, inputs)):
            return self._in_pytorch(inputs, sizes, call_log, sized.obstacle or NO_MEMORY, options.strict)
        if not sized.holds_indices(inputs):
            return self._in_pytorch(inputs, sizes, call_log, "an index is out of range", strict=False)
        rebuilt = choose(variant) if variant.joint.receivers else NOTHING
        try:
            is_due = variant.checks.is_due(sized.elements, call_log)
            if is_due and (failure := self._check(variant, rebuilt, inputs, sized, call_log)):
                self._variants[key] = failure
                return self._in_pytorch(inputs, sizes, call_log, failure, options.strict)
            runner = self._runner(variant, rebuilt, sized, call_log)
            if options.fast and not rebuilt and not options.strict:
                variant.timing = variant.timing or Trial(variant, runner, inputs, sized).measure()
                if variant.timing.favours_pytorch:
                    result, run = self._in_pytorch(inputs, sizes, call_log, str(variant.timing), strict=False)
                    return result, run._replace(is_quicker=True)
            log = OpLog(bool(runner.receivers), node_values={} if Detail.VALUES in call_log.detail else None)
            if runner.receivers:
                ties = Ties(log, call_log.backward.hook(), call_log.detail, options.strict, {})
                skipping = runner.skipper.skipping if runner.skipper else None
                run = RegionRun(variant, rebuilt, "", (log,), False, skipping, ties.counts)
                return run_differentiably(runner, sized, ties, *inputs)[0], run
            with torch.no_grad():
                return runner.forward(inputs, sized, values=log.node_values)[0], RegionRun(variant, rebuilt, "", (log,))
        except Doubted:
            return self._in_pytorch(inputs, sizes, call_log, _DOUBTED, strict=False)

    def _in_pytorch(
        self, inputs: list[torch.Tensor], sizes: tuple[int, ...], call_log: CallLog, reason: str, strict: bool
    ) -> tuple[torch.Tensor, RegionRun]:
        if strict:
            raise StrictError(f"strict=True, but a region would stay in PyTorch: {reason}")
        key = sizes, torch.is_grad_enabled(), tuple([each.requires_grad for each in inputs])
        result, logs = self._logbook.run_fragment(key, self.fragment, inputs, self.fragment.bind(sizes), call_log)
        return result, RegionRun(None, NOTHING, reason, logs)

    def _find(self, wanted: tuple[int, ...], source: str, regime: Regime, call_log: CallLog) -> _Key:
        fitting = (key for key in self._variants if key[:2] == (wanted, source) and regime.meets(key.conditions))
        return next(fitting, None) or self._build(wanted, source, regime, call_log)

    def _cause_of_build(self, wanted: tuple[int, ...], source: str) -> str:
        if any(key[:2] == (wanted, source) for key in self._variants):
            return "a size passed the limit beyond which it is worked on in parts, or strict changed"
        if wanted and {key.source for key in self._variants} - {source, ""}:
            return "the source of gradients changed"
        return "other inputs need gradients"

    def _build(self, wanted: tuple[int, ...], source: str, regime: Regime, call_log: CallLog) -> _Key:
        start, cause = time.perf_counter(), self._cause_of_build(wanted, source)
        try:
            variant: Variant | str = Variant(self.fragment, self.resident, wanted, source, regime)
        except Unsupported as reason:
            variant = _failed(f"its graph could not be built ({reason})", call_log)
        except MemoryError:
            raise
        except Exception as error:
            variant = report_own_fault(error, "building a graph")
        if len(self._variants) >= MAX_VARIANTS:
            del self._variants[next(iter(self._variants))]
            self._keys.clear()
            call_log.note(f"A region reached its bound of {MAX_VARIANTS} gradient graphs, and dropped the oldest.")
        key = _Key(wanted, source, regime.conditions)
        self._variants[key] = variant
        call_log.builds.append(
            Build("gradient graph" if wanted else "forward graph", cause, time.perf_counter() - start)
        )
        return key

    def _runner(self, variant: Variant, rebuilt: Rebuilt, sized: Sized, call_log: CallLog) -> Runner:
        key = rebuilt, variant.threads, memory.uses_arena
        runner = variant.runners.get(key)
        if runner is None:
            start = time.perf_counter()
            is_new_choice = all(known[0] != rebuilt for known in variant.runners)
            cause = "the recompute choice changed" if is_new_choice else "the number of threads changed"
            if len(variant.runners) >= MAX_RUNNERS:
                del variant.runners[next(iter(variant.runners))]
                call_log.note(f"A region reached its bound of {MAX_RUNNERS} sets of sessions, and dropped the oldest.")
            runner = variant.runners[key] = Runner(variant, rebuilt, sized)
            if memory.uses_arena and (len(variant.runners) > 1 or not call_log.builds):
                call_log.builds.append(Build("session", cause, time.perf_counter() - start))
        return runner

    def _check(
        self, variant: Variant, rebuilt: Rebuilt, inputs: Sequence[torch.Tensor], sized: Sized, call_log: CallLog
    ) -> str:
        """Why the variant cannot be trusted, or "". An error in PyTorch's run, or a lack of memory, goes through."""
        start = time.perf_counter()
        with private_autograd():
            try:
                trial = Trial(variant, self._runner(variant, rebuilt, sized, call_log), inputs, sized)
            except EngineFailure as error:
                self.fragment.run([each.detach().clone() for each in inputs], sized.bindings)
                return _failed(f"ORT could not open it ({_gist(error)})", call_log)
            expected = trial.expected()
            try:
                fault = trial.disagreement(expected)
            except EngineFailure as error:
                fault = _gist(error)
        if fault:
            return _failed(f"ORT disagreed with PyTorch when it was checked: {fault}", call_log)
        variant.checks.passed(sized.elements, call_log, has_zero_gradient(expected))
        if call_log.builds:
            last = call_log.builds[-1]
            call_log.builds[-1] = Build(last.kind, last.cause, last.seconds + time.perf_counter() - start)
        return ""


def _failed(reason: str, call_log: CallLog) -> str:
    call_log.note(f"A region stays in PyTorch because {reason}.")
    warnings.warn(f"ortlab left a region in PyTorch because {reason}", RegionRejected, stacklevel=user_stacklevel())
    return reason


class RegionRejected(OrtlabWarning):
    """The allowlist let through something that ORT could not do."""


def _gist(error: Exception) -> str:
    return first_line(error)[:_LONGEST_GIST]
