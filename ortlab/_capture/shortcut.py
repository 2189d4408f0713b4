"""With `fast=True`, a model for which ORT saves less than a captured call costs runs as plain PyTorch.

The user's own loop is the benchmark. Its calls go both ways in turn, and each is timed up to the next, so that
backward counts too. The shortest step of each way is compared, since other work of the loop only ever adds time.
"""

import time
from typing import Any, NamedTuple

import torch

from ortlab._base.torch_internals.tracing import has_saved_tensor_hooks
from ortlab._engine.call_log import CallContext, CallLog
from ortlab._engine.engine import Engine
from ortlab._step.units import format_seconds


class RaceLength(NamedTuple):
    """How many calls go through ORT before a race, and how many the race takes."""

    warm_calls: int
    timed_calls: int


FOR_SHORT_STEPS, FOR_LONG_STEPS = RaceLength(12, 16), RaceLength(2, 8)
_LONG_STEP = 0.01  # seconds
_IS_PLAIN = False, True, True, False  # in turn; a loop that updates its weights every other step then favours neither
_PAUSE = 4  # times the usual step. After one, the user may have changed the model, or want to see its graph.


class Shortcut:
    """Each wrapper has one, which sees every call while `fast=True`."""

    def __init__(self, model: torch.nn.Module, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._started = 0.0
        self._restart(None)

    def _restart(self, kind: Any) -> None:
        self._kind = kind
        self._warm: list[float] = []  # the seconds of each step before the race
        self._length: RaceLength | None = None  # once the warm calls are over
        self._timed: list[float] | None = None  # the seconds of each step of the race, while it runs
        self._longest_step = 0.0  # that is no pause; 0 unless plain PyTorch has won
        self._plain: CallLog | None = None

    @property
    def is_taken(self) -> bool:
        return self._longest_step > 0

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallLog | None:
        """The log of a plain call, if this call is to be one."""
        previous, self._started = self._started, time.perf_counter()
        seconds, last = self._started - previous, self._engine.steps.last
        kind = [self._model.training, torch.is_grad_enabled(), self._engine.options]
        for each in (*args, *kwargs.values()):
            if type(each) is torch.Tensor and not each.is_nested:
                kind.append(each.shape)
        # A checkpoint, which shows as hooks, needs both of its runs to go the same way.
        if kind != self._kind or last is None or last.builds or has_saved_tensor_hooks():
            self._restart(kind)
        elif self._longest_step:
            return self._plain if seconds < self._longest_step else None
        elif self._length is None:
            self._warm_up(seconds, last)
        elif self._timed is not None:
            return self._race(self._timed, seconds, self._length.timed_calls)
        return None

    def _warm_up(self, seconds: float, last: CallLog) -> None:
        self._warm.append(seconds)
        length = FOR_LONG_STEPS if min(self._warm) > _LONG_STEP else FOR_SHORT_STEPS
        if len(self._warm) < length.warm_calls:
            return
        self._length, options = length, self._engine.options
        if options.recompute == "off" and not options.strict and not self._engine.clearly_gains(last):
            self._timed, self._plain = [], self._plain_call("fast=True was timing it against ORT")

    def _race(self, timed: list[float], seconds: float, calls: int) -> CallLog | None:
        timed.append(seconds)
        if len(timed) < calls:
            return self._plain if _is_plain(len(timed)) else None
        self._timed = None
        in_ort = min(each for turn, each in enumerate(timed) if not _is_plain(turn))
        plain = min(each for turn, each in enumerate(timed) if _is_plain(turn))
        if plain >= in_ort:
            return None
        self._longest_step = _PAUSE * plain
        times = f"{format_seconds(plain)} a step that way, against {format_seconds(in_ort)} with ORT"
        self._plain = self._plain_call(f"fast=True measured {times}")
        return self._plain

    def _plain_call(self, reason: str) -> CallLog:
        call_log = self._engine.new_call_log(CallContext(self._model.training))
        call_log.note_plain_call(reason)
        return call_log


def _is_plain(turn: int) -> bool:
    return _IS_PLAIN[turn % len(_IS_PLAIN)]
