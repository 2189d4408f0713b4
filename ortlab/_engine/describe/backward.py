"""The backward nodes of a step, pass by pass."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ortlab._engine.call_log import CallLog
from ortlab._engine.op_log import Detail, Visit
from ortlab._step.step import StepNode

from .groups import NodeGroup, repeated

_SECOND_RUN = "a checkpoint runs it again in backward"


class BackwardNodes:
    """All passes of one step."""

    def __init__(self, groups: Sequence[NodeGroup], *, assumes_all: bool) -> None:
        """A group that was not followed is taken to be in the last pass.

        If no pass has run, one is made up: from every group with `assumes_all`, and otherwise from the step's results.
        """
        self.nodes: list[tuple[int, StepNode]] = []  # each with its moment
        self.reached: set[str] = set()  # the forward nodes through which a gradient flows
        call_logs = {group.at.call_log for group in groups}
        own_passes = [number for each in call_logs if not each.is_rerun for number in each.backward.passes]
        last_pass = max(own_passes or [each.rerun_in for each in call_logs if each.is_rerun], default=None)
        visits: dict[int, list[tuple[NodeGroup, Visit]]] = defaultdict(list)
        for group in groups:
            for visit in group.log.visits:
                visits[_pass_of(group, visit, last_pass)].append((group, visit))
        self.is_assumed = not visits and last_pass is None  # no backward pass has run
        last_pass = max(visits, default=0) if last_pass is None else last_pass
        for group in _assumed(groups, self.is_assumed, assumes_all):
            number = group.at.call_log.rerun_in if group.is_rerun else last_pass
            visits[number].append((group, Visit(number, 1, group.at.moment, is_assumed=True)))

        position = {group: at for at, group in enumerate(groups)}
        first_runs = _first_runs(groups)
        reruns = [group for group in groups if group.is_rerun]
        for ordinal, number in enumerate(sorted({*visits, *(group.at.call_log.rerun_in for group in reruns)}), 1):
            again = (group for group in reruns if group.at.call_log.rerun_in == number)
            nodes = [(group.at.moment, _as_second_run(node)) for group in again for node in group.forward]
            # The gradient of a gradient runs against backward's direction, and before the plain gradient.
            order = sorted(
                visits[number], key=lambda each: (-each[1].derivative, _direction(each[1]) * position[each[0]])
            )
            nodes += _one_pass(order, "" if ordinal == 1 else f" {ordinal}")
            self.reached.update(first_runs.get(name) or name for group, _ in order for name in group.flowing)
            for moment, node in nodes:
                counterpart = first_runs.get(node.counterpart, node.counterpart) if node.counterpart else None
                self.nodes.append((moment, replace(node, backward_pass=ordinal, counterpart=counterpart)))


def _direction(visit: Visit) -> int:
    """1 if the work goes through the groups as forward does, and -1 if as backward does."""
    return -1 if visit.derivative % 2 else 1


def _pass_of(group: NodeGroup, visit: Visit, last_pass: int | None) -> int:
    """A reentrant checkpoint starts a pass of its own, and a call that stands for another was in an earlier step."""
    call_log = group.at.call_log
    if call_log.is_rerun:
        return call_log.rerun_in
    is_stale = call_log.stands_for and visit.backward_pass in call_log.stands_for.backward.passes
    return last_pass if is_stale and last_pass is not None else visit.backward_pass


def _assumed(groups: Sequence[NodeGroup], no_pass_ran: bool, assumes_all: bool) -> list[NodeGroup]:
    """The groups that get a backward node, though no pass was seen to come through them."""
    if no_pass_ran and not assumes_all:
        read = {feeder for group in groups for feeders in group.feeders for feeder in feeders}
        reached: set[NodeGroup] = set()
        for group in reversed(groups):
            if group.log.differentiable and (group in reached or group not in read):
                reached.update([group], *group.feeders)
        return [group for group in groups if group in reached and group.log.differentiable]

    def was_missed(log: CallLog) -> bool:
        is_dropped = log.is_rerun and not log.backward.passes  # as the usual checkpoint does with its second graph
        return not is_dropped and (no_pass_ran or (log.detail is Detail.NOTHING and not log.stands_for))

    return [each for each in groups if each.log.differentiable and not each.log.visits and was_missed(each.at.call_log)]


def _one_pass(visits: Sequence[tuple[NodeGroup, Visit]], tag: str) -> list[tuple[int, StepNode]]:
    seeds: dict[tuple[NodeGroup, int], list[str]] = defaultdict(list)
    onward: dict[NodeGroup, list[str]] = defaultdict(list)  # the last node of each second derivative
    nodes = []
    for group, visit in visits:
        own_seeds = seeds[group, visit.derivative]
        if _direction(visit) > 0:
            own_seeds = [name for feeders in group.feeders for each in feeders for name in onward[each]]
        own_tag = tag if visit.derivative == 1 else f"{tag} derivative {visit.derivative}"
        own, gradients = group.differentiate(visit, own_tag, tuple(dict.fromkeys(own_seeds)))
        nodes += [(visit.moment, replace(node, derivative=0 if node.recomputed else visit.derivative)) for node in own]
        if _direction(visit) > 0:
            onward[group] = [node.id for node in own[-1:]]
            continue
        for feeders, ids in zip(group.feeders, gradients, strict=True):
            for feeder in feeders:
                seeds[feeder, visit.derivative] += ids
    return nodes


def _as_second_run(node: StepNode) -> StepNode:
    if node.runs_in != "torch":
        return repeated(node)
    return repeated(node, reason=f"{_SECOND_RUN}, and {node.reason}", is_left_by_backward=True)


def _first_runs(groups: Sequence[NodeGroup]) -> dict[str, str | None]:
    """For each node of a checkpoint's second run, the node of the first run that it repeats."""

    def keys(node: StepNode) -> list[Hashable]:
        place = node.module, node.source
        return [(node.call, *place, node.op, node.onnx_name), (*place, node.torch_op or node.op), place]

    firsts = {key: node.id for group in groups if not group.is_rerun for node in group.forward for key in keys(node)}
    seconds = (node for group in groups if group.is_rerun for node in group.forward)
    return {node.id: next(filter(None, map(firsts.get, keys(node))), None) for node in seconds}
