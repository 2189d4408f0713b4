"""A rehearsal on fake tensors, for an estimate. Its regions open no session, and give fake results."""

from collections.abc import Callable
from typing import Any

import torch

from ortlab._base.torch_internals import fakes
from ortlab._engine import providers
from ortlab._engine.call_log import CallLog
from ortlab._engine.engine import Engine
from ortlab._engine.fallback import Fallback
from ortlab._engine.op_log import OpLog
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.uses import common_module
from ortlab._engine.rehearsal.fake_model import FakeModel
from ortlab._engine.rehearsal.tape_writer import TapeWriter
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.recompute import modules_of
from ortlab._engine.run.region import Region, RegionRun, wanted_inputs
from ortlab._engine.run.variant import NO_MEMORY, Variant
from ortlab._engine.tape import RehearsedRun
from ortlab._ir.fragment import Fragment

from .base import Provider


class RehearsalProvider(Provider):
    """Has the graphs built that a real step would run, and puts each run on the tape in place of running it."""

    name = "rehearsal"
    computes = False

    def __init__(self, fake_model: FakeModel, chosen: str | None) -> None:
        self._chosen = chosen
        self._fake_model = fake_model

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
        if 0 in variant.sized(sizes).result_shape:
            return region.in_pytorch(inputs, sizes, call_log, NO_MEMORY)
        writer = self._fake_model.writer
        assert writer is not None
        are_copied = tuple(not each.is_contiguous() for each in inputs)
        at = len(writer.tape.operations)
        run = RehearsedRun(site, scope, sizes, variant_at, modules_of(site, scope), are_copied, at)
        with torch.set_grad_enabled(bool(variant.joint.receivers)):
            result = _FakeRegion.apply(writer, run, variant, *inputs)
        return result, RegionRun(variant, (OpLog(result.requires_grad),))

    def follow(self, engine: Engine, call: Callable[[], Any]) -> Any:
        """Makes a call of the engine's wrapper, and tells the tape what only the engine knows of it."""
        writer = self._fake_model.writer
        assert writer is not None
        writer.module_in_forward = lambda: _running_module(engine.last)
        result = call()
        events = engine.last.events if engine.last else ()
        writer.tape.skips_rows = any(isinstance(each, GraphCall) and each.program.row_totals for each in events)
        return result


def _running_module(call_log: CallLog | None) -> str:
    """For what a graph leaves to PyTorch, such as drawing a dropout mask. Between graphs, it is not known."""
    call = call_log.events[-1] if call_log and call_log.events else None
    if not isinstance(call, GraphCall) or len(call.runs) == len(call.program.steps):
        return ""
    step = call.program.steps[len(call.runs)]  # a step is listed once it is done
    if isinstance(step, Site):
        return common_module(modules_of(step, call.scope))
    return call.scope.module_of(step.origin)


class _FakeRegion(torch.autograd.Function):
    """It saves a token in place of its stash. Under the user's checkpoint, backward gets that of the second run."""

    @staticmethod
    def forward(
        ctx: Any, writer: TapeWriter, run: RehearsedRun, variant: Variant, *inputs: torch.Tensor
    ) -> torch.Tensor:
        empty, device = writer.kernels.faker.empty, writer.tape.device
        with fakes.out_of_rehearsal():
            result = empty(variant.sized(run.sizes).result_shape, variant.fragment.metas[-1].dtype, device)
            token = empty((1,), torch.uint8, device)
        writer.add("region", inputs, [result, token], region=run)
        ctx.writer, ctx.receivers = writer, variant.joint.receivers
        ctx.metas = [(each.shape, each.dtype) for each in inputs]
        ctx.save_for_backward(token)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        writer, tape = ctx.writer, ctx.writer.tape
        run = tape.operations[tape.buffers[writer.index_of(*ctx.saved_tensors)].born].region
        grad = grad.contiguous()
        with fakes.out_of_rehearsal():
            gradients = {at: writer.kernels.faker.empty(*ctx.metas[at], tape.device) for at in ctx.receivers}
        run.backward_at = len(tape.operations)
        writer.add("region", [grad], list(gradients.values()), region=run)
        return None, None, None, *map(gradients.get, range(len(ctx.metas)))
