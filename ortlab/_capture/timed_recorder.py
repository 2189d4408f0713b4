"""The recorder of a timed block. It tells a stopwatch what the block is doing, by what is on the stack."""

import sysconfig
from types import FrameType
from typing import Any

from torch import nn
from torch.utils.data import dataloader

from ortlab._base.folders import OWN_FOLDER, TORCH_FOLDER
from ortlab._base.torch_internals import autograd, dispatch, modules
from ortlab._engine.call_log import CallLog, EagerOp
from ortlab._engine.options import Options
from ortlab._engine.stopwatch import Lap, Sighting, Stopwatch, run_counted
from ortlab._step.times import RECORDING, Activity, Times

from .recorder import has_made_node
from .sources import user_line
from .step_recorder import StepRecorder

_LIBRARIES = (OWN_FOLDER, TORCH_FOLDER, *map(sysconfig.get_path, ("stdlib", "purelib")), "<frozen", "<ortlab>")
_FORWARD = Activity("forward")
_OPTIMIZER = Activity("optimizer")


class TimedRecorder(StepRecorder):
    """What it takes itself to list an operator is booked apart, so that a plain model does not look slower."""

    times: Times  # once it is closed
    _activity = _FORWARD  # of the operator that is being listed

    def open(self) -> None:
        self._stopwatch = Stopwatch(self._look, self._named)
        super().open()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self.times = self._stopwatch.stop()

    def admit(self, call_log: CallLog, model: nn.Module, options: Options) -> None:
        with Lap(Activity("forward", name=RECORDING)):
            super().admit(call_log, model, options)

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stopwatch = self._stopwatch
        if self._is_updating():
            if stopwatch.latest != _OPTIMIZER:  # a closure has run
                self.on_update()
            return run_counted(operator, args, kwargs)
        activity = stopwatch.latest if dispatch.makes_view(operator) else self._look(dispatch.operator_frame())[0]
        if activity.part == "other" and not activity.name and has_made_node(args, kwargs):
            activity = _FORWARD  # such as the loss
        if self.is_in_backward and autograd.running_checkpoint() is None:
            # With no operator to seed it, backward has entered its first node before that could be followed.
            missed = self._unfinished and self._unfinished.event.module
            self.finish_latest()
            with Lap(stopwatch.current or Activity("backward", module=missed or "")):
                return run_counted(operator, args, kwargs)
        self._activity = stopwatch.current if stopwatch.current and stopwatch.current.is_recomputed else activity
        with Lap(activity if self.has_dropped_later else Activity(activity.part, name=RECORDING)):
            return super().observe(operator, args, kwargs)

    def lap(self, event: EagerOp) -> Lap:
        """A checkpoint of ortlab's own has said already whose work it repeats."""
        return Lap(self._activity if self._activity.part == "other" or self._activity.work else event.activity)

    def on_update(self) -> None:
        """All between two such marks is the optimizer's, so that its many small operators need no lap each."""
        with Lap(_OPTIMIZER):
            pass

    def _look(self, innermost: FrameType) -> Sighting:
        running: list[nn.Module] = []
        for frame in modules.outwards(innermost):
            code = frame.f_code
            if code is modules.MODULE_CALL:
                running.append(frame.f_locals["self"])
            elif code is modules.RUN_BACKWARD:
                return Activity("backward", is_recomputed=bool(running)), running
            elif frame is self._update:
                return _OPTIMIZER, []
            elif code.co_filename == dataloader.__file__:
                return Activity("other", name="data loader", source=user_line(innermost, _LIBRARIES)), []
        return (_FORWARD if running else Activity("other", source=user_line(innermost, _LIBRARIES))), running

    def _named(self, sighting: Sighting) -> Activity:
        activity, running = sighting
        return activity._replace(module=self.path_of(running)) if running else activity
