"""Rehearses a call at a few sizes, predicts it at any from those, and checks a prediction by rehearsing again."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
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
from ortlab._engine.options import Options
from ortlab._engine.recompute.modules import repeated_blocks
from ortlab._engine.recompute.spec import LAYERS, OFF, RecomputeSpec, parse_spec
from ortlab._engine.run.variant import Variant
from ortlab._engine.tape import Tape

from .axes import InputAxis, batch_axes, length_axes, resizing, tensors_by_name
from .growth import Growth

PlainSetting = Literal["pytorch", "checkpoint"]
Setting = PlainSetting | RecomputeSpec
PLAIN_SETTINGS: dict[PlainSetting, RecomputeSpec] = {"pytorch": OFF, "checkpoint": LAYERS}  # with what each rebuilds
_AGREES = 0.02  # of the bytes, between a prediction and a rehearsal
_MOST_OPERATIONS = 20_000  # of a rehearsal that only verifies, as a loop over the length may have
_SPARE_ROWS = 3  # that a table of positions may have
_Result = TypeVar("_Result")
LONGEST = 1 << 20  # the length past which a model is taken to have no limit of its own


def parse_setting(given: Any) -> Setting:
    word = given.strip().lower() if isinstance(given, str) else None
    return next((name for name in PLAIN_SETTINGS if name == word), None) or parse_spec(given)


class Predictor:
    """Gives the outcome of any setting at any size. A size that is left out is the call's."""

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
        call = self.call = _resizable(fake_model, inputs)
        self.update = optimizer_cost(optimizers, fake_model)
        if ddp:
            buckets = sum(each.nbytes for each in fake_model.template.parameters() if each.requires_grad)
            self.update = self.update._replace(buckets=buckets, are_gradients_in_buckets=ddp.gradient_as_bucket_view)
        wrapper = WrapperRehearsal(fake_model, options, private_wrapper)
        self.runs_in_ort = wrapper.runs_in_ort
        # A wrapper's graphs, and so its checkpoints, end at each quantized layer and wherever Python reads a value.
        is_broken_up = fake_model.computes_forward or fake_model.quantized
        wrapped = None if is_broken_up else _unless_refused(call.growth_of, wrapper)
        self.uses_wrapper = wrapped is not None  # or else a recompute setting is carried out by plain checkpoints
        self.wrapped = self.off = wrapped or call.plain
        found = (each.region.variant_at(each.region.sizes) for each in self.wrapped.tape.operations if each.region)
        variants = {each for each in found if isinstance(each, Variant)}
        self.providers = {each.provider for each in variants}
        heeded = (each for each in variants if replace(options, recompute=OFF).heeds_handicap_of(each.provider))
        self.handicap = max((each.provider.handicap(each.fragment) for each in heeded), default="")
        if self.handicap:
            self.off = call.growth_of(wrapper, heeds_handicaps=True)
        self.blocks = repeated_blocks(call.plain.tape.classes)
        self._forecast = functools.lru_cache(16)(functools.partial(Forecast, update=self.update))
        self._outcome = functools.lru_cache(512)(self._new_outcome)
        # Those that have a row. As plain code, a percentage would fill a page.
        settings = ["pytorch", "checkpoint"] if self.blocks else ["pytorch"]
        settings += ["off", "cheap", "50%", "layers"] if self.uses_wrapper else ["cheap", "layers"]
        self.settings = [each for each in settings if not self.outcome(each).problem]

    def _growth(self, setting: Setting) -> Growth:
        return self.off if setting == OFF else self.wrapped if isinstance(setting, RecomputeSpec) else self.call.plain

    def _new_outcome(self, setting: Setting, batch: int, length: int, tape: Tape | None = None) -> Outcome:
        """By the growth, or else from a tape of these very sizes."""
        growth = self._growth(setting)
        sizes = tape.sizes() if tape else growth.sizes(batch, length)
        tape = tape or growth.tape
        if not isinstance(setting, RecomputeSpec):
            return self._forecast(tape, setting).outcome(PLAIN_SETTINGS[setting], sizes, size_class=0)
        if not self.uses_wrapper:
            return self._forecast(tape, "checkpoint").outcome(setting, sizes, size_class=0)
        # What is worth rebuilding changes with the length, but hardly with the batch.
        return self._forecast(tape, "traced").outcome(setting, sizes, size_class=round(2 * math.log2(length)))

    def outcome(self, setting: Any, batch: int | None = None, length: int | None = None) -> Outcome:
        return self._outcome(parse_setting(setting), *self.call.sizes(batch, length))

    def verified(self, setting: Any, batch: int | None = None, length: int | None = None) -> Outcome:
        """Where the growth is not known to hold, these sizes are rehearsed. If that agrees, it holds up to them."""
        growth = self._growth(setting := parse_setting(setting))
        batch, length = self.call.sizes(batch, length)
        predicted = self._outcome(setting, batch, length)
        is_known = any(batch <= known[0] and length <= known[1] for known in growth.verified)
        is_slow = growth.operations(batch, length) > max(_MOST_OPERATIONS, 2 * len(growth.tape.operations))
        try:
            tape = None if is_known or is_slow else _unless_refused(growth.rehearse, batch, length)
        except TooLarge:
            return predicted
        if tape is None:
            return predicted
        found = self._outcome(setting, batch, length, tape)
        if not np.allclose([found.peak, found.nbytes.sum()], [predicted.peak, predicted.nbytes.sum()], _AGREES):
            return found
        growth.verified.append((batch, length))
        return predicted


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


def _resizable(fake_model: FakeModel, inputs: Inputs) -> "ResizableCall":
    """A model that fails on fake activations, or seems to take no other batch for want of values, gets values."""
    inputs = with_tensors(inputs, lambda each: each if id(each) in fake_model.copies else detached(each))
    on_fakes = _unless_refused(ResizableCall, fake_model, inputs)
    if on_fakes and (on_fakes.batch or not on_fakes.plain.tape.assumptions):
        return on_fakes
    fake_model.computes_forward = True
    if on_fakes:
        computed = _unless_refused(ResizableCall, fake_model, inputs)
        fake_model.computes_forward = bool(computed and computed.batch)
        return computed if computed and computed.batch else on_fakes
    try:
        return ResizableCall(fake_model, inputs)
    except Exception as error:
        if not is_models_error(error):
            raise
        raise FailedRehearsal(f"the call fails in its rehearsal, with {error_in_words(error)}") from error


class ResizableCall:
    """Finds out which sizes of a call can change, and rehearses plain PyTorch with each of them changed."""

    def __init__(self, fake_model: FakeModel, inputs: Inputs) -> None:
        def plainly(*changes: tuple[InputAxis | None, int]) -> Tape:
            return rehearse(resizing(*((axis, size) for axis, size in changes if axis and size != axis.size)))

        self._inputs = inputs
        rehearse = functools.lru_cache(8)(functools.partial(fake_model.rehearse, inputs))
        tensors = tensors_by_name(fake_model.template, inputs)
        candidates = list(batch_axes(tensors, inputs))
        # Size 1 broadcasts, and makes views of what are copies at any other size.
        self.batch = next((each for each in candidates if _takes(plainly, (each, max(4, 2 * each.size)))), None)
        batch = max(2, self.batch.size) if self.batch else 1
        axes = dict.fromkeys(length_axes(tensors, self.batch or next(iter(candidates), None)))
        lengths = ((axis, size) for axis in axes for size in (2 * axis.size, axis.size // 2) if size > 1)
        taken = (each for each in lengths if _takes(plainly, (self.batch, batch), each))
        self.length: InputAxis | None
        self.length, other_length = next(taken, (None, 1))
        self._base = self.sizes(batch, None)
        self._other = 2 * batch if self.batch else 1, other_length
        own = self.batch, self.length
        self.axes = {name: axis for name, axis in zip(("batch", "length"), own, strict=True) if axis}
        self.plain = Growth(lambda *sizes: plainly(*zip(own, sizes, strict=True)), self._base, self._other)
        self.longest = self._find_longest(functools.partial(fake_model.rehearse, inputs, with_backward=False))

    def sizes(self, batch: int | None, length: int | None) -> tuple[int, int]:
        return batch or (self.batch.size if self.batch else 1), length or (self.length.size if self.length else 1)

    def _resizing(self, batch: int, length: int) -> Resizing:
        return resizing((self.batch, batch), (self.length, length))

    def _find_longest(self, forward: Callable[[Resizing], Tape]) -> int | None:
        """A table of positions sets a limit. A loop over the length would take too long to try."""
        if self.length is None or self.plain.has_loop:
            return None
        # The limit is at or near the size of some weight.
        sizes = {size for each in self.plain.tape.buffers if each.kind == "weights" for size in each.shape}
        tried = sorted(size for size in sizes if self.length.size <= size <= LONGEST)

        def fails(length: int) -> bool:
            try:
                return not _takes(forward, self._resizing(self._base[0], length))
            except TooLarge:  # the limit is the rehearsal's, not the model's
                return False

        if not tried or not fails(tried[-1] + 1):
            return None
        spare = sorted({size + more for size in tried for more in (-_SPARE_ROWS, 0, 1)})
        lengths = [self.length.size, *(each for each in spare if each > self.length.size)]
        at = bisect.bisect_left(lengths, True, lo=1, hi=len(lengths) - 1, key=fails)
        return bisect.bisect_left(range(lengths[at]), True, lo=lengths[at - 1] + 1, key=fails) - 1

    def growth_of(self, wrapper: WrapperRehearsal, heeds_handicaps: bool = False) -> Growth:
        @functools.lru_cache(8)
        def rehearse(batch: int, length: int) -> Tape:
            return wrapper.rehearse(self._inputs, self._resizing(batch, length), heeds_handicaps)

        if wrapper.runs_in_ort:  # this makes the resized axes symbolic in the traces that later rehearsals share
            wrapper.run(self._inputs, self._resizing(*self._other))
        elif rehearse(*self._base).buffers == self.plain.tape.buffers:
            return self.plain  # tracing changes nothing in it
        return Growth(rehearse, self._base, self._other)


def _takes(rehearse: Callable[..., Tape], *sizes: Any) -> bool:
    with silence():  # the user did not ask for these sizes
        return _unless_refused(rehearse, *sizes) is not None
