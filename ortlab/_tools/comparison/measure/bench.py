"""Runs one task on one model from the same starting point, again and again."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ortlab._base import interrupts
from ortlab._engine import providers
from ortlab._step.step import Step
from ortlab._tools.comparison.findings import Memory, Sample
from ortlab._tools.comparison.timing import settle
from ortlab._tools.float64 import HalfPrecisionSpotter, in_float64
from ortlab._tools.snapshot import Snapshot

from .agreement import Numbers
from .contenders import Engaged, as_it_is
from .gauges import arena_gauge, gauge_for
from .memory import measure_memory
from .profiles import plain_step, wrapped_step
from .task import Run, StepListener, Task

_LEARNING_RATE = 3e-4
_LEAST_SPARE = 1_000_000  # bytes; resident memory is not finer than this


@dataclass(frozen=True)
class Bench:
    """A model, its task, and the snapshot that each measurement starts from. It lives as long as one comparison."""

    model: torch.nn.Module
    task: Task
    snapshot: Snapshot
    training: bool | None = None  # a mode to try in place of the model's own

    def rewind(self) -> None:
        self.snapshot.rewind()
        if self.training is not None and self.training != self.model.training:
            self.model.train(self.training)

    def step(self, engaged: Engaged, listener: StepListener | None = None) -> Run:
        self.snapshot.clear_gradients()
        with engaged() as module:
            return self.task.run(module, listener)

    def fresh_step(self, engaged: Engaged, listener: StepListener | None = None) -> Run:
        self.rewind()
        return self.step(engaged, listener)

    def scouting_step(self) -> Run:
        """A plain step that also adds to the snapshot whatever it touches outside the model."""
        if self.task.step is not None:
            self.snapshot.keep_optimizers()
        with self.snapshot.taking_in_others():
            return self.fresh_step(as_it_is(self.model), _Scout(self.snapshot))

    def numbers(self, engaged: Engaged) -> tuple[Numbers, Sample]:
        numbers = Numbers(self.model)
        run = self.fresh_step(engaged, numbers)
        numbers.finish(run)
        return numbers, run.sample()

    def half_precision(self) -> torch.dtype | None:
        with HalfPrecisionSpotter() as spotter:
            self.fresh_step(as_it_is(self.model))
        return spotter.dtype

    def numbers_in_float64(self) -> Numbers:
        numbers = Numbers(self.model)
        self.rewind()
        with in_float64(self.model):
            numbers.finish(self.step(as_it_is(self.model), numbers))
        return numbers

    def turn(self, engaged: Engaged, round_index: int, repeats: int) -> list[Sample]:
        self.rewind()
        settle()
        # A short step would feel the cold caches, and the user's own may first have to make its optimizer's state.
        if repeats > 1 or self.task.step is not None:
            self.step(engaged)
        return [self.step(engaged).sample(round_index) for _ in range(repeats)]

    def memory(self, engaged: Engaged, has_arena: bool = False) -> Memory:
        """With ORT's arena off, to see what is in use; then with it on and emptied, to see what it adds."""
        measure = partial(measure_memory, self.model, partial(self.step, engaged))
        with providers.without_arenas():
            self.fresh_step(engaged)
            memory = measure(gauge_for(self.model))
        if not has_arena or any(each.is_cuda for each in self.model.parameters()):
            return memory
        if (gauge := arena_gauge()) is None:
            return replace(memory, pool=None)
        self.snapshot.clear_gradients()
        interrupts.deferring(gc.collect)
        for provider in providers.PROVIDERS:
            provider.empty_arena()
        extra = measure(gauge).peak - memory.peak
        noise = max(_LEAST_SPARE, (memory.peak - memory.weights) // 50)
        # One live tensor, such as a gradient of the user's, keeps the arena full, and the step then seems to need less.
        if extra < -5 * noise:
            return replace(memory, pool=None)
        return replace(memory, pool=extra if extra > noise else 0)

    def plain_profile(self) -> Step:
        self.rewind()
        return plain_step(self.model, partial(self.task.run, self.model))

    def wrapped_profiles(self, engaged: Engaged, runs: int) -> list[Step]:
        """Only the first has the times of ORT's profiler, which repeats each region by itself."""
        return [wrapped_step(partial(self.fresh_step, engaged)).describe(timed=run == 0) for run in range(runs)]

    def train(self, engaged: Engaged, steps: int) -> list[float]:
        self.rewind()
        optimizer = None if self.task.step else torch.optim.Adam(self.model.parameters(), lr=_LEARNING_RATE)
        losses = []
        for _ in range(steps):
            loss = self.step(engaged).loss
            losses.append(math.nan if loss is None else loss.item())
            if optimizer:
                optimizer.step()
        return losses


class _Scout(StepListener):
    """Adds to the snapshot every tensor that a backward pass is about to give a gradient."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None:
        self._snapshot.keep_leaves(roots)
