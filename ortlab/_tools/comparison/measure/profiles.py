"""Times each operator of a step, and sets a wrapped step beside the plain one, module by module."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ortlab._base.torch_internals import dispatch
from ortlab._capture.recorder import FunctionRecorder
from ortlab._capture.step_recorder import StepRecorder
from ortlab._engine.call_log import CallLog
from ortlab._engine.describe.facts import ModelFacts, StepPart
from ortlab._engine.op_log import Detail
from ortlab._step.blocks import patterns_of
from ortlab._step.step import Step
from ortlab._tools.comparison.findings import ModuleTime
from ortlab._tools.held_step import HeldStep

_TIMED = Detail.GRADIENTS | Detail.TIMES


def plain_step(model: torch.nn.Module, step: Callable[[], object]) -> Step:
    """Runs the step once, and describes what it did within the model."""
    call_log = CallLog(detail=_TIMED)
    with dispatch.out_of_sight():
        FunctionRecorder(call_log, model).run(step)
    facts = ModelFacts()
    facts.add(model, "")
    described = HeldStep([StepPart(call_log, facts)]).describe()
    return replace(described, training=model.training, grad_enabled=torch.is_grad_enabled(), calls=1)


def wrapped_step(step: Callable[[], object]) -> HeldStep:
    """Runs the step once, and keeps its wrapped calls, with the times of all that they left to PyTorch."""
    recorder = StepRecorder(_TIMED, variables=[])
    with dispatch.out_of_sight():
        recorder.run(step)
    return HeldStep([StepPart(log, replace(model, name="")) for log, model in recorder.parts if model.options])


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
