"""The engine of one wrapper: turns traced graphs into programs and keeps what they share."""

import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ortlab._base import interrupts
from ortlab._base.errors import warn
from ortlab._base.torch_internals import fakes
from ortlab._base.torch_internals.autograd import NO_PASS, running_pass
from ortlab._ir.dims import evaluate
from ortlab._ir.fragment import Fragment

from . import providers
from .call_log import CallContext, CallLog, EagerOp
from .fallback import Cause
from .options import Options, check_options
from .partition.ops import Op
from .partition.reading import read
from .providers.base import Placement, Provider
from .recompute.choices import CallChoices
from .recompute.past_calls import region_runs
from .recompute.policy import RecomputePolicy
from .recompute.spec import RecomputeSpec
from .run.program import GraphCall, Program
from .run.region import Region
from .run.tuning import Timing, Tuner
from .steps import Steps


class Engine:
    """`wrap` makes one for each wrapper, and it lives as long."""

    def __init__(self, model: torch.nn.Module, provider: Provider | None = None, /, **options: Any) -> None:
        """Without a provider, one is chosen for each fragment."""
        self.options = check_options(**options)
        self.tuner = Tuner(_time_of_regions)
        self.graphs_traced = 0
        self._provider = provider
        self._computes = provider is None or provider.computes
        self._plain_call: tuple[Hashable, CallLog] | None = None  # the last that was plain for speed, and what for
        self.listeners: list[Callable[[], None]] = []  # called after the recompute spec changes
        self.steps = Steps()
        self.recompute = RecomputePolicy(model, self.options.recompute, self.options.provider)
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
        self.recompute.provider = checked.provider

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
        self.graphs_traced += 1
        engine = weakref.proxy(self)
        with fakes.out_of_rehearsal():
            return Program(
                read(graph, example_inputs, self.options.provider),
                self._region_for,
                lambda: engine._options_between_regions(),
            )

    def _options_between_regions(self) -> Options:
        """A program asks before each region, which is also a safe point for a Ctrl-C."""
        interrupts.raise_if_pending()
        return self.options

    def _region_for(self, fragment: Fragment, resident: tuple[bool, ...]) -> Region:
        """Equal fragments, such as the blocks of a transformer, are built once."""
        key = fragment.key, resident, self.options.provider
        if (region := self._regions.get(key)) is None:
            given = self._provider and Placement(self._provider, "")
            placement = given or providers.place(fragment, self.options.provider)
            region = self._regions[key] = Region(fragment, resident, placement)
        return region

    def new_call_log(self, context: CallContext) -> CallLog:
        return CallLog(context, torch.is_grad_enabled(), CallChoices(self.recompute.choices))

    def plain_call_for_speed(self, training: bool, arguments: Sequence[Any]) -> CallLog | None:
        """With `fast=True`: the log of this call, if it is to be plain PyTorch. Equal calls share one."""
        fallback = self.tuner.choose(training, arguments, self.options, self.last)
        if fallback is None:
            return None
        key = fallback.reason, training, torch.is_grad_enabled()
        if self._plain_call is None or self._plain_call[0] != key:
            self._plain_call = key, self.new_call_log(CallContext(training))
            self._plain_call[1].note_plain_call(fallback)
        return self._plain_call[1]

    def begin_call(self, context: CallContext) -> CallLog:
        if not self._computes:  # such a call is no part of a step
            self.steps.last = CallLog(context, torch.is_grad_enabled())
            return self.steps.last
        # A check fills more of the arena than a step does. And an earlier wrapper's gradients may have kept it full.
        if self.last is None or self.last.builds:
            providers.release_memory()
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
        if not self._computes:
            return
        is_first = self.last is None
        if not call_log.is_rerun:
            self.steps.add(call_log)
        if call_log.error:
            return
        self.recompute.learn_from_call(call_log)
        if not (self._has_warned or call_log.is_plain_by_choice) and (is_first or self._has_new_graph):
            self._has_new_graph = False
            self._warn_if_mostly_pytorch(call_log)

    def _warn_if_mostly_pytorch(self, call_log: CallLog) -> None:
        in_ort, in_pytorch, for_speed = _flops_by_place(call_log)
        if self.options.fast and for_speed > in_ort:
            self.tuner.tell_of_loss("most of this model in PyTorch, having timed each region both ways")
        if in_pytorch > in_ort:
            self._has_warned = True
            share = in_pytorch / (in_pytorch + in_ort)
            warn(f"{share:.0%} of this model's work stayed in PyTorch; ortlab.report(model) says why")


def _flops_by_place(call_log: CallLog) -> tuple[int, int, int]:
    """Forward FLOPs in ORT, those that had to stay in PyTorch, and those left there for speed. PythonOps are none."""
    in_ort = in_pytorch = for_speed = 0
    for call, site, run in region_runs(call_log):
        flops = evaluate(sum(site.flops), call.bindings)
        if run.fallback is None:
            in_ort += flops
        elif run.fallback.cause is Cause.SPEED:
            for_speed += flops
        else:
            in_pytorch += flops
    for event in call_log.events:
        if isinstance(event, GraphCall):
            in_pytorch += sum(evaluate(op.flops, event.bindings) for op in event.program.left_out)
        elif isinstance(event, EagerOp):
            in_pytorch += event.log.flops
    return in_ort, in_pytorch, for_speed


def _time_of_regions(call_log: CallLog) -> Timing | None:
    """None for a call with dropout, whose cheap masks always save more than capture costs."""
    steps = (step for event in call_log.events if isinstance(event, GraphCall) for step in event.program.steps)
    masks = (step.result for step in steps if isinstance(step, Op) and step.target is providers.draw_mask)
    if any(not providers.for_device(mask.device).fuses_dropout for mask in masks):
        return None
    timings = [run.variant.timing for *_, run in region_runs(call_log) if run.variant and run.variant.timing]
    return Timing(sum(each.ort for each in timings), sum(each.pytorch for each in timings))


def _release_memory(process: int) -> None:
    if process == os.getpid():  # a forked child may have inherited the arena's lock
        providers.release_memory()
