"""The panel's experiments. Each is short and undoes itself, so the user's cells can run between any two."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import ortlab
from ortlab._base.errors import OrtlabError, OrtlabWarning
from ortlab._base.nested import named_tensors
from ortlab._step.plans import CurvePoint, Plan, Spec, StashSummary
from ortlab._step.step import Step
from ortlab._tools import inspection
from ortlab._tools.arguments import NEVER_CALLED
from ortlab._tools.comparison.findings import Memory, Sample
from ortlab._tools.comparison.measure.bench import Bench
from ortlab._tools.comparison.measure.contenders import as_it_is, spell
from ortlab._tools.comparison.measure.task import SYNTHETIC, Run, StepListener, Task, copy_inputs
from ortlab._tools.comparison.timing import plan_repeats, typical
from ortlab._tools.held_step import HeldStep
from ortlab._tools.snapshot import Snapshot

_TURNS = 3


@dataclass(frozen=True, slots=True)
class Mode:
    """Where the panel's three toggles stand."""

    training: bool
    gradients: bool
    ort: bool

    @property
    def recomputes(self) -> bool:
        return self.ort and self.gradients


@dataclass(frozen=True, slots=True)
class Prediction:
    """What a mode and a recompute spec would keep, known without running them."""

    step: Step
    plans: tuple[Plan, ...] = ()
    summary: StashSummary | None = None  # where recompute applies


@dataclass(frozen=True, slots=True)
class Point:
    """One measured setting in the panel's trail."""

    mode: Mode
    kind: str  # the mode in words
    label: str  # and the recompute spec
    seconds: float
    memory: Memory
    recompute_seconds: float  # the estimated part of `seconds`


class _SeveralCalls(Task):
    """Calls that share one backward pass. Its arguments are the (args, kwargs) of each."""

    def run(self, model: Any, listener: StepListener | None = None) -> Run:
        def call_all(*calls: Any) -> list[Any]:
            return [model(*args, **kwargs) for args, kwargs in calls]

        return super().run(call_all, listener)  # type: ignore[arg-type]

    def _find_loss(self, output: Any) -> tuple[torch.Tensor | None, str]:
        losses = [Task._find_loss(self, each)[0] for each in output]
        found = [loss.sum() for loss in losses if loss is not None]
        return (sum(found[1:], found[0]), "the calls' losses") if len(found) == len(losses) else (None, SYNTHETIC)


class Trials:
    """All that a panel knows of its model: it predicts, measures and chooses through this, while it is open."""

    def __init__(self, wrapped: torch.nn.Module, loss: Callable[[Any], torch.Tensor] | None) -> None:
        if inspection.is_step(wrapped):
            raise TypeError("the panel runs its step again, so it needs a wrapped model, not a recorded step")
        last = inspection.last_step(wrapped)
        if not last.inputs:
            raise OrtlabError(NEVER_CALLED)
        self.wrapped = wrapped
        self._plain = ortlab.unwrap(wrapped)
        calls = tuple(copy_inputs((tuple(args), dict(kwargs))) for args, kwargs in last.inputs)
        self._task = Task(calls[0], loss) if len(calls) == 1 else _SeveralCalls((calls, {}), loss)
        shapes = ", ".join(str(list(tensor.shape)) for tensor in named_tensors(calls).values())
        self.inputs_in_words = shapes if len(calls) == 1 else f"{shapes}, in {len(calls)} calls"
        step = inspection.describe(last)
        self.first_mode = Mode(step.training, step.grad_enabled, ort=True)
        self.wrapped_name = "ORT" if step.regions else "ortlab"  # which leaves some models wholly to PyTorch
        self._steps: dict[Mode, HeldStep] = {self.first_mode: last}
        self._plain_steps: dict[Mode, Step] = {}
        self._outside: list[Any] | None = [] if loss is None else None  # what the loss uses; None until looked for

    @property
    def spec(self) -> Spec:
        return inspection.recompute_of(self.wrapped)

    @property
    def listeners(self) -> list[Callable[[], None]]:
        """They are called after the model's recompute spec has changed."""
        return inspection.on_recompute(self.wrapped)

    @property
    def transitions(self) -> list[tuple[str, str, float]]:
        return [(each.reason, ", ".join(each.needed), each.seconds) for each in ortlab.transitions(self.wrapped)]

    def choose(self, spec: Spec) -> None:
        inspection.set_recompute(self.wrapped, spec)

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
        held = self._step_in(mode)
        spec = spec or self.spec
        step = inspection.describe(held, recompute=spec)
        if not mode.recomputes:
            return Prediction(step)
        table = inspection.plans_under(held, spec)
        plans = tuple(table)
        if mode != self.first_mode and self.first_mode.recomputes:
            # A choice applies to the model in its own mode, which would refuse a plan that only this mode has.
            known = {plan.name for plan in inspection.plans_under(self._steps[self.first_mode], "off")}
            plans = tuple(plan for plan in plans if plan.name in known)
        return Prediction(step, plans, table.summary)

    def profile(self, mode: Mode) -> Step:
        if not mode.ort:
            return self.predict(mode).step
        return inspection.describe(self._step_in(mode), recompute=self.spec, timed=True)

    def curve(self, mode: Mode) -> tuple[CurvePoint, ...]:
        return tuple(inspection.plans_under(self._step_in(mode), self.spec).curve)

    def measure(self, mode: Mode) -> Generator[None, None, Point]:
        """Yields between experiments."""
        engaged = as_it_is(self.wrapped if mode.ort else self._plain)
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
            extra = inspection.plans(self.wrapped).summary.extra_seconds if mode.recomputes else 0.0
        return Point(mode, self.kind(mode), self.label(mode), typical(samples), memory, extra)

    def _step_in(self, mode: Mode) -> HeldStep:
        if mode not in self._steps:
            with self._bench(mode) as bench:
                bench.fresh_step(as_it_is(self.wrapped))
                self._steps[mode] = inspection.last_step(self.wrapped)
        return self._steps[mode]

    @contextmanager
    def _bench(self, mode: Mode) -> Iterator[Bench]:
        with (
            inspection.keeping_last_step(self.wrapped),
            Snapshot(self._plain, self._outside or ()) as snapshot,
            torch.set_grad_enabled(mode.gradients),
            warnings.catch_warnings(action="ignore", category=OrtlabWarning),
        ):
            bench = Bench(self._plain, self._task, snapshot, training=mode.training)
            if self._outside is None:
                bench.scouting_step()
                self._outside = snapshot.outside if mode.gradients else None
            yield bench
