"""The course of a comparison: each stage takes every contender in turn, and one that fails drops out."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import psutil
import torch

from ortlab import __version__
from ortlab._base.errors import OrtlabError, OrtlabWarning
from ortlab._base.nested import named_inputs
from ortlab._capture.state import state_of
from ortlab._engine.recompute.spec import parse_spec
from ortlab._ir.precision import dtype_name
from ortlab._step.step import skipping_in_words
from ortlab._step.units import first_few, format_bytes
from ortlab._tools.doctor.packages import runtime_versions
from ortlab._tools.doctor.probe import processor
from ortlab._tools.inspection import describe, plans
from ortlab._tools.progress import Progress
from ortlab._tools.snapshot import Snapshot, random_states

from .findings import Agreement, Entry, Findings, Setup, SweepPoint
from .measure.agreement import Float64Run, differences, not_finite
from .measure.bench import Bench
from .measure.contenders import Contender
from .measure.gauges import gauge_for
from .measure.profiles import by_module
from .measure.task import Task, resize
from .timing import plan_profiles, plan_repeats, plan_rounds, typical

_SWEEP_ROUNDS = 3


@dataclass(frozen=True, slots=True)
class Extent:
    """How much one comparison measures."""

    rounds: int | None
    repeats: int | None
    memory: bool
    sweep: tuple[tuple[str, int], ...]
    train: int


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


class Experiment:
    """One run of `compare`: it takes the contenders through each stage, and gives the findings."""

    def __init__(
        self, model: torch.nn.Module, task: Task, contenders: list[Contender], extent: Extent, progress: Progress
    ) -> None:
        self._model = model
        self._contenders = contenders
        self._extent = extent
        self._progress = progress
        self._bench = Bench(model, task, Snapshot(model))
        self._step_seconds = 0.0

    def run(self) -> Findings:
        possible = [
            ("first calls", self._check, True),
            ("timing", self._time, True),
            ("memory", self._measure_memory, self._extent.memory),
            ("profiling", self._explain, True),
            ("training", self._train, self._extent.train),
            ("sweep", self._sweep, self._extent.sweep),
        ]
        stages = [(name, stage) for name, stage, is_wanted in possible if is_wanted]
        with self._bench.snapshot, warnings.catch_warnings():
            warnings.simplefilter("ignore", OrtlabWarning)  # the result gives each contender's share in ORT
            self._findings = Findings(self._scout(), _environment(), [each.entry for each in self._contenders])
            for index, (name, stage) in enumerate(stages):
                self._progress.stage(name, index, len(stages))
                stage()
        return self._findings

    def _scout(self) -> Setup:
        """An error in this first, plain step is the user's own, and is raised as it is."""
        run = self._bench.scouting_step()
        if self._extent.train and not (run.backwards and run.loss is not None):
            raise ValueError("train needs a scalar loss: pass loss= (--loss in a magic), or a step with a backward()")
        self._contenders[0].entry.first_seconds = run.sample().total
        shapes = [f"{list(tensor.shape)}" for tensor in named_inputs(self._bench.task.inputs).values()]
        return Setup(
            model=type(self._model).__name__,
            inputs="your own step" if self._bench.task.step else first_few(shapes, 4),
            mode=("train" if self._model.training else "eval") + ("" if torch.is_grad_enabled() else ", no_grad"),
            loss=run.loss_source,
            memory_method=gauge_for(self._model).method if self._extent.memory else None,
        )

    def _check(self) -> None:
        self._bench.snapshot.rewind()
        before = random_states(self._model)
        expected, sample = self._bench.numbers(self._contenders[0].engaged)
        is_random = not all(map(torch.equal, before, random_states(self._model)))
        self._step_seconds = sample.total
        self._findings.not_finite = not_finite(expected)
        exact = self._float64_run()
        for contender in self._with_progress(self._contenders[1:]):
            with self._dropping_on_error(contender) as entry:
                entry.first_seconds = self._bench.fresh_step(contender.engaged).sample().total
                if entry.kind == "ortlab":
                    with contender.engaged() as wrapped:
                        entry.ort_share = _ort_share(wrapped)
                        step = describe(wrapped)
                        entry.provider = step.provider
                        self._findings.skipped = self._findings.skipped or skipping_in_words(step)
                        # Only after a step can a budget be found out of reach, or a plan unknown.
                        state_of(wrapped).engine.set_recompute(parse_spec(entry.options.get("recompute", "off")))
                found, _ = self._bench.numbers(contender.engaged)
                entry.agreement = Agreement(
                    differences(expected, found, exact), is_random and not contender.exact_random
                )
                if exact and any(each.pytorch is not None for each in entry.agreement.differences.values()):
                    self._findings.half_precision = dtype_name(exact.dtype)

    def _float64_run(self) -> Float64Run | None:
        with self._noting_errors("Half precision is compared directly, since the step does not run in float64"):
            if dtype := self._bench.half_precision():
                return Float64Run(self._bench.numbers_in_float64(), dtype)
        return None

    def _time(self) -> None:
        rounds = self._extent.rounds or plan_rounds(self._step_seconds, len(self._running()))
        repeats = self._extent.repeats or plan_repeats(self._step_seconds)
        for index in range(rounds):
            for contender in _rotated(self._running(), index):
                self._progress.advance(f"round {index + 1} of {rounds}", index / rounds)
                with self._dropping_on_error(contender) as entry:
                    entry.samples += self._bench.turn(contender.engaged, index, repeats)
        for contender in self._running():
            if contender.entry.options.get("fast"):
                with contender.engaged() as wrapped:
                    if state_of(wrapped).engine.tuner.prefers_pytorch:
                        contender.entry.ort_share = 0.0

    def _measure_memory(self) -> None:
        for contender in self._with_progress(self._running()):
            with self._noting_errors(f"The memory of {contender.entry.name} was not measured"):
                contender.entry.memory = self._bench.memory(contender.engaged, contender.entry.kind == "ortlab")

    def _explain(self) -> None:
        if not (wrapped := [each for each in self._running() if each.entry.kind == "ortlab"]):
            return
        with self._noting_errors("There is no profile by module"):
            runs = plan_profiles(self._step_seconds)
            plain = [self._bench.plain_profile() for _ in range(runs)]
            for contender in self._with_progress(wrapped):
                with contender.engaged() as module:
                    is_plain = state_of(module).engine.tuner.prefers_pytorch
                if not is_plain:
                    contender.entry.modules = by_module(plain, self._bench.wrapped_profiles(contender.engaged, runs))
        first = min(wrapped, key=lambda each: "recompute" in each.entry.options)
        with self._noting_errors("There is no curve of recompute"), first.engaged() as module:
            if (table := plans(module)).summary.stash_bytes_off:
                self._findings.curve = tuple(table.curve)
                self._findings.curve_origin = typical(first.entry.samples) - table.summary.extra_seconds

    def _train(self) -> None:
        for contender in self._with_progress(self._running()):
            with self._noting_errors(f"{contender.entry.name} did not finish training"):
                contender.entry.losses = self._bench.train(contender.engaged, self._extent.train)

    def _sweep(self) -> None:
        rounds = self._extent.rounds or _SWEEP_ROUNDS
        task = self._bench.task
        for done, (axis, size) in enumerate(self._extent.sweep):
            self._progress.advance(f"{axis} {size}", done / len(self._extent.sweep))
            bench = replace(self._bench, task=replace(task, inputs=resize(task.inputs, axis, size)))
            points = [(contender, SweepPoint(axis, size)) for contender in self._running()]
            for index in range(rounds):
                for contender, point in _rotated(points, index):
                    if point.error is None:
                        self._sweep_turn(bench, contender, point, index)
            for contender, point in points:
                contender.entry.sweep.append(point)

    def _sweep_turn(self, bench: Bench, contender: Contender, point: SweepPoint, index: int) -> None:
        try:
            if index == 0:
                bench.fresh_step(contender.engaged)
                point.activations = bench.memory(contender.engaged).activations if self._extent.memory else None
            point.samples += bench.turn(
                contender.engaged, index, self._extent.repeats or plan_repeats(self._step_seconds)
            )
        except Exception as error:
            point.error = one_line(error)

    def _running(self) -> list[Contender]:
        return [contender for contender in self._contenders if contender.entry.error is None]

    def _with_progress(self, contenders: list[Contender]) -> Iterator[Contender]:
        for index, contender in enumerate(contenders):
            self._progress.advance(contender.entry.name, index / len(contenders))
            yield contender

    @contextmanager
    def _dropping_on_error(self, contender: Contender) -> Iterator[Entry]:
        try:
            yield contender.entry
        except Exception as error:
            if contender.entry.kind == "pytorch":
                raise
            contender.entry.error = one_line(error)

    @contextmanager
    def _noting_errors(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._findings.notes.append(f"{consequence}: {one_line(error)}")


def _rotated(items: list, turns: int) -> list:
    return items[turns % len(items) :] + items[: turns % len(items)]


def _ort_share(wrapped: torch.nn.Module) -> float | None:
    if state_of(wrapped).engine.last is None:
        raise OrtlabError("the step never called the model that it was given")
    nodes = describe(wrapped).nodes
    total = sum(node.flops for node in nodes)
    return sum(node.flops for node in nodes if node.runs_in == "ort") / total if total else None


def _environment() -> dict[str, str]:
    """The versions and hardware that a result was measured on."""
    found = {
        "ortlab": __version__,
        "torch": str(torch.__version__),  # unlike pip's record, it names the build
        **runtime_versions(),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor().name,
        "cores": str(processor().cores),
        "threads": str(torch.get_num_threads()),
        "memory": format_bytes(psutil.virtual_memory().total),
        "date": datetime.now(UTC).strftime("%Y-%m-%d"),
    }
    if torch.cuda.is_initialized():
        found["accelerator"] = torch.cuda.get_device_name()
    return found
