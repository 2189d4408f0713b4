"""What `fast=True` does: it times ORT and PyTorch in turn, and leaves in PyTorch what is quicker there.

Each region is timed on its first call. If the regions then save less than a captured call costs, whole calls are timed
too, in the user's own loop: each up to the next, so that backward counts.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ortlab._base.errors import warn
from ortlab._base.torch_internals.autograd import saved_tensor_hooks
from ortlab._base.torch_internals.tracing import private_autograd
from ortlab._engine.call_log import CallLog
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import now
from ortlab._engine.options import Options
from ortlab._engine.recompute.spec import OFF
from ortlab._step.units import format_seconds


class TimingPlan(NamedTuple):
    """How many calls go through ORT before whole calls are timed, and how many are then timed."""

    warm_calls: int
    timed_calls: int


FOR_SHORT_STEPS = TimingPlan(12, 16)
FOR_LONG_STEPS = TimingPlan(2, 8)
_LONG_STEP = 0.01  # seconds
_REGION_TURNS = 3
_CLEARLY_QUICKER = 0.9
_COST_OF_A_CALL = 1e-3  # seconds; about the most that capture adds
_COST_BETWEEN_REGIONS = 0.15  # share of a step, where ORT's threads and PyTorch's often take over from each other
_IS_PLAIN = False, True, True, False  # in turn; a loop that updates its weights every other step then favours neither
_PAUSE = 4  # times the usual step. After one, the user may have changed the model, or want to see its graph.
_BEING_TIMED = Fallback(Cause.SPEED, "fast=True was timing it against ORT")
_SLOW_KERNELS = (
    "ORT's kernels are slower than PyTorch's for this model on this machine. "
    "`ortlab runtime` in a terminal says whether another runtime would suit it better."
)
_SMALL_MODEL = (
    "ORT saves this model less than a call of the wrapper costs. "
    "Try a larger batch, or train the plain model, ortlab.unwrap(model)."
)


@dataclass
class Timing:
    """The shortest times of one piece of work on either side. Other work on the machine only ever adds time."""

    ort: float = math.inf
    pytorch: float = math.inf

    def add(self, seconds: float, in_pytorch: bool) -> None:
        if in_pytorch:
            self.pytorch = min(self.pytorch, seconds)
        else:
            self.ort = min(self.ort, seconds)

    @cached_property
    def fallback(self) -> Fallback | None:
        """For a region that PyTorch is to run, once both sides have been timed."""
        return Fallback(Cause.SPEED, str(self)) if self.pytorch < _CLEARLY_QUICKER * self.ort else None

    def __str__(self) -> str:
        return f"fast=True measured {format_seconds(self.pytorch)} in PyTorch against {format_seconds(self.ort)} in ORT"


def time_region(in_ort: Callable[[], object], in_pytorch: Callable[[], object]) -> Timing:
    """Each runs forward and backward, and returns when its device is done."""
    timing = Timing()
    with private_autograd():
        for turn in range(_REGION_TURNS):
            timing.add(_seconds(in_ort), in_pytorch=False)
            timing.add(_seconds(in_pytorch), in_pytorch=True)
            if turn == 0 and timing.pytorch >= max(10 * timing.ort, 0.1):  # so far behind needs no second look
                break
    return timing


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Tuner:
    """Chooses the side for whole calls. Each engine has one, which sees every call while `fast=True`."""

    def __init__(self, time_of_regions: Callable[[CallLog], Timing | None]) -> None:
        """`time_of_regions` adds up those that a call ran in ORT. None means that the call is to stay there."""
        self._time_of_regions = time_of_regions
        self._started = 0.0
        self._has_told = False
        self._restart(None)

    def _restart(self, kind: Any) -> None:
        self._kind = kind
        self._warm: list[float] = []  # the seconds of each step before any is timed
        self._plan: TimingPlan | None = None  # once the warm calls are over
        self._timing: Timing | None = None  # while calls are being timed
        self._turn = 0
        self._cause = _SLOW_KERNELS  # if ORT should lose
        self._verdict: Fallback | None = None  # if plain PyTorch has won
        self._longest_step = 0.0  # that is no pause

    @property
    def prefers_pytorch(self) -> bool:
        return self._verdict is not None

    def choose(
        self, training: bool, arguments: Iterable[Any], options: Options, last: CallLog | None
    ) -> Fallback | None:
        """Why this call is to be plain PyTorch, if it is."""
        if self._plan is None or self._timing:
            now()  # waits for a GPU, as long as steps are being timed
        previous = self._started
        self._started = time.perf_counter()
        seconds = self._started - previous
        kind = [training, torch.is_grad_enabled(), options]
        kind += [each.shape for each in arguments if type(each) is torch.Tensor and not each.is_nested]
        # A checkpoint, which shows as hooks, needs both of its runs to go the same way.
        if kind != self._kind or last is None or last.builds or saved_tensor_hooks():
            self._restart(kind)
        elif self._verdict:
            return self._verdict if seconds < self._longest_step else None
        elif self._plan is None:
            self._warm_up(seconds, options, last)
        elif self._timing:
            return self._take_turn(self._timing, seconds, self._plan.timed_calls)
        return None

    def _warm_up(self, seconds: float, options: Options, last: CallLog) -> None:
        self._warm.append(seconds)
        plan = FOR_LONG_STEPS if min(self._warm) > _LONG_STEP else FOR_SHORT_STEPS
        if len(self._warm) < plan.warm_calls:
            return
        self._plan = plan
        regions = self._time_of_regions(last) if options.recompute == OFF and not options.strict else None
        if regions and regions.pytorch - regions.ort <= max(_COST_OF_A_CALL, _COST_BETWEEN_REGIONS * regions.pytorch):
            self._timing = Timing()
            if 0 < regions.ort <= regions.pytorch:
                self._cause = _SMALL_MODEL

    def _take_turn(self, timing: Timing, seconds: float, calls: int) -> Fallback | None:
        timing.add(seconds, _IS_PLAIN[self._turn % len(_IS_PLAIN)])
        self._turn += 1
        if self._turn < calls:
            return _BEING_TIMED if _IS_PLAIN[self._turn % len(_IS_PLAIN)] else None
        self._timing = None
        if timing.pytorch < timing.ort:
            self._longest_step = _PAUSE * timing.pytorch
            times = f"{format_seconds(timing.pytorch)} a step that way, against {format_seconds(timing.ort)} with ORT"
            self._verdict = Fallback(Cause.SPEED, f"fast=True measured {times}")
            self.tell_of_loss(f"this model in PyTorch, having measured {times}")
        return self._verdict

    def tell_of_loss(self, where: str) -> None:
        if not self._has_told:
            self._has_told = True
            warn(f"fast=True now runs {where}. {self._cause}")
