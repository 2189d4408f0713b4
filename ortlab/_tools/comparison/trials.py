"""The panel's experiments. Each is short and undoes itself, so the user's cells can run between any two."""

import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ortlab._base.errors import OrtlabWarning
from ortlab._base.nested import named_tensors
from ortlab._capture.state import state_of
from ortlab._engine.recording import Recording
from ortlab._step.plans import CurvePoint, Plan, Spec, StashSummary
from ortlab._step.step import Step
from ortlab._tools.comparison.compare import last_inputs
from ortlab._tools.comparison.measure.bench import Bench
from ortlab._tools.comparison.measure.contenders import as_it_is, spell
from ortlab._tools.comparison.measure.state import Snapshot
from ortlab._tools.comparison.measure.task import Task
from ortlab._tools.comparison.measure.tensors import copy_inputs
from ortlab._tools.comparison.measure.timing import plan_repeats
from ortlab._tools.comparison.records import Memory, Sample
from ortlab._tools.comparison.speed import typical
from ortlab._tools.inspection import describe, keeping_last_step, plans, set_recompute

_TURNS = 3


@dataclass(frozen=True, slots=True)
class Mode:
    training: bool
    gradients: bool
    ort: bool

    @property
    def recomputes(self) -> bool:
        return self.ort and self.gradients


@dataclass(frozen=True, slots=True)
class Prediction:
    step: Step
    plans: tuple[Plan, ...] = ()
    summary: StashSummary | None = None  # where recompute applies


@dataclass(frozen=True, slots=True)
class Point:
    mode: Mode
    kind: str  # the mode in words
    label: str  # and the recompute spec
    seconds: float
    memory: Memory
    recompute_seconds: float  # the estimated part of `seconds`


class Trials:
    def __init__(self, wrapped: torch.nn.Module, loss: Callable[[Any], torch.Tensor] | None) -> None:
        self.wrapped, self.state = wrapped, state_of(wrapped)
        self._task = Task(copy_inputs(last_inputs(wrapped)), loss)
        last = self.state.engine.last
        assert last is not None  # the inputs came from that call
        self.first_mode = Mode(last.training, last.grad_enabled, ort=True)
        self._recordings: dict[Mode, Recording] = {self.first_mode: last}
        self._lock = threading.RLock()  # the graph asks for its profile from the thread of its own clicks
        self._plain_steps: dict[Mode, Step] = {}
        self._outside: list[Any] | None = [] if loss is None else None  # what the loss uses; None until looked for

    @property
    def spec(self) -> Spec:
        return self.state.engine.options.recompute

    @property
    def listeners(self) -> list[Callable[[], None]]:
        """They are called after the model's recompute spec has changed."""
        return self.state.engine.listeners

    @property
    def transitions(self) -> list[tuple[str, str, float]]:
        return [(each.reason, ", ".join(each.needed), each.seconds) for each in self.state.transitions]

    @property
    def inputs_in_words(self) -> str:
        return ", ".join(str(list(tensor.shape)) for tensor in named_tensors(self._task.inputs).values())

    wrapped_name = "ORT"

    def choose(self, spec: Spec) -> None:
        set_recompute(self.wrapped, spec)

    def kind(self, mode: Mode) -> str:
        words = self.wrapped_name if mode.ort else "PyTorch", "train" if mode.training else "eval"
        return " · ".join(words if mode.gradients else (*words, "no_grad"))

    def label(self, mode: Mode) -> str:
        if mode.recomputes and self.spec != "off":
            return f"{self.kind(mode)} · {spell({'recompute': self.spec})}"
        return self.kind(mode)

    def predict(self, mode: Mode, spec: Spec | None = None) -> Prediction:
        """Runs a step only in a mode that has not been seen."""
        if not mode.ort:
            if mode not in self._plain_steps:
                with self._bench(mode) as bench:
                    self._plain_steps[mode] = bench.plain_profile()
            return Prediction(self._plain_steps[mode])
        with self._as_last(mode):
            step = describe(self.wrapped, recompute=spec or self.spec)
            if not mode.recomputes:
                return Prediction(step)
            options = self.state.engine.options
            self.state.engine.options = replace(options, recompute=spec or self.spec)
            try:
                table = plans(self.wrapped)
            finally:
                self.state.engine.options = options
            return Prediction(step, tuple(table), table.summary)

    def profile(self, mode: Mode) -> Step:
        if not mode.ort:
            return self.predict(mode).step
        with self._as_last(mode):
            return describe(self.wrapped, recompute=self.spec, timed=True)

    def curve(self, mode: Mode) -> tuple[CurvePoint, ...]:
        with self._as_last(mode):
            return tuple(plans(self.wrapped).curve)

    def measure(self, mode: Mode) -> Generator[None, None, Point]:
        """Yields between experiments."""
        engaged = as_it_is(self.wrapped if mode.ort else self.state.model)
        with self._bench(mode) as bench:
            repeats = plan_repeats(bench.fresh_step(engaged).sample().total)
        samples: list[Sample] = []
        for index in range(_TURNS):
            yield
            with self._bench(mode) as bench:
                samples += bench.turn(engaged, index, repeats)
        yield
        with self._bench(mode) as bench:
            memory = bench.memory(engaged)
            extra = plans(self.wrapped).summary.extra_seconds if mode.recomputes else 0.0
        return Point(mode, self.kind(mode), self.label(mode), typical(samples), memory, extra)

    @contextmanager
    def _as_last(self, mode: Mode) -> Iterator[None]:
        if mode not in self._recordings:
            with self._bench(mode) as bench:
                bench.fresh_step(as_it_is(self.wrapped))
        with self._keeping_last():
            self.state.engine.steps.add(self._recordings[mode])
            yield

    @contextmanager
    def _keeping_last(self) -> Iterator[None]:
        with self._lock, keeping_last_step(self.wrapped):
            yield

    @contextmanager
    def _bench(self, mode: Mode) -> Iterator[Bench]:
        model, last = self.state.model, self.state.engine.last
        with (
            self._keeping_last(),
            Snapshot(model, self._outside or ()) as snapshot,
            torch.set_grad_enabled(mode.gradients),
            warnings.catch_warnings(action="ignore", category=OrtlabWarning),
        ):
            bench = Bench(model, self._task, snapshot, training=mode.training)
            if self._outside is None:
                bench.scouting_step()
                self._outside = snapshot.outside if mode.gradients else None
            yield bench
            if (recording := self.state.engine.last) and recording is not last:
                self._recordings[mode] = recording
