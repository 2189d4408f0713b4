"""The engine of one wrapper: turns traced graphs into programs and keeps what they share."""

import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ortlab._base import interrupts
from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._base.torch_internals.autograd import NO_PASS, running_pass
from ortlab._ir.fragment import Fragment

from .call_log import CallContext, CallLog
from .options import Options, check_options
from .partition.reading import read
from .recompute.choices import CallChoices
from .recompute.policy import RecomputePolicy
from .recompute.spec import RecomputeSpec
from .run import memory
from .run.program import Program
from .run.region import Region
from .run.share import clearly_gains, flops_by_place
from .steps import Steps


class Engine:
    """`wrap` makes one for each wrapper, and it lives as long."""

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        self.options = check_options(**options)
        self.listeners: list[Callable[[], None]] = []  # called after the recompute spec changes
        self.steps = Steps()
        self.recompute = RecomputePolicy(model, self.options.recompute)
        self._regions: weakref.WeakValueDictionary[Hashable, Region] = weakref.WeakValueDictionary()
        self._has_new_graph = True
        self._has_warned = False
        weakref.finalize(self, _release_memory, os.getpid()).atexit = False

    @property
    def last(self) -> CallLog | None:
        return self.steps.last

    def configure(self, **options: Any) -> None:
        """Raises, changing nothing, if an option is bad."""
        checked = check_options(**options)
        self.set_recompute(checked.recompute)
        self.options = checked

    def set_recompute(self, spec: RecomputeSpec, for_peak: RecomputeSpec | None = None) -> None:
        """Raises, changing nothing, if the last step cannot meet the spec. `for_peak` meets a peak, if it is known."""
        self.recompute.set(spec, self.steps.with_gradients(), for_peak)
        has_changed = spec != self.options.recompute
        self.options = replace(self.options, recompute=spec)
        if has_changed:
            for listener in list(self.listeners):
                listener()

    def compile(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Program:
        self._has_new_graph = True
        engine = weakref.proxy(self)
        return Program(read(graph, example_inputs), self._region_for, lambda: engine._options_between_regions())

    def _options_between_regions(self) -> Options:
        """A program asks before each region, which is also a safe point for a Ctrl-C."""
        interrupts.raise_if_pending()
        return self.options

    def _region_for(self, fragment: Fragment, resident: tuple[bool, ...]) -> Region:
        """Equal fragments, such as the blocks of a transformer, are built once."""
        return self._regions.setdefault((fragment.key, resident), Region(fragment, resident))

    def new_call_log(self, context: CallContext) -> CallLog:
        return CallLog(context, torch.is_grad_enabled(), CallChoices(self.recompute.choices))

    def begin_call(self, context: CallContext) -> CallLog:
        self.recompute.follow_weights()
        call_log = self.new_call_log(context)
        if running_pass() != NO_PASS and (host := self.steps.host_for_rerun()):
            host.keep_rerun(call_log)
            call_log.is_plain_by_choice = host.is_plain_by_choice
        elif call_log.grad_enabled:
            self.enter_step(call_log)
        return call_log

    def enter_step(self, call_log: CallLog) -> None:
        """For a call with gradients, before it runs."""
        call_log.grad_enabled = True
        if finished := self.steps.close_finished():
            self.recompute.learn_from_step(finished, call_log)
        self.steps.take_place(call_log)

    def finish_call(self, call_log: CallLog) -> None:
        is_first = self.last is None
        if not call_log.is_rerun:
            self.steps.add(call_log)
        if call_log.error:
            return
        self.recompute.learn_from_call(call_log)
        if not (self._has_warned or call_log.is_plain_by_choice) and (is_first or self._has_new_graph):
            self._has_new_graph = False
            self._warn_if_mostly_pytorch(call_log)

    @staticmethod
    def clearly_gains(call_log: CallLog) -> bool:
        return clearly_gains(call_log)

    def _warn_if_mostly_pytorch(self, call_log: CallLog) -> None:
        in_ort, in_pytorch = flops_by_place(call_log)
        if in_pytorch > in_ort:
            self._has_warned = True
            share = in_pytorch / (in_pytorch + in_ort)
            message = f"{share:.0%} of this model's work stayed in PyTorch; ortlab.report(model) says why"
            warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())


def _release_memory(process: int) -> None:
    if process == os.getpid():  # a forked child may have inherited the arena's lock
        memory.release()
