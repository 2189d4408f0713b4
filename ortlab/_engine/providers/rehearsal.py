"""A rehearsal on fake tensors, for an estimate. Its regions open no session, and give fake results."""

import functools
from typing import Any

import torch

from ortlab._base.torch_internals import fakes
from ortlab._engine import providers
from ortlab._engine.call_log import CallLog
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import OpLog
from ortlab._engine.partition.regions import Site
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import Region, RegionRun, SiteCall, wanted_inputs
from ortlab._engine.run.variant import NO_MEMORY, Variant
from ortlab._engine.tape import Operation, RehearsedRun, Tape
from ortlab._ir.fragment import Fragment
from ortlab._step.blocks import common_module

from .base import Provider


class RehearsalProvider(Provider):
    """Has the graphs built that a real step would run, and logs each run in place of running it."""

    name = "rehearsal"
    computes = False
    tape: Tape  # of the step that is being rehearsed

    def __init__(self, faker: fakes.Faker, chosen: str | None) -> None:
        self._chosen = chosen
        self.faker = faker
        self.heeds_handicaps = False

    def builds_for(self, fragment: Fragment) -> Provider:
        return providers.place(fragment, self._chosen).provider

    def run_region(self, region: Region, call: SiteCall) -> tuple[torch.Tensor, RegionRun]:
        inputs, sizes, options, call_log, site, scope = call
        wanted = wanted_inputs(inputs)

        def variant_at(sizes: tuple[int, ...]) -> Variant | Fallback:
            with fakes.out_of_rehearsal():
                built = region.built_for(wanted, sizes, options, call_log)
            return built if isinstance(built, Fallback) else built.variant

        variant = variant_at(sizes)
        if isinstance(variant, Fallback):
            return region.in_pytorch(call, variant)
        if self.heeds_handicaps and (handicap := variant.provider.handicap(variant.fragment)):
            return region.in_pytorch(call, Fallback(Cause.SPEED, handicap))
        # Python may read what is computed from ids and masks alone, so that keeps its values.
        is_known = not (any(map(fakes.is_fake, inputs)) or variant.fragment.metas[-1].dtype.is_floating_point)
        if is_known or 0 in variant.sized(sizes).result_shape:
            return region.in_pytorch(call, NO_MEMORY)
        are_copied = tuple(not each.is_contiguous() for each in inputs)
        run = RehearsedRun(site, scope, sizes, variant_at, are_copied, self.tape.now)
        with torch.set_grad_enabled(bool(variant.joint.receivers)):
            result = _FakeRegion.apply(self, run, variant, *inputs)
        return result, RegionRun(variant, (OpLog(result.requires_grad),))


def running_module(call_log: CallLog | None) -> str:
    """For what a graph leaves to PyTorch, such as drawing a dropout mask. Between graphs, it is not known."""
    call = call_log.events[-1] if call_log and call_log.events else None
    if not isinstance(call, GraphCall) or len(call.runs) == len(call.program.steps):
        return ""
    step = call.program.steps[len(call.runs)]  # a step is listed once it is done
    return common_module(step.modules(call.scope)) if isinstance(step, Site) else call.scope.module_of(step.origin)


def skips_rows(call_log: CallLog | None) -> bool:
    events = call_log.events if call_log else ()
    return any(isinstance(each, GraphCall) and each.program.row_totals for each in events)


class _FakeRegion(torch.autograd.Function):
    """It saves a token in place of its stash. Under the user's checkpoint, backward gets that of the second run."""

    @staticmethod
    def forward(ctx: Any, provider: RehearsalProvider, run: RehearsedRun, variant: Variant, *inputs: Any) -> Any:
        tape = ctx.tape = provider.tape
        ctx.empty = functools.partial(provider.faker.empty, device=tape.device)
        with fakes.out_of_rehearsal():
            result = ctx.empty(variant.sized(run.sizes).result_shape, variant.fragment.metas[-1].dtype)
            token = ctx.empty((1,), torch.uint8)
        tape.add_operation(inputs, [result, token], Operation("region", run.module, region=run))
        ctx.receivers = variant.joint.receivers
        ctx.metas = [(each.shape, each.dtype) for each in inputs]
        ctx.save_for_backward(token)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        tape = ctx.tape
        run = tape.operations[tape.buffers[tape.index_of(*ctx.saved_tensors)].born].region
        grad = grad.contiguous()
        with fakes.out_of_rehearsal():
            gradients = {at: ctx.empty(*ctx.metas[at]) for at in ctx.receivers}
        run.backward_at = tape.now
        tape.add_operation([grad], list(gradients.values()), Operation("region", run.module, region=run))
        return None, None, None, *map(gradients.get, range(len(ctx.metas)))
