"""Rehearses a call at a few sizes, and from then on predicts it at any."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from ortlab._base.errors import OrtlabError
from ortlab._base.nested import Inputs
from ortlab._capture.calls import private_wrapper
from ortlab._capture.rehearsal.fake_kernels import is_models_error, own_fault
from ortlab._capture.rehearsal.fake_model import FakeModel, Resizing
from ortlab._capture.rehearsal.optimizers import optimizer_cost
from ortlab._capture.rehearsal.wrapper import WrapperRehearsal
from ortlab._engine.forecast.forecast import Forecast, Outcome
from ortlab._engine.options import Options
from ortlab._engine.recompute.modules import repeated_blocks
from ortlab._engine.recompute.spec import LAYERS, OFF, RecomputeSpec, parse_spec
from ortlab._engine.tape import Tape

from .axes import InputAxis, batch_axis, length_axes, resizing, tensors_by_name
from .growth import Growth, Probe

PlainSetting = Literal["pytorch", "checkpoint"]
Setting = PlainSetting | RecomputeSpec
PLAIN_SETTINGS: dict[PlainSetting, RecomputeSpec] = {"pytorch": OFF, "checkpoint": LAYERS}  # with what each rebuilds
LONGEST = 1 << 20  # the length past which a model is taken to have no limit of its own


def parse_setting(given: Any) -> Setting:
    word = given.strip().lower() if isinstance(given, str) else None
    return next((name for name in PLAIN_SETTINGS if name == word), None) or parse_spec(given)


class Predictor:
    """Gives the outcome of any setting at any size. It rehearses as it is made, under the caller's autocast."""

    def __init__(
        self, model: torch.nn.Module, inputs: Inputs, options: Options, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        fake_model = FakeModel(model)
        self.device = fake_model.device
        self.is_meta = fake_model.is_meta
        self.optimizer_names = [type(each).__name__ for each in optimizers]
        self.is_training = model.training
        self.fills_cache = fake_model.modules.has_cache and inputs[1].get("use_cache") is not False
        optimizer = optimizer_cost(optimizers, fake_model)
        finder = _SizeFinder(fake_model, inputs)
        self.batch = finder.batch
        self.length = finder.length
        self.longest = finder.longest
        wrapper = WrapperRehearsal(fake_model, options, private_wrapper)
        self.runs_in_ort = wrapper.runs_in_ort
        self.plain = finder.plain
        self.wrapped = finder.growth_of(wrapper)
        self.blocks = repeated_blocks(self.plain.tape.classes)
        self._forecasts = {name: Forecast(self.plain.tape, name, optimizer) for name in PLAIN_SETTINGS}
        self._traced = Forecast(self.wrapped.tape, "traced", optimizer)
        self.outcome = functools.lru_cache(512)(self._outcome)

    def _outcome(self, setting: Setting, batch: int, length: int) -> Outcome:
        if not isinstance(setting, RecomputeSpec):
            sizes = self.plain.sizes(batch, length)
            return self._forecasts[setting].outcome(PLAIN_SETTINGS[setting], sizes, size_class=0)
        # What is worth rebuilding changes with the length, but hardly with the batch.
        size_class = round(2 * math.log2(length))
        return self._traced.outcome(setting, self.wrapped.sizes(batch, length), size_class)


class _SizeFinder:
    """Finds out which sizes of a call can change, and rehearses plain PyTorch with each of them changed."""

    def __init__(self, fake_model: FakeModel, inputs: Inputs) -> None:
        self._fake_model = fake_model
        self._inputs = inputs
        tensors = tensors_by_name(fake_model.original, inputs)
        self.batch = batch_axis(tensors)
        self.length: InputAxis | None = None
        # Size 1 is special: it broadcasts, and makes views of what are copies at any other size.
        self._base = max(2, self.batch.size) if self.batch else 1
        larger = self._try(resizing((self.batch, 2 * self._base))) if self.batch else None
        lengths = list(length_axes(tensors, self.batch))
        if larger is None:
            self.batch = None
        base = fake_model.rehearse(inputs, resizing((self.batch, self._base)))
        self._other_length, longer = self._find_length(lengths)
        self.plain = self._growth(base, larger, longer)
        self.longest = self._find_longest()

    def _try(self, change: Resizing, with_backward: bool = True) -> Tape | None:
        """None if the model refuses these sizes. If it refuses those of the call too, that rehearsal raises."""
        try:
            return self._fake_model.rehearse(self._inputs, change, with_backward=with_backward)
        except OrtlabError:
            raise
        except Exception as error:
            if is_models_error(error):
                return None
            raise OrtlabError(own_fault(error)) from error

    def _at(self, batch: int, length: int) -> Resizing:
        return resizing((self.batch, batch), (self.length, length))

    def _find_length(self, candidates: list[InputAxis]) -> tuple[int, Tape | None]:
        for axis in candidates:
            self.length = axis
            for size in 2 * axis.size, axis.size // 2:
                if size > 1 and (tape := self._try(self._at(self._base, size))):
                    return size, tape
        self.length = None
        return 1, None

    def _find_longest(self) -> int | None:
        """A table of positions sets a limit. A loop over the length would take too long to try."""
        if self.length is None or self.plain.has_loop:
            return None
        # The limit is at or near the size of some weight.
        sizes = {size for each in self.plain.tape.buffers if each.kind == "weights" for size in each.shape}
        tried = sorted(size for size in sizes if self.length.size <= size <= LONGEST)

        def works(length: int) -> bool:
            try:
                return self._try(self._at(self._base, length), with_backward=False) is not None
            except OrtlabError:  # the limit is the rehearsal's, not the model's
                return True

        if not tried or works(tried[-1] + 1):
            return None
        at = _largest_where(lambda at: works(tried[at - 1]), most=len(tried))
        low = tried[at - 1] if at else self.length.size
        high = tried[at] if at < len(tried) else low + 1
        if not works(low + 1):
            return low
        # Some tables have a few rows to spare, so the search starts just below the next size.
        return low + _largest_where(lambda more: works(low + more), most=high - low, start=max(1, high - low - 2))

    def growth_of(self, wrapper: WrapperRehearsal) -> Growth:
        def rehearse(batch: int, length: int) -> Tape:
            return wrapper.rehearse(self._inputs, self._at(batch, length))

        length = self.length.size if self.length else 1
        wrapper.trace(self._inputs, self._at(2 * self._base, self._other_length))
        base = rehearse(self._base, length)
        if base.buffers == self.plain.tape.buffers and not wrapper.runs_in_ort:  # tracing changes nothing in it
            return self.plain
        larger = rehearse(2 * self._base, length) if self.batch else None
        return self._growth(base, larger, rehearse(self._base, self._other_length) if self.length else None)

    def _growth(self, base: Tape, larger: Tape | None, longer: Tape | None) -> Growth:
        length = self.length.size if self.length else 1
        probes = (
            Probe(larger, self._base, 2 * self._base) if larger else None,
            Probe(longer, length, self._other_length) if longer else None,
        )
        return Growth(base, probes)


def _largest_where(passes: Callable[[int], bool], most: int, start: int = 1) -> int:
    """From 1 to `most`, or 0 if there is none. The result passes, and the next number fails or is past `most`."""
    low, high, guess, stride = 0, most + 1, min(max(start, 1), most), 1
    while high - low > 1:
        if passes(guess):
            low, guess = guess, guess + stride
        else:
            high, guess = guess, guess - stride
        stride *= 2
        if not low < guess < high:
            guess, stride = (low + high) // 2, most
    return low


def largest_within(peak_at: Callable[[int], float], limit: float, size: int, most: int) -> int:
    """A peak is nearly a straight line in a size, so a few secants come close before the exact search."""
    before, guess = size, min(2 * size, most)
    for _ in range(6):
        if guess == before:
            break
        slope = (peak_at(guess) - peak_at(before)) / (guess - before)
        spare = limit - peak_at(guess)
        aim = guess + spare / slope if slope > 0 else math.copysign(math.inf, spare)
        before, guess = guess, int(min(max(aim, guess / 16, 1), 16 * guess, most))
    return _largest_where(lambda each: peak_at(each) <= limit, most, guess)
