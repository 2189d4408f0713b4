"""ORT's regions in a rehearsal. They build their graphs, open no session, and give fake results."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ortlab._base.torch_internals import fakes
from ortlab._engine.call_log import CallContext, CallLog
from ortlab._engine.engine import Engine
from ortlab._engine.op_log import OpLog
from ortlab._engine.options import Options
from ortlab._engine.origins import Scope
from ortlab._engine.partition.ops import Op
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.uses import common_module
from ortlab._engine.run.program import GraphCall, Program
from ortlab._engine.run.recomputing import modules_of
from ortlab._engine.run.region import Region, RegionRun
from ortlab._engine.run.variant import Variant
from ortlab._ir.fragment import Fragment
from ortlab._ir.regime import Regime

from .fake_model import FakeModel
from .taping import Taper


@dataclass(eq=False)
class RehearsedRun:
    """One run of a region on a tape. Its forward and its backward operation share it."""

    site: Site
    scope: Scope
    sizes: tuple[int, ...]
    variant_at: Callable[[tuple[int, ...]], Variant | str]  # the graph that runs at any sizes, or why none does
    modules: tuple[str, ...]  # of each call of its fragment
    are_copied: tuple[bool, ...]  # for each input: ORT reads only contiguous memory
    at: int  # the index of its forward operation
    backward_at: int | None = None

    @property
    def module(self) -> str:
        return common_module(self.modules)


class RehearsalEngine(Engine):
    """The engine of a private wrapper around one of a fake copy of the models."""

    def __init__(self, model: torch.nn.Module, fake_model: FakeModel, options: Options) -> None:
        super().__init__(model, gradients=options.gradients, strict=options.strict)
        self._fake_model = fake_model
        self.graphs_traced = 0

    def compile(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Program:
        self.graphs_traced += 1
        with fakes.out_of_rehearsal():
            return super().compile(graph, example_inputs)

    def _region_for(self, fragment: Fragment, resident: tuple[bool, ...]) -> Region:
        return self._regions.setdefault(
            (fragment.key, resident), _RehearsedRegion(fragment, resident, self._fake_model)
        )

    def begin_call(self, context: CallContext) -> CallLog:
        assert self._fake_model.taper is not None
        call_log = CallLog(context, torch.is_grad_enabled())
        self._fake_model.taper.module_in_forward = functools.partial(_running_module, call_log)
        return call_log

    def finish_call(self, call_log: CallLog) -> None:
        """There is nothing to settle or to warn of."""
        assert self._fake_model.taper is not None
        programs = (event.program for event in call_log.events if isinstance(event, GraphCall))
        self._fake_model.taper.tape.skips_rows = any(each.row_totals for each in programs)


def _running_step(call_log: CallLog) -> tuple[Op | Site, Scope]:
    """Of the graph that is running, which lists each step once it is done."""
    call = call_log.events[-1]
    assert isinstance(call, GraphCall)
    return call.program.steps[len(call.runs)], call.scope


def _running_module(call_log: CallLog) -> str:
    """For what a graph leaves to PyTorch, such as drawing a dropout mask. Between graphs, it is not known."""
    last = call_log.events[-1] if call_log.events else None
    if not isinstance(last, GraphCall) or len(last.runs) == len(last.program.steps):
        return ""
    step, scope = _running_step(call_log)
    return common_module(modules_of(step, scope)) if isinstance(step, Site) else scope.path(step.origin.modules[-1][0])


class _RehearsedRegion(Region):
    """Builds the graphs that a real region would, and puts each run on the tape in place of running it."""

    def __init__(self, fragment: Fragment, resident: tuple[bool, ...], fake_model: FakeModel) -> None:
        super().__init__(fragment, resident)
        self._fake_model = fake_model

    def __call__(
        self, inputs: list[torch.Tensor], sizes: tuple[int, ...], options: Options, call_log: CallLog, choose: Any
    ) -> tuple[torch.Tensor, RegionRun]:
        wanted = tuple(at for at, each in enumerate(inputs) if each.requires_grad and torch.is_grad_enabled())

        def variant_at(sizes: tuple[int, ...]) -> Variant | str:
            regime = Regime(self.fragment.bind(sizes), options.strict)
            with fakes.out_of_rehearsal():
                return self._variants[self._find(wanted, options.source if wanted else "", regime, call_log)]

        variant, taper = variant_at(sizes), self._fake_model.taper
        if isinstance(variant, str) or 0 in variant.sized(sizes).result_shape:
            return self._in_pytorch(inputs, sizes, call_log, str(variant), strict=False)
        site, scope = _running_step(call_log)
        assert taper is not None and isinstance(site, Site)
        are_copied = tuple(not each.is_contiguous() for each in inputs)
        run = RehearsedRun(
            site, scope, sizes, variant_at, modules_of(site, scope), are_copied, len(taper.tape.operations)
        )
        with torch.set_grad_enabled(bool(variant.joint.receivers)):
            result = _FakeRegion.apply(taper, run, variant, *inputs)
        return result, RegionRun(variant, frozenset(), "", (OpLog(result.requires_grad),))


class _FakeRegion(torch.autograd.Function):
    """It saves a token in place of its stash. Under the user's checkpoint, backward gets that of the second run."""

    @staticmethod
    def forward(ctx: Any, taper: Taper, run: RehearsedRun, variant: Variant, *inputs: torch.Tensor) -> torch.Tensor:
        empty, device = taper.runner.faker.empty, taper.tape.device
        with fakes.out_of_rehearsal():
            result = empty(variant.sized(run.sizes).result_shape, variant.fragment.metas[-1].dtype, device)
            token = empty((1,), torch.uint8, device)
        taper.add("region", inputs, [result, token], region=run)
        ctx.taper, ctx.receivers = taper, variant.joint.receivers
        ctx.metas = [(each.shape, each.dtype) for each in inputs]
        ctx.save_for_backward(token)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        taper, tape = ctx.taper, ctx.taper.tape
        run = tape.operations[tape.buffers[taper.index_of(*ctx.saved_tensors)].born].region
        grad = grad.contiguous()
        with fakes.out_of_rehearsal():
            gradients = {at: taper.runner.faker.empty(*ctx.metas[at], tape.device) for at in ctx.receivers}
        run.backward_at = len(tape.operations)
        taper.add("region", [grad], list(gradients.values()), region=run)
        return None, None, None, *map(gradients.get, range(len(ctx.metas)))
