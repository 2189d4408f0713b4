"""The figures of an estimate: each setting's peak, its largest sizes within the limit, and the code that sets it."""

import itertools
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
from ortlab._step.plans import Checkpoints

from .allowance import Allowance, malloc_keeps_gaps
from .prediction import LONGEST, PLAIN_SETTINGS, Predictor, checkpointed_by_transformers, largest_within, parse_setting

_NEARLY_FULL = 0.94  # of the room
_LARGEST_SIZE = 1 << 30
_RETURNING_FREED_MEMORY = """\
import ctypes
ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD, or glibc would keep what a step frees"""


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
        self.device = predictor.fake_model.device.type
        settings = settings_of(predictor)
        reach = {axis: self._reach(settings, axis) for axis in ("batch", "length")}

        def code(setting: str) -> str:
            for_malloc = malloc_keeps_gaps(predictor.fake_model.device) and (setting == "checkpoint" or bool(allowance))
            checkpoints = None if predictor.uses_wrapper or setting in PLAIN_SETTINGS else self._at(setting).checkpoints
            return code_for(setting, model, variable, is_wrapped, for_malloc, checkpoints)

        self.rows = [
            self._row(each, code(each), reach["batch"].get(each), reach["length"].get(each)) for each in settings
        ]
        as_it_is = "off" if is_wrapped else "pytorch"
        fitting = [row for row in self.rows if row.fits]
        self.choice = min(fitting, key=lambda row: (row.extra_seconds, row.setting != as_it_is), default=None)

    def label(self, setting: str) -> str:
        other = f'recompute="{setting}"' if self._predictor.uses_wrapper else f'checkpoints for "{setting}"'
        return {"pytorch": "plain PyTorch", "checkpoint": "checkpointed blocks"}.get(setting, other)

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

    def _verified(self, setting: Any, batch: int | None = None, length: int | None = None) -> Outcome:
        return self._predictor.verified(parse_setting(setting), batch or self.batch or 1, length or self.length or 1)

    def _checked(self, setting: Any, batch: int | None, length: int | None) -> Outcome:
        spec = parse_setting(setting)
        if isinstance(spec, PlanList):
            check_patterns(spec, self._classes, also=PLAIN_SETTINGS)
        if spec == "checkpoint" and not self._predictor.blocks:
            raise ValueError(f"{self.model} has no repeated blocks to checkpoint")
        outcome = self._verified(spec, _size("batch", batch, self.batch), _size("length", length, self.length))
        problem = peak_problem(spec, outcome.peak) if isinstance(spec, Peak) else outcome.problem
        if problem and not isinstance(spec, Budget | Peak):
            raise ValueError(problem)
        longest = self._predictor.longest
        if longest and length and length > longest:
            problem = f"this model takes a length of at most {longest}, so the figure for {length} is only notional"
        if problem:
            warnings.warn(problem, OrtlabWarning, stacklevel=user_stacklevel())
        return outcome

    def _row(self, setting: str, code: str, batch: int | None, length: int | None) -> SettingRow:
        outcome = self._at(setting)
        fits = None if self.room is None else outcome.first_peak <= self.room
        parts = {**outcome.footprint.parts}
        return SettingRow(setting, outcome.peak, outcome.extra_seconds, parts, code, fits, batch, length)

    def _reach(self, settings: list[str], axis: str) -> dict[str, int]:
        """The largest size of each setting. The largest of all is verified first, since that may serve for the rest."""
        if self.room is None or getattr(self, axis) is None:
            return {}
        sizes = {each: self._predicted_largest(each, axis, self.room) for each in settings}
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        return {each: self._verified_largest(each, axis, sizes[each], self.room) for each in order}

    def _predicted_largest(self, setting: str, axis: str, room: float) -> int:
        most = _LARGEST_SIZE if axis == "batch" else self._predictor.longest or LONGEST
        return largest_within(
            lambda each: self._at(setting, **{axis: each}).first_peak, room, getattr(self, axis), most
        )

    def _verified_largest(self, setting: str, axis: str, size: int, room: int) -> int:
        """Where a rehearsal shows the prediction to be off, the search goes on with that error taken out."""
        fitting = 0
        attempts = itertools.count()
        while size > fitting:
            peak = self._verified(setting, **{axis: size}).first_peak
            predicted = self._at(setting, **{axis: size}).first_peak
            if peak <= room and (peak == predicted or peak > _NEARLY_FULL * room or next(attempts) == 2):
                return size
            fitting = size if peak <= room else fitting
            size = self._predicted_largest(setting, axis, (1 + _NEARLY_FULL) / 2 * room * predicted / peak)
        return fitting


def settings_of(predictor: Predictor) -> list[str]:
    """Those that have a row. As plain code, a percentage would fill a page."""
    batch, length = (axis.size if axis else 1 for axis in (predictor.batch, predictor.length))
    settings = ["pytorch", "checkpoint"] if predictor.blocks else ["pytorch"]
    settings += ["off", "cheap", "50%", "layers"] if predictor.uses_wrapper else ["cheap", "layers"]
    return [each for each in settings if not predictor.outcome(parse_setting(each), batch, length).problem]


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


def code_for(
    setting: str,
    model: torch.nn.Module,
    variable: str,
    is_wrapped: bool,
    for_malloc: bool = False,
    checkpoints: Checkpoints | None = None,
) -> str:
    """The user's `variable` holds the plain `model` or its wrapper. `checkpoints` carry out a recompute setting."""
    modules = ModuleTree.of(model)
    is_plain = setting in PLAIN_SETTINGS or checkpoints is not None
    lines = [_RETURNING_FREED_MEMORY] if for_malloc else []
    if is_wrapped or not is_plain:
        lines.append("import ortlab")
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
