"""Turns the logs of a step into the `Step` that reports and graphs show."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ortlab._engine.recompute.modules import repeated_blocks
from ortlab._engine.recompute.past_calls import UsesByRun
from ortlab._engine.recompute.uses import Selection
from ortlab._step.blocks import paths_to
from ortlab._step.nonfinite import Nonfinite
from ortlab._step.step import Step, StepNode
from ortlab._step.times import Times

from .backward import BackwardNodes
from .checkpointing import CheckpointedCalls
from .facts import StepPart
from .forward import ForwardNodes
from .times import kept_profile, time_nodes, with_times

_NO_BACKWARD = "No backward pass ran while this was recorded, so it is drawn as it would run."
_SPLIT_BLOCKS = (
    'Custom autograd Functions cut the blocks into pieces, and "layers" keeps the inputs of every piece, so this may '
    "need more memory than plain PyTorch. Your own torch.utils.checkpoint around each block keeps less."
)


def describe_step(
    parts: Sequence[StepPart],
    uses: UsesByRun,
    selection: Selection | None,
    checkpointed: Sequence[CheckpointedCalls],
    is_recorded: bool,
    timed: bool = False,
    times: Times | None = None,
) -> Step:
    """Without a selection, the step is described as it ran."""
    profiler = kept_profile if times else functools.cache(time_nodes)
    forward = ForwardNodes(parts, uses, selection, profiler if timed else None)
    backward = BackwardNodes(forward.groups, assumes_all=not is_recorded)
    in_time = [(group.at.moment, node) for group in forward.groups if not group.is_rerun for node in group.forward]
    in_time = [
        (moment, node if node.id in backward.reached or node.gradient == "stops" else replace(node, gradient="none"))
        for moment, node in in_time
    ]
    in_time += [*backward.nodes, *forward.updates]
    found = Nonfinite([node for _, node in sorted(in_time, key=lambda each: each[0])])
    calls = [part for part in parts if part.model.options]
    call_logs = [part.call_log for part in calls]
    notes = [note for call_log in call_logs for note in call_log.notes]
    if is_recorded and backward.is_assumed and backward.nodes:
        notes.append(_NO_BACKWARD)
    nodes = tuple(found.first if found.first and node.id == found.first.id else node for _, node in in_time)
    for each in checkpointed:
        if note := each.note():
            nodes = each.drawn_into(nodes, forward.groups)
            notes.append(note)
    recompute = next((spec for each in call_logs if (spec := each.recompute.choices.spec) != "off"), "off")
    if recompute == "layers" and _has_split_blocks(nodes, calls):
        notes.append(_SPLIT_BLOCKS)
    if times:
        works = {node.id: (moment, 0) for moment, node in backward.nodes}
        works |= {node.id: group.at.work for group in forward.groups for node in group.forward}
        nodes, times = with_times(nodes, works, forward.modules, times)
    modules = {part.model.path(path): kind for part in parts for path, kind in part.model.modules.items()}
    return Step(
        model=_title(nodes) if is_recorded else modules.get("", ""),
        nodes=nodes,
        regions=forward.regions,
        modules={"": "", **modules},
        training=any(call_log.context.training for call_log in call_logs) or not calls,
        grad_enabled=any(call_log.grad_enabled or call_log.reruns for call_log in call_logs) or bool(backward.nodes),
        gradients=next((part.model.options.source for part in calls if part.model.options), "torch"),
        ort_operators=forward.ort_operators,
        notes=tuple(dict.fromkeys(notes)),
        misfit=next((part.model.misfit for part in calls if part.model.misfit), None),
        recompute=recompute,
        calls=len(calls),
        is_recorded=is_recorded,
        first_nonfinite=found.first.id if found.first else None,
        harmless_nonfinite=tuple(node.id for node in found.harmless),
        finding=str(found) if any(node.values for node in nodes) else "",
        error=next((call_log.error for call_log in reversed(call_logs) if call_log.error), ""),
        frozen=_frozen(parts),
        times=times,
        is_fast=any(part.model.options and part.model.options.fast for part in calls),
    )


def _has_split_blocks(nodes: Sequence[StepNode], calls: Sequence[StepPart]) -> bool:
    around = {path for node in nodes if node.runs_in == "pythonop" for path in paths_to(node.module)}
    trees = {model.name: (model, model.tree) for _, model in calls if model.tree}.values()
    return any(model.path(block) in around for model, tree in trees for block in repeated_blocks(tree.classes))


def _title(nodes: Sequence[StepNode]) -> str:
    names = dict.fromkeys(node.module.partition(".")[0] for node in nodes if node.module)
    return ", ".join(names) or "No model"


def _frozen(parts: Sequence[StepPart]) -> tuple[str, ...]:
    """A module that is trained in one call and frozen in another is not listed; its nodes tell which is which."""
    frozen = dict.fromkeys(part.model.path(path) for part in parts for path in sorted(part.model.frozen))
    trained = {part.model.path(path) for part in parts for path in part.model.trained}
    return tuple(path for path in frozen if path not in trained)
