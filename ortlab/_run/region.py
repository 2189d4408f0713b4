"""A region: one fragment, wherever it occurs. Builds what a call needs, and says when PyTorch must run it."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._errors import OrtlabWarning, StrictError, user_stacklevel
from .._ir.fragment import Fragment
from .._options import Options
from .._recompute.stash import Rebuilt
from .._recompute.uses import NOTHING
from .._recording import Build, Recording
from .._torch_internals.tracing import private_autograd
from . import memory
from .check import Trial
from .function import run_differentiably
from .runner import Doubted, Runner
from .session import is_readable
from .variant import Sized, Variant

MAX_VARIANTS = 16  # for one region: sets of trainable inputs
MAX_RUNNERS = 8  # for one variant: recompute choices and thread counts

_DOUBTED = "its input holds NaN, infinity or a value out of range, on which an ORT kernel differs from PyTorch's"


class RegionRun(NamedTuple):
    variant: Variant | None  # None if PyTorch ran it
    rebuilt: Rebuilt
    reason: str
    differentiable: bool


class Region:
    def __init__(self, fragment: Fragment, resident: tuple[bool, ...]) -> None:
        self.fragment, self.resident = fragment, resident
        self._variants: dict[tuple[tuple[int, ...], str], Variant | str] = {}  # or why there is none

    def __call__(
        self,
        inputs: list[torch.Tensor],
        sizes: tuple[int, ...],
        options: Options,
        recording: Recording,
        choose: Callable[[Variant], Rebuilt],
    ) -> tuple[torch.Tensor, RegionRun]:
        wanted = tuple([at for at, each in enumerate(inputs) if each.requires_grad]) if torch.is_grad_enabled() else ()
        key = wanted, options.source if wanted else ""
        variant = self._variants.get(key) or self._build(key, recording)
        if isinstance(variant, str):
            return self._in_pytorch(inputs, sizes, variant, options.strict)
        sized = variant.sized(sizes)
        if sized.has_empty or not all(map(is_readable, inputs)):
            return self._in_pytorch(inputs, sizes, "one of its tensors has no memory that ORT can read", options.strict)
        if not sized.holds_indices(inputs):
            return self._in_pytorch(inputs, sizes, "an index is out of range", strict=False)
        rebuilt = choose(variant) if variant.joint.receivers else NOTHING
        try:
            if not variant.is_checked and (failure := self._check(variant, rebuilt, inputs, sized, recording)):
                self._variants[key] = failure
                return self._in_pytorch(inputs, sizes, failure, options.strict)
            runner = self._runner(variant, rebuilt, sized, recording)
            if options.fast and not rebuilt and not options.strict:
                variant.timing = variant.timing or Trial(variant, runner, inputs, sized).measure()
                if variant.timing.favours_pytorch:
                    return self._in_pytorch(inputs, sizes, str(variant.timing), strict=False)
            if runner.receivers:
                return run_differentiably(runner, sized, *inputs)[0], RegionRun(variant, rebuilt, "", True)
            with torch.no_grad():
                return runner.forward(inputs, sized)[0], RegionRun(variant, rebuilt, "", False)
        except Doubted:
            return self._in_pytorch(inputs, sizes, _DOUBTED, strict=False)

    def _in_pytorch(
        self, inputs: list[torch.Tensor], sizes: tuple[int, ...], reason: str, strict: bool
    ) -> tuple[torch.Tensor, RegionRun]:
        if strict:
            raise StrictError(f"strict=True, but a region would stay in PyTorch: {reason}")
        result = self.fragment.run(inputs, self.fragment.bind(sizes))
        return result, RegionRun(None, NOTHING, reason, result.requires_grad)

    def _build(self, key: tuple[tuple[int, ...], str], recording: Recording) -> Variant | str:
        start, (wanted, source) = time.perf_counter(), key
        sources = {source for _, source in self._variants}
        cause = (
            "the source of gradients changed" if wanted and sources - {source, ""} else "other inputs need gradients"
        )
        try:
            variant: Variant | str = Variant(self.fragment, self.resident, wanted, source)
        except Exception as error:
            variant = _failed(f"its graph could not be built ({_first_line(error)})", recording)
        if len(self._variants) >= MAX_VARIANTS:
            del self._variants[next(iter(self._variants))]
            recording.note(f"A region reached its bound of {MAX_VARIANTS} gradient graphs, and dropped the oldest.")
        self._variants[key] = variant
        recording.builds.append(
            Build("gradient graph" if wanted else "forward graph", cause, time.perf_counter() - start)
        )
        return variant

    def _runner(self, variant: Variant, rebuilt: Rebuilt, sized: Sized, recording: Recording) -> Runner:
        key = rebuilt, variant.threads, memory.pooled
        runner = variant.runners.get(key)
        if runner is None:
            start = time.perf_counter()
            is_new_choice = all(known[0] != rebuilt for known in variant.runners)
            cause = "the recompute choice changed" if is_new_choice else "the number of threads changed"
            if len(variant.runners) >= MAX_RUNNERS:
                del variant.runners[next(iter(variant.runners))]
                recording.note(f"A region reached its bound of {MAX_RUNNERS} sets of sessions, and dropped the oldest.")
            runner = variant.runners[key] = Runner(variant, rebuilt, sized)
            if memory.pooled and (len(variant.runners) > 1 or not recording.builds):
                recording.builds.append(Build("session", cause, time.perf_counter() - start))
        return runner

    def _check(
        self, variant: Variant, rebuilt: Rebuilt, inputs: Sequence[torch.Tensor], sized: Sized, recording: Recording
    ) -> str:
        """Why the variant cannot be trusted, or "". An error in PyTorch's run is the user's, and goes through."""
        start = time.perf_counter()
        with private_autograd():
            try:
                trial = Trial(variant, self._runner(variant, rebuilt, sized, recording), inputs, sized)
            except Exception as error:
                self.fragment.run([each.detach().clone() for each in inputs], sized.bindings)
                return _failed(f"ORT could not open it ({_first_line(error)})", recording)
            expected = trial.in_pytorch()
            try:
                fault = trial.disagreement(expected)
            except Doubted:
                raise
            except Exception as error:
                fault = _first_line(error)
        if fault:
            return _failed(f"ORT disagreed with PyTorch when it was checked: {fault}", recording)
        variant.is_checked = True
        if recording.builds:
            last = recording.builds[-1]
            recording.builds[-1] = Build(last.kind, last.cause, last.seconds + time.perf_counter() - start)
        return ""


def _failed(reason: str, recording: Recording) -> str:
    recording.note(f"A region stays in PyTorch because {reason}.")
    warnings.warn(f"ortlab left a region in PyTorch because {reason}", RegionRejected, stacklevel=user_stacklevel())
    return reason


class RegionRejected(OrtlabWarning):
    """The allowlist let through something that ORT could not do."""


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
