"""Rehearses a call at a few sizes, predicts it at any from those, and checks a prediction by rehearsing again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from ortlab._base.errors import FailedRehearsal, OrtlabError
from ortlab._base.nested import Inputs, detached, with_tensors
from ortlab._base.torch_internals.silence import silence
from ortlab._capture.calls import private_wrapper
from ortlab._capture.rehearsal.fake_kernels import TooLarge, is_models_error, own_fault
from ortlab._capture.rehearsal.fake_model import FakeModel, Resizing
from ortlab._capture.rehearsal.optimizers import optimizer_cost
from ortlab._capture.rehearsal.wrapper import WrapperRehearsal
from ortlab._capture.sources import error_in_words
from ortlab._engine.forecast.forecast import Forecast, Outcome
from ortlab._engine.forecast.timeline import NO_BUCKETS, Buckets, Way
from ortlab._engine.options import Options
from ortlab._engine.recompute.modules import repeated_blocks
from ortlab._engine.recompute.spec import LAYERS, OFF, RecomputeSpec, parse_spec
from ortlab._engine.tape import Tape

from .axes import InputAxis, batch_axes, length_axes, resizing, tensors_by_name
from .growth import Growth, Probe

PlainSetting = Literal["pytorch", "checkpoint"]
Setting = PlainSetting | RecomputeSpec
PLAIN_SETTINGS: dict[PlainSetting, RecomputeSpec] = {"pytorch": OFF, "checkpoint": LAYERS}  # with what each rebuilds
_AGREES = 0.02  # of the bytes, between a prediction and a rehearsal
_MOST_OPERATIONS = 20_000  # of a rehearsal that only verifies, as a loop over the length may have
_Result = TypeVar("_Result")
LONGEST = 1 << 20  # the length past which a model is taken to have no limit of its own


def parse_setting(given: Any) -> Setting:
    word = given.strip().lower() if isinstance(given, str) else None
    return next((name for name in PLAIN_SETTINGS if name == word), None) or parse_spec(given)


class Predictor:
    """Gives the outcome of any setting at any size."""

    def __init__(
        self,
        fake_model: FakeModel,
        inputs: Inputs,
        options: Options,
        optimizers: Sequence[torch.optim.Optimizer],
        ddp: DistributedDataParallel | None,
    ) -> None:
        self.fake_model = fake_model
        self.optimizer_names = [type(each).__name__ for each in optimizers]
        self.fills_cache = fake_model.modules.has_cache and inputs[1].get("use_cache") is not False
        self.has_own_checkpoints = bool(layers := checkpointed_by_transformers(fake_model.template))
        for layer in layers:  # each setting is meant in place of them
            vars(layer)["gradient_checkpointing"] = False
        self.has_buckets = ddp is not None
        self._are_gradients_in_buckets = bool(ddp and ddp.gradient_as_bucket_view)
        finder = self._finder = _finder_for(fake_model, inputs)
        self.batch = finder.batch
        self.length = finder.length
        self.longest = finder.longest
        self._optimizer = optimizer_cost(optimizers, fake_model)
        self._wrapper = WrapperRehearsal(fake_model, options, private_wrapper)
        self.runs_in_ort = self._wrapper.runs_in_ort
        self.plain = finder.plain
        # A wrapper's graphs, and so its checkpoints, end at each quantized layer and wherever Python reads a value.
        is_broken_up = fake_model.computes_forward or fake_model.quantized
        wrapped = None if is_broken_up else _unless_refused(finder.growth_of, self._wrapper)
        self.uses_wrapper = wrapped is not None  # or else a recompute setting is carried out by plain checkpoints
        self.wrapped = wrapped or self.plain
        self.blocks = repeated_blocks(self.plain.tape.classes)
        self._verified = {each: list(finder.rehearsed) for each in (self.plain, self.wrapped)}  # and all below
        self._forecast = functools.lru_cache(16)(self._new_forecast)
        self._rehearsed = functools.lru_cache(8)(self._rehearse)
        self.outcome = functools.lru_cache(512)(self._outcome)

    def _new_forecast(self, tape: Tape, way: Way) -> Forecast:
        weights = (each for each in self.fake_model.template.parameters() if each.requires_grad)
        buckets = Buckets(sum(each.nbytes for each in weights), self._are_gradients_in_buckets)
        return Forecast(tape, way, self._optimizer, buckets if self.has_buckets else NO_BUCKETS)

    def _growth(self, setting: Setting) -> Growth:
        return self.wrapped if isinstance(setting, RecomputeSpec) else self.plain

    def _outcome(self, setting: Setting, batch: int, length: int, tape: Tape | None = None) -> Outcome:
        """By the growth, or else from a tape of these very sizes."""
        growth = self._growth(setting)
        sizes = tape.sizes() if tape else growth.sizes(batch, length)
        if not isinstance(setting, RecomputeSpec):
            return self._forecast(tape or growth.tape, setting).outcome(PLAIN_SETTINGS[setting], sizes, size_class=0)
        if not self.uses_wrapper:
            return self._forecast(tape or growth.tape, "checkpoint").outcome(setting, sizes, size_class=0)
        # What is worth rebuilding changes with the length, but hardly with the batch.
        size_class = round(2 * math.log2(length))
        return self._forecast(tape or growth.tape, "traced").outcome(setting, sizes, size_class)

    def verified(self, setting: Setting, batch: int, length: int) -> Outcome:
        """Where the growth is not known to hold, these sizes are rehearsed. If that agrees, it holds up to them."""
        growth = self._growth(setting)
        predicted = self.outcome(setting, batch, length)
        is_known = any(batch <= known[0] and length <= known[1] for known in self._verified[growth])
        if is_known or (tape := self._rehearsed(growth, batch, length)) is None:
            return predicted
        found = self.outcome(setting, batch, length, tape)
        if not np.allclose([found.peak, found.nbytes.sum()], [predicted.peak, predicted.nbytes.sum()], _AGREES):
            return found
        self._verified[growth].append((batch, length))
        return predicted

    def _rehearse(self, growth: Growth, batch: int, length: int) -> Tape | None:
        """None if it would take too long, or cannot be done."""
        if growth.operations(batch, length) > max(_MOST_OPERATIONS, 2 * len(growth.tape.operations)):
            return None
        rehearse = self.fake_model.rehearse if growth is self.plain else self._wrapper.rehearse
        try:
            return _unless_refused(rehearse, self._finder.inputs, self._finder.at(batch, length))
        except TooLarge:
            return None


def checkpointed_by_transformers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for each in model.modules() if vars(each).get("gradient_checkpointing") is True]


def _unless_refused(rehearse: Callable[..., _Result], *args: Any) -> _Result | None:
    """None if the model raises, as it does at sizes that it does not take."""
    try:
        return rehearse(*args)
    except OrtlabError:
        raise
    except Exception as error:
        if is_models_error(error):
            return None
        raise OrtlabError(own_fault(error)) from error


def _finder_for(fake_model: FakeModel, inputs: Inputs) -> "_SizeFinder":
    """A model that fails on fake activations, or seems to take no other batch for want of values, gets values."""
    inputs = with_tensors(inputs, lambda each: each if id(each) in fake_model.copies else detached(each))
    on_fakes = _unless_refused(_SizeFinder, fake_model, inputs)
    if on_fakes and (on_fakes.batch or not on_fakes.plain.tape.assumptions):
        return on_fakes
    fake_model.computes_forward = True
    try:
        finder = _SizeFinder(fake_model, inputs)
    except Exception as error:
        if not is_models_error(error):
            raise
        if on_fakes is None:
            raise FailedRehearsal(f"the call fails in its rehearsal, with {error_in_words(error)}") from error
        finder = on_fakes
    fake_model.computes_forward = not on_fakes or bool(finder.batch)
    return finder if fake_model.computes_forward or not on_fakes else on_fakes


class _SizeFinder:
    """Finds out which sizes of a call can change, and rehearses plain PyTorch with each of them changed."""

    def __init__(self, fake_model: FakeModel, inputs: Inputs) -> None:
        self._fake_model = fake_model
        self.inputs = inputs
        tensors = tensors_by_name(fake_model.template, inputs)
        self.length: InputAxis | None = None
        self.batch, self._base, larger = self._find_batch(candidates := list(batch_axes(tensors, inputs)))
        lengths = list(length_axes(tensors, self.batch or next(iter(candidates), None)))
        base = fake_model.rehearse(inputs, resizing((self.batch, self._base)))
        self._other_length, longer = self._find_length(lengths)
        self.plain = self._growth(base, larger, longer)
        self.longest = self._find_longest()
        length = self.length.size if self.length else 1
        self.rehearsed = (2 * self._base, length), (self._base, max(length, self._other_length))

    def _try(self, change: Resizing, with_backward: bool = True) -> Tape | None:
        """None if the model refuses these sizes. If it refuses those of the call too, that rehearsal raises."""
        with silence():  # the user did not ask for these sizes
            return _unless_refused(lambda: self._fake_model.rehearse(self.inputs, change, with_backward=with_backward))

    def at(self, batch: int, length: int) -> Resizing:
        return resizing((self.batch, batch), (self.length, length))

    def _find_batch(self, candidates: list[InputAxis]) -> tuple[InputAxis | None, int, Tape | None]:
        for axis in candidates:
            base = max(2, axis.size)  # size 1 broadcasts, and makes views of what are copies at any other size
            if tape := self._try(resizing((axis, 2 * base))):
                return axis, base, tape
        return None, 1, None

    def _find_length(self, candidates: list[InputAxis]) -> tuple[int, Tape | None]:
        for axis in candidates:
            self.length = axis
            for size in 2 * axis.size, axis.size // 2:
                if size > 1 and (tape := self._try(self.at(self._base, size))):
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
                return self._try(self.at(self._base, length), with_backward=False) is not None
            except TooLarge:  # the limit is the rehearsal's, not the model's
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
            return wrapper.rehearse(self.inputs, self.at(batch, length))

        length = self.length.size if self.length else 1
        wrapper.trace(self.inputs, self.at(2 * self._base, self._other_length))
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
