"""The panel's experiments. Each is short and undoes itself, so the user's cells can run between any two."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

import ortlab
from ortlab._base.errors import OrtlabError, OrtlabWarning
from ortlab._base.nested import named_tensors
from ortlab._capture.state import state_of
from ortlab._engine import providers
from ortlab._engine.recompute.spec import OFF, Peak, RecomputeSpec, parse_spec
from ortlab._step.plans import CurvePoint, Plan, Spec, StashSummary
from ortlab._step.step import Step
from ortlab._tools import inspection
from ortlab._tools.arguments import NEVER_CALLED
from ortlab._tools.comparison.findings import Memory, Sample, plan_repeats, typical
from ortlab._tools.comparison.measure.bench import SYNTHETIC, Bench, Engaged, Run, Task, copy_inputs
from ortlab._tools.comparison.measure.contenders import recomputing, spell
from ortlab._tools.comparison.measure.memory import measure_memory
from ortlab._tools.comparison.measure.profiles import profile
from ortlab._tools.inspection import HeldStep
from ortlab._tools.snapshot import Snapshot

_TURNS = 3
_SETTINGS = bool, float, str  # of a module's attributes. A whole number is more likely a counter.


@dataclass(frozen=True, slots=True)
class Mode:
    """Where the panel's toggles stand."""

    training: bool
    gradients: bool
    ort: bool
    provider: str | None = None

    @property
    def recomputes(self) -> bool:
        return self.ort and self.gradients


@dataclass(frozen=True, slots=True)
class Prediction:
    """What a mode and a recompute spec would keep, known without running them."""

    spec: Spec
    step: Step
    timed: Callable[[], Step]  # gives it with the times of its nodes, and does not touch the model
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

    def call(self, model: torch.nn.Module, run: Run) -> None:
        run.output = [model(*args, **kwargs) for args, kwargs in run.inputs[0]]
        self._differentiate(run)

    def _find_loss(self, output: Any) -> tuple[torch.Tensor | None, str]:
        losses = [Task._find_loss(self, each)[0] for each in output]
        found = [loss.sum() for loss in losses if loss is not None]
        return (sum(found[1:], found[0]), "the calls' losses") if len(found) == len(losses) else (None, SYNTHETIC)


class Trials:
    """All that a panel knows of its model: it predicts, measures and chooses through this, while it is open.

    All three go by its own steps, on the inputs that it opened with, and never by the user's calls since.
    """

    def __init__(self, wrapped: torch.nn.Module, loss: Callable[[Any], torch.Tensor] | None) -> None:
        if isinstance(wrapped, HeldStep):
            raise TypeError("the panel runs its step again, so it needs a wrapped model, not a recorded step")
        last = inspection.last_step(wrapped)
        if not last.inputs:
            failure = last.describe().error
            raise OrtlabError(f"no call has worked yet; the last raised {failure}" if failure else NEVER_CALLED)
        self.wrapped = wrapped
        self.engine = state_of(wrapped).engine
        self._plain = ortlab.unwrap(wrapped)
        calls = tuple(map(copy_inputs, last.inputs))
        self._task = Task(calls[0], loss) if len(calls) == 1 else _SeveralCalls((calls, {}), loss)
        shapes = ", ".join(str(list(tensor.shape)) for tensor in named_tensors(calls).values())
        self.inputs_in_words = shapes if len(calls) == 1 else f"{shapes}, in {len(calls)} calls"
        step = last.describe()
        self.first_mode = Mode(step.training, step.grad_enabled, ort=True, provider=self.options["provider"])
        self.providers = providers.names_for(wrapped.parameters())
        device = providers.device_among(wrapped.parameters()).type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._wrappers: dict[str | None, torch.nn.Module] = {}  # of its own, for other providers than the user's
        self._steps: dict[Mode, HeldStep] = {}
        self._plain_steps: dict[Mode, Step] = {}
        self._outside: list[Any] | None = [] if loss is None else None  # what the loss uses; None until looked for
        self._own_graphs = 0  # that its steps made the user's wrapper trace
        self._seen_make_up = self._make_up()
        self._seen_history = self._history()
        is_in_ort = self._step_in(self.first_mode).describe().regions
        self.wrapped_name = "ORT" if is_in_ort else "ortlab"  # which leaves some models wholly to PyTorch

    @property
    def options(self) -> dict[str, Any]:
        return asdict(self.engine.options)

    @property
    def has_changed(self) -> bool:
        """Whether the model is no longer the one that was measured, as after freezing a layer."""
        return self._make_up() != self._seen_make_up

    def catch_up(self) -> bool:
        """Forgets its steps if they might go otherwise now, and says whether it did."""
        if not self.has_changed and self._history() == self._seen_history:
            return False
        for known in self._steps, self._plain_steps, self._wrappers:
            known.clear()
        self._seen_make_up = self._make_up()
        self._seen_history = self._history()
        return True

    def _make_up(self) -> list[object]:
        weights = [(each.shape, each.dtype, each.device, each.requires_grad) for each in self._plain.parameters()]
        members = [(name, value) for each in self._plain.modules() for name, value in vars(each).items()]
        settings = [repr(value) for name, value in members if type(value) in _SETTINGS and name != "training"]
        return [weights, list(map(type, self._plain.modules())), settings, self.options | {"recompute": None}]

    def _history(self) -> tuple[int, object]:
        """Any other change shows as a new trace in the user's own calls. A peak is met only by a step."""
        return self.engine.graphs_traced - self._own_graphs, isinstance(self.spec, Peak) and self.spec

    @property
    def spec(self) -> RecomputeSpec:
        return self.engine.options.recompute

    def choose(self, spec: Spec, mode: Mode) -> None:
        """A budget is judged by the step that is shown."""
        with inspection.keeping_last_step(self.wrapped, self._step_in(replace(mode, gradients=True, ort=True))):
            inspection.set_recompute(self.wrapped, spec)

    def kind(self, mode: Mode) -> str:
        place = f"{self.wrapped_name} on {mode.provider}" if mode.provider else self.wrapped_name
        words = place if mode.ort else "PyTorch", "train" if mode.training else "eval"
        return " · ".join(words if mode.gradients else (*words, "no_grad"))

    def label(self, mode: Mode) -> str:
        recompute = f" · {spell({'recompute': self.spec})}" if mode.recomputes and self.spec != "off" else ""
        return self.kind(mode) + recompute

    def predict(self, mode: Mode, preset: str | None = None) -> Prediction:
        """Runs a step only in a mode that has not been seen."""
        spec = parse_spec(preset or self.spec)
        if not mode.ort:
            if mode not in self._plain_steps:
                with self._bench(mode) as bench:
                    self._plain_steps[mode] = profile(bench, bench.plain)
            step = self._plain_steps[mode]
            return Prediction(spec, step, lambda: step)
        held = self._step_in(mode)
        step = held.describe(spec)
        timed = partial(held.describe, spec, timed=True)
        if not mode.recomputes:
            return Prediction(spec, step, timed)
        table = held.plans(spec)
        plans = tuple(table)
        if mode != self.first_mode and self.first_mode.recomputes:
            # A choice applies to the model in its own mode, which would refuse a plan that only this mode has.
            known = {plan.name for plan in self._step_in(self.first_mode).plans(OFF)}
            plans = tuple(plan for plan in plans if plan.name in known)
        return Prediction(spec, step, timed, plans, table.summary)

    def curve(self, mode: Mode) -> tuple[CurvePoint, ...]:
        return self._step_in(mode).plans(self.spec).curve

    def measure(self, mode: Mode) -> Generator[None, None, Point]:
        """Yields between experiments."""
        engaged = self._engaged(mode)
        with self._bench(mode) as bench:
            repeats = plan_repeats(bench.fresh_step(engaged).seconds)
        samples: list[Sample] = []
        for index in range(_TURNS):
            yield
            with self._bench(mode) as bench:
                samples += bench.turn(engaged, index, repeats)
        yield
        with self._bench(mode) as bench:
            memory = measure_memory(bench, engaged)
            extra = inspection.plans(self._wrapper(mode)).summary.extra_seconds if mode.recomputes else 0.0
        return Point(mode, self.kind(mode), self.label(mode), typical(samples), memory, extra)

    def _step_in(self, mode: Mode) -> HeldStep:
        if mode not in self._steps:
            with self._bench(mode) as bench:
                bench.fresh_step(self._engaged(mode))
                self._steps[mode] = inspection.last_step(self._wrapper(mode))
        return self._steps[mode]

    def _wrapper(self, mode: Mode) -> torch.nn.Module:
        if mode.provider == self.options["provider"]:
            return self.wrapped
        if mode.provider not in self._wrappers:
            options: dict[str, Any] = self.options | {"provider": mode.provider}
            self._wrappers[mode.provider] = ortlab.wrap(self._plain, **options)
        return self._wrappers[mode.provider]

    def _engaged(self, mode: Mode) -> Engaged:
        if not mode.ort:
            return lambda: nullcontext(self._plain)
        return partial(recomputing, partial(self._wrapper, mode), self.spec)

    @contextmanager
    def _bench(self, mode: Mode) -> Iterator[Bench]:
        graphs = self.engine.graphs_traced
        with (
            inspection.keeping_last_step(self._wrapper(mode)),
            Snapshot(self._plain, self._outside or ()) as snapshot,
            torch.set_grad_enabled(mode.gradients),
            torch.autocast(*self._autocast),
            warnings.catch_warnings(action="ignore", category=OrtlabWarning),
        ):
            bench = Bench(self._plain, self._task, snapshot, training=mode.training)
            if self._outside is None:
                bench.scouting_step()
                self._outside = snapshot.outside if mode.gradients else None
            yield bench
        self._own_graphs += self.engine.graphs_traced - graphs
