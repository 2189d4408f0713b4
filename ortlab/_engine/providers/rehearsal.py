"""A rehearsal on fake tensors, for an estimate. Its regions open no session, and give fake results."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ortlab._base.torch_internals import fakes
from ortlab._engine import providers
from ortlab._engine.call_log import CallLog
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import OpLog
from ortlab._engine.partition.regions import Site
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import Region, RegionRun, wanted_inputs
from ortlab._engine.run.variant import NO_MEMORY, Variant
from ortlab._engine.tape import RegionPass, RehearsedRun
from ortlab._ir.fragment import Fragment
from ortlab._step.blocks import common_module

from .base import Provider


class RehearsalProvider(Provider):
    """Has the graphs built that a real step would run, and logs each run in place of running it."""

    name = "rehearsal"
    computes = False

    def __init__(self, faker: fakes.Faker, chosen: str | None) -> None:
        self._chosen = chosen
        self._faker = faker
        self.step_log = CallLog()  # of the step that is being rehearsed
        self.heeds_handicaps = False

    def builds_for(self, fragment: Fragment) -> Provider:
        return providers.place(fragment, self._chosen).provider

    def run_region(self, region: Region, *call: Any) -> tuple[torch.Tensor, RegionRun]:
        inputs, sizes, options, call_log, site, scope = call
        wanted = wanted_inputs(inputs)

        def variant_at(sizes: tuple[int, ...]) -> Variant | Fallback:
            with fakes.out_of_rehearsal():
                return region.variant_for(wanted, sizes, options, call_log)

        variant = variant_at(sizes)
        if isinstance(variant, Fallback):
            return region.in_pytorch(inputs, sizes, call_log, variant)
        if self.heeds_handicaps and (handicap := variant.provider.handicap(variant.fragment)):
            return region.in_pytorch(inputs, sizes, call_log, Fallback(Cause.SPEED, handicap))
        # Python may read what is computed from ids and masks alone, so that keeps its values.
        is_known = not (any(map(fakes.is_fake, inputs)) or variant.fragment.metas[-1].dtype.is_floating_point)
        if is_known or 0 in variant.sized(sizes).result_shape:
            return region.in_pytorch(inputs, sizes, call_log, NO_MEMORY)
        assert self.step_log.memory is not None
        are_copied = tuple(not each.is_contiguous() for each in inputs)
        run = RehearsedRun(site, scope, sizes, variant_at, site.modules(scope), are_copied, self.step_log.memory.now)
        with torch.set_grad_enabled(bool(variant.joint.receivers)):
            result = _FakeRegion.apply(self.step_log, self._faker, run, variant, *inputs)
        return result, RegionRun(variant, (OpLog(result.requires_grad),))


def running_module(call_log: CallLog | None) -> str:
    """For what a graph leaves to PyTorch, such as drawing a dropout mask. Between graphs, it is not known."""
    call = call_log.events[-1] if call_log and call_log.events else None
    if not isinstance(call, GraphCall) or len(call.runs) == len(call.program.steps):
        return ""
    step = call.program.steps[len(call.runs)]  # a step is listed once it is done
    if isinstance(step, Site):
        return common_module(step.modules(call.scope))
    return call.scope.module_of(step.origin)


def skips_rows(call_log: CallLog | None) -> bool:
    events = call_log.events if call_log else ()
    return any(isinstance(each, GraphCall) and each.program.row_totals for each in events)


def _log_pass(log: CallLog, run: RehearsedRun, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    assert log.memory is not None
    log.add(RegionPass("region", run.module, "", run, log=OpLog(buffers=log.memory.add_operation(inputs, results))), ())


class _FakeRegion(torch.autograd.Function):
    """It saves a token in place of its stash. Under the user's checkpoint, backward gets that of the second run."""

    @staticmethod
    def forward(
        ctx: Any, log: CallLog, faker: fakes.Faker, run: RehearsedRun, variant: Variant, *inputs: torch.Tensor
    ) -> torch.Tensor:
        ctx.log = log
        ctx.empty = functools.partial(faker.empty, device=ctx.log.memory.device)
        with fakes.out_of_rehearsal():
            result = ctx.empty(variant.sized(run.sizes).result_shape, variant.fragment.metas[-1].dtype)
            token = ctx.empty((1,), torch.uint8)
        _log_pass(log, run, inputs, [result, token])
        ctx.receivers = variant.joint.receivers
        ctx.metas = [(each.shape, each.dtype) for each in inputs]
        ctx.save_for_backward(token)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        memory = ctx.log.memory
        run = ctx.log.events[memory.buffers[memory.index_of(*ctx.saved_tensors)].born].run
        grad = grad.contiguous()
        with fakes.out_of_rehearsal():
            gradients = {at: ctx.empty(*ctx.metas[at]) for at in ctx.receivers}
        run.backward_at = memory.now
        _log_pass(ctx.log, run, [grad], list(gradients.values()))
        return None, None, None, None, *map(gradients.get, range(len(ctx.metas)))
