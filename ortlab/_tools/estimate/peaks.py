"""The figures of an estimate: each setting's peak, its largest sizes within the limit, and the code that sets it."""

import operator
import warnings
from typing import Any

import torch

from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._engine.forecast.forecast import Outcome
from ortlab._engine.recompute.checkpoint_code import plain_code
from ortlab._engine.recompute.modules import ModuleTree, module_classes, repeated_blocks
from ortlab._engine.recompute.solver import peak_problem
from ortlab._engine.recompute.spec import Budget, Peak, PlanList, check_patterns
from ortlab._step.memory import Footprint, SettingRow

from .allowance import Allowance, malloc_keeps_gaps
from .prediction import LONGEST, PLAIN_SETTINGS, Predictor, largest_within, parse_setting

_SETTINGS = *PLAIN_SETTINGS, "off", "cheap", "50%", "layers"
_LARGEST_SIZE = 1 << 30
_RETURNING_FREED_MEMORY = """\
import ctypes
ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD, or glibc would keep what checkpoints free
"""


class PredictedPeaks:
    """What the advice, the page and the figures of an estimate are made from."""

    def __init__(
        self, model: torch.nn.Module, predictor: Predictor, allowance: Allowance | None, variable: str, is_wrapped: bool
    ) -> None:
        self.model = type(model).__name__
        self.batch = predictor.batch.size if predictor.batch else None
        self.length = predictor.length.size if predictor.length else None
        self.within = allowance.limit if allowance else None
        self.room = allowance.room if allowance else None  # the largest peak that fits
        self._predictor = predictor
        self._classes = module_classes(model)
        settings = (each for each in _SETTINGS if each != "checkpoint" or predictor.blocks)
        self.rows = [
            self._row(each, code_for(each, model, variable, is_wrapped))
            for each in settings
            if not self._at(each).problem
        ]
        as_it_is = "off" if is_wrapped else "pytorch"
        fitting = [row for row in self.rows if row.fits]
        self.choice = min(fitting, key=lambda row: (row.extra_seconds, row.setting != as_it_is), default=None)

    def peak(self, setting: Any = "pytorch", *, batch: int | None = None, length: int | None = None) -> int:
        """The bytes of weights, gradients, optimizer state, activations and scratch at the step's peak.

        `setting` is "pytorch", "checkpoint" (around each block), or any recompute spec. A size left out is the call's.
        """
        return self._checked(setting, batch, length).peak

    def footprint(self, setting: Any = "pytorch", *, batch: int | None = None, length: int | None = None) -> Footprint:
        """The same peak in detail: its `parts`, the `moment` and `module` at which it falls, and its `holders`."""
        return self._checked(setting, batch, length).footprint

    def _at(self, setting: Any, batch: int | None = None, length: int | None = None) -> Outcome:
        return self._predictor.outcome(parse_setting(setting), batch or self.batch or 1, length or self.length or 1)

    def _checked(self, setting: Any, batch: int | None, length: int | None) -> Outcome:
        spec = parse_setting(setting)
        if isinstance(spec, PlanList):
            check_patterns(spec, self._classes, also=PLAIN_SETTINGS)
        if spec == "checkpoint" and not self._predictor.blocks:
            raise ValueError(f"{self.model} has no repeated blocks to checkpoint")
        outcome = self._at(spec, _size("batch", batch, self.batch), _size("length", length, self.length))
        problem = peak_problem(spec, outcome.peak) if isinstance(spec, Peak) else outcome.problem
        if problem and not isinstance(spec, Budget | Peak):
            raise ValueError(problem)
        longest = self._predictor.longest
        if longest and length and length > longest:
            problem = f"this model takes a length of at most {longest}, so the figure for {length} is only notional"
        if problem:
            warnings.warn(problem, OrtlabWarning, stacklevel=user_stacklevel())
        return outcome

    def _row(self, setting: str, code: str) -> SettingRow:
        outcome = self._at(setting)
        figures = setting, outcome.peak, outcome.extra_seconds, {**outcome.footprint.parts}, code
        if (room := self.room) is None:
            return SettingRow(*figures)

        def largest(axis: str, size: int | None, most: int) -> int | None:
            if size is None:
                return None
            return largest_within(lambda each: self._at(setting, **{axis: each}).peak, room, size, most)

        longest = self._predictor.longest or LONGEST
        return SettingRow(
            *figures,
            outcome.peak <= room,
            largest("batch", self.batch, _LARGEST_SIZE),
            largest("length", self.length, longest),
        )


def _size(axis: str, given: Any, own: int | None) -> int | None:
    if given is None:
        return None
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{axis} is a whole number, not {given!r}")
    if not 1 <= (size := operator.index(given)) <= _LARGEST_SIZE:
        raise ValueError(f"{axis} must be from 1 to {_LARGEST_SIZE:,}, not {size}")
    if own is None:
        raise ValueError(f"this call has no {axis}: the model takes no other size on any axis that could be one")
    return size


def code_for(setting: str, model: torch.nn.Module, variable: str, is_wrapped: bool) -> str:
    """`model` is the plain model. The user's `variable` holds either that or its wrapper."""
    unwrapping = [f"{variable} = ortlab.unwrap({variable})"] if is_wrapped else []
    if setting == "pytorch":
        return "\n".join(unwrapping)
    if setting == "checkpoint":
        modules = ModuleTree.of(model)
        for_malloc = [_RETURNING_FREED_MEMORY] if malloc_keeps_gaps(modules.device) else []
        return "\n".join([*for_malloc, *unwrapping, _checkpointing(model, modules, variable)])
    if is_wrapped:
        return f'ortlab.set_recompute({variable}, "{setting}")'
    option = "" if setting == "off" else f', recompute="{setting}"'
    return f"{variable} = ortlab.wrap({variable}{option})"


def _checkpointing(model: torch.nn.Module, modules: ModuleTree, variable: str) -> str:
    if model.training and getattr(model, "supports_gradient_checkpointing", False):  # in eval mode it does nothing
        return f'{variable}.gradient_checkpointing_enable({{"use_reentrant": False}})'
    return plain_code(dict.fromkeys(repeated_blocks(modules.classes), False), modules, variable)
