"""The course of a comparison: each stage takes every contender in turn, and one that fails drops out."""

import math
import platform
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import psutil
import torch

from ortlab import __version__
from ortlab._base.errors import OrtlabError, OrtlabWarning
from ortlab._base.nested import named_inputs
from ortlab._base.processor import processor
from ortlab._capture.state import state_of
from ortlab._engine.recompute.spec import parse_spec
from ortlab._ir.precision import dtype_name
from ortlab._step.step import skipping_in_words
from ortlab._step.units import first_few, format_bytes
from ortlab._tools.doctor.packages import runtime_versions
from ortlab._tools.inspection import describe, plans
from ortlab._tools.progress import Progress

from .findings import FEWEST_ROUNDS, Agreement, Entry, Findings, Setup, SweepPoint, plan_repeats, typical
from .measure.agreement import differences, float64_run, not_finite, numbers_of
from .measure.bench import Bench, resize
from .measure.contenders import Contender
from .measure.memory import gauge_for, measure_memory
from .measure.profiles import by_module, profile

_ROUNDS_SECONDS = 12.0
_MOST_ROUNDS = 15
_SWEEP_ROUNDS = 3
_MOST_PROFILES = 4
_LEARNING_RATE = 3e-4


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


@dataclass
class Experiment:
    """One run of `compare`, with that function's options."""

    bench: Bench
    contenders: list[Contender]  # plain PyTorch first
    rounds: int | None
    repeats: int | None
    memory: bool
    sweep: list[tuple[str, int]]
    train: int
    progress: Progress

    def run(self) -> Findings:
        possible = [
            ("first calls", self._check, True),
            ("timing", self._time, True),
            ("memory", self._measure_memory, self.memory),
            ("profiling", self._explain, True),
            ("training", self._train, self.train),
            ("sweep", self._sweep, self.sweep),
        ]
        stages = {name: stage for name, stage, is_wanted in possible if is_wanted}
        # The result gives each contender's share in ORT, so no warning has to.
        with self.bench.snapshot, warnings.catch_warnings(action="ignore", category=OrtlabWarning):
            self._findings = Findings(self._scout(), _environment(), [each.entry for each in self.contenders])
            for name in self.progress.through(stages):
                stages[name]()
        return self._findings

    def _scout(self) -> Setup:
        """An error in this first, plain step is the user's own, and is raised as it is."""
        model = self.bench.model
        run = self.bench.scouting_step()
        if self.train and not (run.backwards and run.loss is not None):
            raise ValueError("train needs a scalar loss: pass loss= (--loss in a magic), or a step with a backward()")
        self.contenders[0].entry.first_seconds = run.seconds
        shapes = [f"{list(tensor.shape)}" for tensor in named_inputs(self.bench.task.inputs).values()]
        return Setup(
            model=type(model).__name__,
            inputs="your own step" if self.bench.task.step else first_few(shapes, 4),
            mode=("train" if model.training else "eval") + ("" if torch.is_grad_enabled() else ", no_grad"),
            loss=run.loss_source,
            memory_method=gauge_for(model).method if self.memory else None,
        )

    def _check(self) -> None:
        bench = self.bench
        bench.rewind()
        before = _generator_states(bench.model)
        start = time.perf_counter()
        expected = numbers_of(bench, bench.plain)
        self._step_seconds = time.perf_counter() - start
        is_random = not all(map(torch.equal, before, _generator_states(bench.model)))
        self._findings.not_finite = not_finite(expected)
        exact = None
        with self._noting_errors("Half precision is compared directly, since the step does not run in float64"):
            exact = float64_run(bench)
        for contender in self.progress.through(self.contenders[1:]):
            entry = contender.entry
            with _dropping_on_error(entry):
                entry.first_seconds = bench.fresh_step(contender.engaged).seconds
                if entry.kind == "ortlab":
                    self._read_first_step(contender)
                bench.rewind()
                found = differences(expected, numbers_of(bench, contender.engaged), exact)
                entry.agreement = Agreement(found, is_random and not contender.exact_random)
                if exact and any(each.pytorch is not None for each in found.values()):
                    self._findings.half_precision = dtype_name(exact.dtype)

    def _read_first_step(self, contender: Contender) -> None:
        entry = contender.entry
        with contender.engaged() as wrapped:
            engine = state_of(wrapped).engine
            if engine.last is None:
                raise OrtlabError("the step never called the model that it was given")
            step = describe(wrapped)
        if total := sum(node.flops for node in step.nodes):
            entry.ort_share = sum(node.flops for node in step.nodes if node.runs_in == "ort") / total
        entry.provider = step.provider
        self._findings.skipped = self._findings.skipped or skipping_in_words(step)
        # Only after a step can a budget be found out of reach, or a plan unknown.
        engine.set_recompute(parse_spec(entry.options.get("recompute", "off")))

    def _time(self) -> None:
        affordable = int(_ROUNDS_SECONDS / (self._step_seconds * len(self._running())))
        rounds = self.rounds or max(FEWEST_ROUNDS, min(_MOST_ROUNDS, affordable))
        for index in self.progress.through(range(rounds), lambda index: f"round {index + 1} of {rounds}"):
            self._round(self.bench, index, [(each, each.entry) for each in self._running()])
        for contender in filter(_prefers_pytorch, self._running()):
            contender.entry.ort_share = 0.0

    def _round(self, bench: Bench, index: int, results: Sequence[tuple[Contender, Entry | SweepPoint]]) -> None:
        """Each contender adds the samples of one turn to its result. Each round begins with another."""
        first = index % len(results)
        for contender, result in *results[first:], *results[:first]:
            if result.error is None:
                with _dropping_on_error(result):
                    repeats = self.repeats or plan_repeats(self._step_seconds)
                    result.samples += bench.turn(contender.engaged, index, repeats)

    def _measure_memory(self) -> None:
        for contender in self.progress.through(self._running()):
            with self._noting_errors(f"The memory of {contender} was not measured"):
                contender.entry.memory = measure_memory(self.bench, contender.engaged, contender.entry.kind == "ortlab")

    def _explain(self) -> None:
        if not (wrapped := [each for each in self._running() if each.entry.kind == "ortlab"]):
            return
        with self._noting_errors("There is no profile by module"):
            runs = range(max(2, min(_MOST_PROFILES, int(1 / self._step_seconds))))
            plain = [profile(self.bench, self.bench.plain) for _ in runs]
            for contender in self.progress.through(wrapped):
                if not _prefers_pytorch(contender):
                    own = [profile(self.bench, contender.engaged, times_ort=run == 0) for run in runs]
                    contender.entry.modules = by_module(plain, own)
        first = min(wrapped, key=lambda each: "recompute" in each.entry.options)
        with self._noting_errors("There is no curve of recompute"), first.engaged() as module:
            if (table := plans(module)).summary.stash_bytes_off:
                self._findings.curve = table.curve
                self._findings.curve_origin = typical(first.entry.samples) - table.summary.extra_seconds

    def _train(self) -> None:
        bench = self.bench
        for contender in self.progress.through(self._running()):
            with self._noting_errors(f"{contender} did not finish training"):
                bench.rewind()
                optimizer = None if bench.task.step else torch.optim.Adam(bench.model.parameters(), lr=_LEARNING_RATE)
                losses = []
                for _ in range(self.train):
                    loss = bench.step(contender.engaged).loss
                    losses.append(math.nan if loss is None else loss.item())
                    if optimizer:
                        optimizer.step()
                contender.entry.losses = losses

    def _sweep(self) -> None:
        task = self.bench.task
        for axis, size in self.progress.through(self.sweep, lambda each: "{} {}".format(*each)):
            bench = replace(self.bench, task=replace(task, inputs=resize(task.inputs, axis, size)))
            points = [(contender, SweepPoint(axis, size)) for contender in self._running()]
            for contender, point in points:
                contender.entry.sweep.append(point)
                with _dropping_on_error(point):
                    bench.fresh_step(contender.engaged)
                    point.activations = measure_memory(bench, contender.engaged).activations if self.memory else None
            for index in range(self.rounds or _SWEEP_ROUNDS):
                self._round(bench, index, points)

    def _running(self) -> list[Contender]:
        return [contender for contender in self.contenders if contender.entry.error is None]

    @contextmanager
    def _noting_errors(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._findings.notes.append(f"{consequence}: {one_line(error)}")


@contextmanager
def _dropping_on_error(result: Entry | SweepPoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(result, Entry) and result.kind == "pytorch":
            raise
        result.error = one_line(error)


def _prefers_pytorch(contender: Contender) -> bool:
    """Whether `fast=True` has found the plain model to be quicker, and runs that."""
    if not contender.entry.options.get("fast"):
        return False
    with contender.engaged() as wrapped:
        return state_of(wrapped).engine.tuner.prefers_pytorch


def _generator_states(model: torch.nn.Module) -> list[torch.Tensor]:
    devices = dict.fromkeys(each.device for each in model.parameters() if each.device.index is not None)
    return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices)]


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
