"""With `fast=True`, a model for which ORT saves less than a captured call costs runs as plain PyTorch.

The user's own loop is the benchmark. Its calls go both ways in turn, and each is timed up to the next, so that
backward counts too.
"""

import statistics
import time
from typing import Any

import torch

from ortlab._base.torch_internals.tracing import has_saved_tensor_hooks
from ortlab._engine.engine import Engine
from ortlab._engine.recording import Recording
from ortlab._step.units import format_seconds

WARM_CALLS = 12
TURNS = 8
_SMALL_GAIN = 1e-3  # seconds a step; about the most that capture adds to a call
_PAUSE = 4  # times the usual step. After one, the user may have changed the model, or want to see its graph.


class Shortcut:
    """Each wrapper has one, which sees every call while `fast=True`."""

    def __init__(self, model: torch.nn.Module, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._started = 0.0
        self._restart(None)

    def _restart(self, kind: Any) -> None:
        self._kind, self._calls = kind, 0
        self._steps: list[float] = []  # seconds, through ORT and plain in turn
        self._is_racing = False
        self._longest_step = 0.0  # that is no pause; 0 unless plain PyTorch has won
        self._plain: Recording | None = None

    @property
    def is_taken(self) -> bool:
        return self._longest_step > 0

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording | None:
        """The recording of a plain call, if this call is to be one."""
        previous, self._started = self._started, time.perf_counter()
        kind = [self._model.training, torch.is_grad_enabled(), self._engine.options]
        for each in (*args, *kwargs.values()):
            if type(each) is torch.Tensor and not each.is_nested:
                kind.append(each.shape)
        last = self._engine.last
        # A checkpoint, which shows as hooks, needs both of its runs to go the same way.
        if kind != self._kind or last is None or last.builds or has_saved_tensor_hooks():
            self._restart(kind)
        elif self.is_taken:
            return self._plain if self._started - previous < self._longest_step else None
        elif self._is_racing:
            return self._race(self._started - previous)
        self._calls += 1
        if self._calls == WARM_CALLS and last and self._may_race(last):
            self._is_racing = True
            self._plain = self._recording("fast=True was timing it against ORT")
        return None

    def _may_race(self, last: Recording) -> bool:
        options = self._engine.options
        return options.recompute == "off" and not options.strict and self._engine.measured_gain(last) < _SMALL_GAIN

    def _race(self, seconds: float) -> Recording | None:
        self._steps.append(seconds)
        if len(self._steps) < 2 * TURNS:
            return self._plain if len(self._steps) % 2 else None
        self._is_racing = False
        in_ort, plain = statistics.median(self._steps[::2]), statistics.median(self._steps[1::2])
        if plain >= in_ort:
            return None
        self._longest_step = _PAUSE * plain
        times = f"{format_seconds(plain)} a step that way, against {format_seconds(in_ort)} with ORT"
        self._plain = self._recording(f"fast=True measured {times}")
        return self._plain

    def _recording(self, reason: str) -> Recording:
        recording = self._engine.new_recording(self._model.training)
        recording.note_plain_call(reason)
        return recording
