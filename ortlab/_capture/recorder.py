"""Follows all that a block of code does: wrapped calls, plain models, the loss, backward passes and optimizers."""

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ortlab._base.torch_internals import autograd, modules
from ortlab._engine.call_log import CallLog, PythonOpCall, Update
from ortlab._engine.describe.facts import ModelFacts, StepPart
from ortlab._engine.op_log import Detail, values_of_all
from ortlab._engine.options import Options

from .names import ModelNames
from .plain import PlainCode
from .sources import user_line

MAX_OPERATORS = 20_000
_STRETCHES = 40  # plain code is cut into this many parts at the bound, so that the earliest can be dropped
_OUTSIDE_MODELS = "the call is outside every model"


class Recorder(PlainCode):
    """Collects the parts of a recorded step: each wrapped call, and each stretch of plain code between two.

    `ortlab.record` makes one for its block. A wrapped call finds it on the stack of dispatch modes.
    """

    def __init__(
        self, watching: Detail, variables: list[Mapping[str, Any]], has_finding: Callable[[list[StepPart]], bool]
    ) -> None:
        """`has_finding` tells whether a NaN or an infinity was made in these parts, which must then not be dropped."""
        super().__init__(owner=self)
        self.parts: list[StepPart] = []
        self.samples: list[PythonOpCall] = []
        self.has_dropped_earlier = self.has_dropped_later = False
        self._watching, self._names, self._has_finding = watching, ModelNames(variables), has_finding
        self._stretch: StepPart | None = None  # takes the operators that run outside the wrapped calls
        self._step_starts = [0]  # in `parts`: a step of a loop starts after each update
        self._counted_parts = self._operators = 0  # the operators are those of the parts counted so far
        self._thread = threading.get_ident()
        self._update: FrameType | None = None  # of the outermost `step` of an optimizer; see `_is_updating`
        self._hooks: list[Any] = []

    def open(self) -> None:
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        ]
        super().open()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().close()
        self.watcher.owner = self._update = None

    def admit(self, call_log: CallLog, model: nn.Module, options: Options) -> None:
        """Takes a call of a wrapper that is about to run."""
        self.finish_latest()
        is_followed = call_log.samples is not None  # a method comes here for each module that it calls
        if not is_followed and self._make_room():
            self._follow(call_log)
            if not call_log.is_rerun:
                self._stretch = None
                self.parts.append(StepPart(call_log, ModelFacts.of(model, options, self._names.path_of(model))))

    def current_call_log(self) -> CallLog | None:
        if self.has_dropped_later or self._is_updating():
            return None
        if self._stretch is None or len(self._stretch.call_log.events) >= MAX_OPERATORS // _STRETCHES:
            if not self._make_room():
                return None
            self._stretch = StepPart(CallLog(), ModelFacts())
            self._follow(self._stretch.call_log)
            self.parts.append(self._stretch)
        return self._stretch.call_log

    def module_at(self, frame: FrameType) -> str:
        running = modules.running_modules(frame)
        if not running:
            return ""
        self._names.path_of(running[-1])  # the outermost gives its name to those within
        path = self._names.path_of(running[0])
        if self._stretch and path not in self._stretch.model.modules:
            name = path.partition(".")[0]
            self._stretch.model.add(self._names.roots[name], name)
        return path

    def reason_at(self, name: str, frame: FrameType) -> str:
        running = modules.running_modules(frame)
        return f"{self._names.path_of(running[-1])} is not wrapped" if running else _OUTSIDE_MODELS

    def _follow(self, call_log: CallLog) -> None:
        call_log.detail = self._watching
        call_log.samples = self.samples

    def _make_room(self) -> bool:
        """Whether another part may be added. A long loop keeps its latest steps, until one holds the first NaN."""
        if self.has_dropped_later or autograd.running_pass() != self._outer_pass:
            return not self.has_dropped_later
        self._operators += sum(map(_operators_in, self.parts[self._counted_parts :]))
        self._counted_parts = len(self.parts)
        if self._operators <= MAX_OPERATORS or len(self.parts) < 2:
            return True
        half = len(self.parts) // 2
        cut = min((at for at in self._step_starts if half <= at < len(self.parts)), default=half)
        if self._has_finding(self.parts[:cut]):
            self.has_dropped_later = True
            return False
        self._operators -= sum(map(_operators_in, self.parts[:cut]))
        del self.parts[:cut]
        self._step_starts = [at - cut for at in self._step_starts if at >= cut]
        self._counted_parts, self.has_dropped_earlier = len(self.parts), True
        return True

    def _is_updating(self) -> bool:
        """Whether an optimizer's `step` is running. The stack tells, since no hook follows a step that raises."""
        frame: FrameType | None = sys._getframe() if self._update else None
        while frame is not None and frame is not self._update:
            frame = frame.f_back
        return frame is not None

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self._thread:
            return None
        self.finish_latest()
        if not self._is_updating():  # one optimizer's step may call another's, or that of its base class
            self._update = modules.caller_frame()

        def watched(argument: Any) -> Any:
            is_closure = callable(argument) and argument is not optimizer
            return functools.partial(self._run_closure, argument) if is_closure else argument

        return tuple(map(watched, args)), {name: watched(value) for name, value in kwargs.items()}

    def _run_closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        update, self._update = self._update, None
        try:
            return closure(*args, **kwargs)
        finally:
            self._update = update

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if modules.caller_frame() is not self._update:
            return
        self._update = None
        if call_log := self.current_call_log():
            weights = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
            update = Update(type(optimizer).__name__, user_line(modules.caller_frame()), len(weights))
            update.log.values = values_of_all(weights) if self._watching is Detail.VALUES else None
            call_log.add(update, ())
            self._stretch = None
            self._step_starts.append(len(self.parts))


def _operators_in(part: StepPart) -> int:
    return sum(event.operators for event in part.call_log.events)
