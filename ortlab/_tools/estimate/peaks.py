"""The figures of an estimate: each setting's peak, its largest sizes within the limit, and the code that sets it."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ortlab._base.errors import warn
from ortlab._engine.forecast.forecast import Outcome
from ortlab._engine.recompute.checkpoint_code import plain_code
from ortlab._engine.recompute.modules import ModuleTree, module_classes, repeated_blocks
from ortlab._engine.recompute.solver import peak_problem
from ortlab._engine.recompute.spec import Budget, Peak, PlanList, check_patterns
from ortlab._step.blocks import fold_own_numbers, summed
from ortlab._step.memory import Footprint, SettingRow
from ortlab._step.plans import Checkpoints

from .allowance import Allowance
from .prediction import LONGEST, PLAIN_SETTINGS, Predictor, checkpointed_by_transformers, parse_setting

_NEARLY_FULL = 0.94  # of the room
_LARGEST_SIZE = 1 << 30
_SECANTS = 8  # after which a search halves its range
_MOST_HOLDERS = 4


class PredictedPeaks:
    """What the advice, the page and the figures of an estimate are made from."""

    def __init__(
        self, model: torch.nn.Module, predictor: Predictor, allowance: Allowance | None, variable: str, is_wrapped: bool
    ) -> None:
        self.model = type(model).__name__
        self.batch = predictor.call.batch.size if predictor.call.batch else None
        self.length = predictor.call.length.size if predictor.call.length else None
        self.within = allowance.limit if allowance else None
        self.room = allowance.room if allowance else None  # for a peak and its gaps
        self.device = predictor.fake_model.device.type
        self.predictor = predictor
        self._allowance = allowance
        self._classes = module_classes(model)
        batches, lengths = map(self._largest_sizes, ("batch", "length"))
        self.rows = []
        for setting in predictor.settings:
            outcome = predictor.outcome(setting)
            checkpoints = None if predictor.uses_wrapper or setting in PLAIN_SETTINGS else outcome.checkpoints
            code = code_for(setting, model, variable, is_wrapped, checkpoints)
            fits = None if self.room is None else self._needed(outcome) <= self.room
            figures = outcome.peak, outcome.extra_seconds, outcome.footprint.parts
            largest = batches.get(setting), lengths.get(setting)
            self.rows.append(SettingRow(setting, *figures, code, fits, *largest, self.gaps_of(outcome)))
        as_it_is = "off" if is_wrapped else "pytorch"
        fitting = [row for row in self.rows if row.fits]
        self.choice = min(fitting, key=lambda row: (row.extra_seconds, row.setting != as_it_is), default=None)
        closest = min(self.rows, key=lambda row: row.peak + row.gaps)
        self.shown = (self.choice or closest) if allowance else self.rows[0]  # the row whose step is drawn
        self.has_gaps = any(row.gaps for row in self.rows)

    def label(self, setting: str) -> str:
        other = f'recompute="{setting}"' if self.predictor.uses_wrapper else f'checkpoints for "{setting}"'
        return {"pytorch": "plain PyTorch", "checkpoint": "checkpointed blocks"}.get(setting, other)

    def peak(self, setting: Any = "pytorch", *, batch: int | None = None, length: int | None = None) -> int:
        """The bytes of weights, gradients, optimizer state, activations and scratch at the step's peak.

        `setting` is "pytorch", "checkpoint" (around each block), or any recompute spec. A size left out is the call's.
        """
        return self._checked(setting, batch, length).peak

    def footprint(self, setting: Any = "pytorch", *, batch: int | None = None, length: int | None = None) -> Footprint:
        """The same peak in detail: its `parts`, the `moment` and `module` at which it falls, and its `holders`."""
        return self._checked(setting, batch, length).footprint

    def _checked(self, setting: Any, batch: int | None, length: int | None) -> Outcome:
        spec = parse_setting(setting)
        if isinstance(spec, PlanList):
            check_patterns(spec, self._classes, also=PLAIN_SETTINGS)
        if spec == "checkpoint" and not self.predictor.blocks:
            raise ValueError(f"{self.model} has no repeated blocks to checkpoint")
        batch = self._size("batch", batch)
        length = self._size("length", length)
        outcome = self.predictor.verified(spec, batch, length)
        problem = peak_problem(spec, outcome.peak) if isinstance(spec, Peak) else outcome.problem
        if problem and not isinstance(spec, Budget | Peak):
            raise ValueError(problem)
        longest = self.predictor.call.longest
        if longest and length and length > longest:
            problem = f"this model takes a length of at most {longest}, so the figure for {length} is only notional"
        if problem:
            warn(problem)
        return outcome

    def _size(self, axis: str, given: Any) -> int | None:
        if given is None:
            return None
        if isinstance(given, bool) or not hasattr(given, "__index__"):
            raise TypeError(f"{axis} is a whole number, not {given!r}")
        if not 1 <= (size := operator.index(given)) <= _LARGEST_SIZE:
            raise ValueError(f"{axis} must be from 1 to {_LARGEST_SIZE:,}, not {size}")
        if getattr(self, axis) is None:
            raise ValueError(f"this call has no {axis}: the model takes no other size on any axis that could be one")
        return size

    def gaps_of(self, outcome: Outcome) -> int:
        unused_heap = self._allowance.unused_heap if self._allowance else None
        return 0 if unused_heap is None else outcome.timeline.malloc_gaps(outcome.nbytes, unused_heap)

    def _needed(self, outcome: Outcome) -> int:
        """What must be within the room."""
        return outcome.first_peak + self.gaps_of(outcome)

    def _largest_sizes(self, axis: str) -> dict[str, int]:
        """Of each setting. The largest of all is verified first, since that may serve for the rest."""
        if self.room is None or getattr(self, axis) is None:
            return {}
        most = _LARGEST_SIZE if axis == "batch" else self.predictor.call.longest or LONGEST
        sizes = {each: self._predicted_largest(each, axis, self.room, most) for each in self.predictor.settings}
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        return {each: self._verified_largest(each, axis, sizes[each], self.room, most) for each in order}

    def _predicted_largest(self, setting: str, axis: str, room: float, most: int) -> int:
        def needed(size: int) -> int:
            return self._needed(self.predictor.outcome(setting, **{axis: size}))

        return largest_within(needed, room, getattr(self, axis), most)

    def _verified_largest(self, setting: str, axis: str, size: int, room: int, most: int) -> int:
        """Where a rehearsal shows the prediction to be off, the search goes on with that error taken out."""
        fitting = 0
        attempts = itertools.count()
        while size > fitting:
            found = self._needed(self.predictor.verified(setting, **{axis: size}))
            predicted = self._needed(self.predictor.outcome(setting, **{axis: size}))
            if found > room:
                most = size - 1
            elif found == predicted or found > _NEARLY_FULL * room or next(attempts) == 2:
                return size
            else:
                fitting = size
            size = self._predicted_largest(setting, axis, (1 + _NEARLY_FULL) / 2 * room * predicted / found, most)
        return fitting


def largest_within(peak_at: Callable[[int], float], limit: float, size: int, most: int) -> int:
    """From 1 to `most`, or 0. It is within the limit, and the next is not. The search starts at `size`.

    A peak is nearly a straight line in a size, so secants come close in a few steps.
    """
    low, high = 0, most + 1
    before, peak_before = 0, 0.0
    size = min(size, most)
    turns = itertools.count()
    while high - low > 1:
        peak = peak_at(size)
        low, high = (size, high) if peak <= limit else (low, size)
        slope = (peak - peak_before) / (size - before)
        before, peak_before = size, peak
        aim = size + (limit - peak) / slope if slope > 0 else math.inf
        if not low <= aim <= high or next(turns) > _SECANTS:
            aim = (low + high) / 2
        size = int(min(max(aim, low + 1), high - 1, 16 * size))
    return low


def moment_of_peak(footprint: Footprint) -> str:
    if footprint.moment == "update":
        return "the optimizer's step"
    module = f"layer {footprint.module}" if footprint.module[:1].isdigit() else footprint.module
    return f"{footprint.moment} of {module or 'the model itself'}"


def holders_of(footprint: Footprint) -> list[tuple[str, int]]:
    """The modules that hold the most at the peak, with their bytes."""
    totals = summed(footprint.holders, fold_own_numbers(footprint.holders))
    return [(module, size) for module, size in totals.most_common(_MOST_HOLDERS) if size > footprint.peak / 100]


def code_for(
    setting: str, model: torch.nn.Module, variable: str, is_wrapped: bool, checkpoints: Checkpoints | None = None
) -> str:
    """The user's `variable` holds the plain `model` or its wrapper. `checkpoints` carry out a recompute setting."""
    modules = ModuleTree.of(model)
    is_plain = setting in PLAIN_SETTINGS or checkpoints is not None
    lines = ["import ortlab"] if is_wrapped or not is_plain else []
    if is_wrapped and is_plain:
        lines.append(f"{variable} = ortlab.unwrap({variable})")
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"  # transformers renamed it
    if setting != "checkpoint" and checkpointed_by_transformers(model):
        lines.append(f"{variable}.{name}_checkpointing_disable()")
    if setting == "checkpoint" and model.training and getattr(model, "supports_gradient_checkpointing", False):
        lines.append(f'{variable}.{name}_checkpointing_enable({{"use_reentrant": False}})')
    elif setting == "checkpoint":  # transformers' own do nothing in eval mode
        lines.append(plain_code(dict.fromkeys(repeated_blocks(modules.classes), False), modules, variable))
    elif checkpoints is not None:
        lines.append(plain_code(checkpoints, modules, variable))
    elif not is_plain and is_wrapped:
        lines.append(f'ortlab.set_recompute({variable}, "{setting}")')
    elif not is_plain:
        option = "" if setting == "off" else f', recompute="{setting}"'
        lines.append(f"{variable} = ortlab.wrap({variable}{option})")
    return "\n".join(lines)
