"""Gives a stopwatch's stretches their modules, and a step's nodes their measured times."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ortlab._engine.call_log import EagerCall
from ortlab._engine.partition.ops import Op
from ortlab._engine.run.program import GraphCall
from ortlab._step.step import StepNode
from ortlab._step.times import Stretch, Times, Work

from .facts import StepPart


def with_times(
    nodes: Sequence[StepNode], works: Mapping[str, Work], parts: Sequence[StepPart], times: Times
) -> tuple[tuple[StepNode, ...], Times]:
    """`works` says for each node's id what it ran in. A region is timed whole, and shared out as its profile says."""
    members: dict[Work | None, list[StepNode]] = defaultdict(list)
    for node in nodes:
        if node.id in works:
            members[works[node.id]].append(node)
    runs: dict[tuple[Work | None, bool], list[Stretch]] = defaultdict(list)
    for stretch in times.stretches:
        runs[stretch.activity.work, stretch.activity.is_recomputed].append(stretch)
    modules = _modules_of(parts)
    placed: list[Stretch] = []
    for (work, _), own in runs.items():
        if work in members:
            placed += _shared_out(own, members[work])
        elif work in modules:
            placed += [replace(each, activity=each.activity._replace(module=modules[work])) for each in own]
        else:
            placed += own
    seconds: dict[str, float] = defaultdict(float)
    for stretch in placed:
        seconds[stretch.activity.node] += stretch.seconds
    timed = tuple(replace(node, seconds=seconds.get(node.id)) for node in nodes)
    return timed, replace(times, stretches=sorted(placed, key=lambda each: each.start))


def _shared_out(stretches: Sequence[Stretch], nodes: Sequence[StepNode]) -> Iterator[Stretch]:
    """The nodes take their turns through the stretches."""
    weights = [node.seconds or 0.0 for node in nodes]
    weights = weights if any(weights) else [node.flops + 1.0 for node in nodes]
    scale = sum(each.seconds for each in stretches) / sum(weights)
    turns = list(pairwise(accumulate((weight * scale for weight in weights), initial=0.0)))
    done = 0.0
    for stretch in stretches:
        activity = stretch.activity
        for node, (begin, end) in zip(nodes, turns, strict=True):
            low, high = max(begin - done, 0), min(end - done, stretch.seconds)
            if high > low:
                is_again = activity.is_recomputed and node.phase == "forward"  # under a checkpoint of ortlab's own
                own = activity._replace(module=node.module, name=node.op, node=node.id + "/again" * is_again)
                own = own._replace(is_recomputed=activity.is_recomputed or node.recomputed)
                pace = (stretch.end - stretch.start) / stretch.seconds
                waited = stretch.waited * (high - low) / stretch.seconds
                start = stretch.start + low * pace
                yield Stretch(own, start, stretch.start + high * pace, high - low, waited, stretch.nbytes)
        done += stretch.seconds


def _modules_of(parts: Sequence[StepPart]) -> dict[Work | None, str]:
    """Also of the work that has no node: views, and the drawing of dropout masks."""
    found: dict[Work | None, str] = {}
    for call_log, model in parts:
        for event in (event for each in (call_log, *call_log.reruns) for event in each.events):
            if isinstance(event, EagerCall):
                found[event.moment, 0] = model.path(event.module)
            elif isinstance(event, GraphCall):
                ops = ((at, step) for at, step in enumerate(event.program.steps) if isinstance(step, Op))
                found |= {(event.moment, at): model.path(event.scope.module_of(op.origin)) for at, op in ops}
    return found
