"""Times each operator of a step, and sets a wrapped step beside the plain one, module by module."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType

import torch

from ortlab._base.torch_internals import dispatch, modules
from ortlab._capture.step_recorder import StepRecorder
from ortlab._engine.call_log import CallLog
from ortlab._engine.describe.facts import ModelFacts, StepPart
from ortlab._engine.op_log import Detail
from ortlab._engine.origins import ModulePaths
from ortlab._step.blocks import patterns_of
from ortlab._step.step import Step
from ortlab._tools.comparison.findings import ModuleTime
from ortlab._tools.inspection import HeldStep

from .bench import Bench, Engaged


class _ModelRecorder(StepRecorder):
    """A record's recorder that lists only what runs within one model, under that model's own paths."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(Detail.GRADIENTS | Detail.TIMES, variables=[])
        self._paths = ModulePaths(model)

    def current_log(self) -> CallLog | None:
        running = modules.running_modules(sys._getframe())
        return super().current_log() if any(self._paths.find(each) is not None for each in running) else None

    def module_at(self, frame: FrameType) -> str:
        return self._paths.running(frame)


def profile(bench: Bench, engaged: Engaged, times_ort: bool = False) -> Step:
    """One step, with the time of each operator in PyTorch. With `times_ort`, ORT's profiler repeats each region."""
    recorder = _ModelRecorder(bench.model)
    bench.rewind()
    with dispatch.out_of_sight():
        recorder.run(bench.step, engaged)
    plain = ModelFacts()
    plain.add(bench.model, "")
    parts = [StepPart(log, replace(model, name="") if model.options else plain) for log, model in recorder.parts]
    step = HeldStep(parts or [StepPart(CallLog(), plain)]).describe(timed=times_ort)
    return replace(step, training=bench.model.training, grad_enabled=torch.is_grad_enabled(), calls=1)


def by_module(plain: Sequence[Step], wrapped: Sequence[Step]) -> list[ModuleTime]:
    """Each is several runs of one step. The modules whose time changed most come first."""
    pytorch = _seconds(plain, mark="")
    ortlab = _seconds(wrapped, mark=" (in PyTorch)")
    rows = [ModuleTime(module, dict(pytorch[module]), dict(ortlab[module])) for module in {**pytorch, **ortlab}]
    return sorted(rows, key=lambda row: -abs(row.change))


def _seconds(steps: Sequence[Step], mark: str) -> dict[str, dict[str, float]]:
    """By module and operator. As in ORT's profile, the quickest run of each node counts.

    PyTorch's backward nodes have the name of their forward operator. `mark` follows the name of one outside a region.
    """
    first = steps[0]
    patterns = patterns_of(first.modules, first.modules)
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for runs in zip(*(step.nodes for step in steps if len(step.nodes) == len(first.nodes)), strict=True):
        node = runs[0]
        if node.seconds is not None:
            module = patterns.get(node.module, node.module) or first.model
            op = node.op if node.region else node.op + mark
            totals[module][op] += min(each.seconds for each in runs if each.seconds is not None)
    return totals
