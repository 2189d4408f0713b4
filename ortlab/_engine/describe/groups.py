"""A step is described in groups of nodes that autograd sees as one, so that backward can be drawn through them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ortlab._engine.call_log import CallLog
from ortlab._engine.op_log import OpLog, Visit
from ortlab._step.step import StepNode
from ortlab._step.times import Work

from .facts import ModelFacts

Ids = tuple[str, ...]
Feeders = Sequence[Sequence["NodeGroup"]]  # for each operand
_SECOND_DERIVATIVE = "it is the gradient of a gradient (create_graph=True), which only PyTorch can run"


class Position(NamedTuple):
    """Where in a step something ran."""

    call_log: CallLog
    model: ModelFacts
    call: int  # as `StepNode` counts them
    moment: int
    step: int = 0  # of its program

    @property
    def work(self) -> Work:
        return self.moment, self.step

    def node(self, name: str, op: str, module: str, source: str, **facts: Any) -> StepNode:
        """A model of PyTorch's own layers has no line of the user's, so its nodes get that of the call."""
        return StepNode(
            name,
            op,
            module=self.model.path(module),
            source=(source.startswith("torch/") and self.call_log.source) or source,
            call=self.call,
            is_frozen=module in self.model.frozen,
            is_trained=module in self.model.trained,
            **facts,
        )


@dataclass(eq=False)
class NodeGroup:
    """A PythonOp, an operator in PyTorch or, as a subclass, a region. It lives while one description is made."""

    at: Position
    feeders: Feeders
    log: OpLog
    forward: list[StepNode]
    result: Ids
    flowing: Ids  # the forward nodes through which a gradient flows, if one comes

    @property
    def is_rerun(self) -> bool:
        return self.at.call_log.is_rerun

    def differentiate(self, visit: Visit, tag: str, seeds: Ids) -> tuple[list[StepNode], Sequence[Ids]]:
        """Its backward nodes, and those that give each operand's gradient. `seeds` give that of its result."""
        (node,) = self.forward
        gradient = gradient_in_pytorch(node, visit, tag, seeds, 2 * node.flops if visit.is_assumed else visit.flops)
        return [gradient], [(gradient.id,)] * len(self.feeders)


def all_of(feeders: Iterable[Sequence[NodeGroup]]) -> list[NodeGroup]:
    """The groups that feed any operand, each once."""
    return list(dict.fromkeys(group for groups in feeders for group in groups))


def result_ids(groups: Sequence[NodeGroup]) -> Ids:
    return tuple(dict.fromkeys(name for group in groups for name in group.result))


def gradient_in_pytorch(node: StepNode, visit: Visit, tag: str, seeds: Ids, flops: int) -> StepNode:
    """The backward node of a forward one, where PyTorch did that work."""
    reason = _SECOND_DERIVATIVE if visit.derivative > 1 else visit.reason
    return replace(
        node,
        id=f"{node.id}/grad{tag}",
        phase="backward",
        runs_in="torch" if reason else node.runs_in,
        reason=reason or node.reason,
        provider="",
        is_left_by_backward=bool(reason),
        counterpart=node.id,
        inputs=seeds,
        input_shapes=node.shapes,
        shapes=node.input_shapes,
        stashed_bytes=0,
        flops=flops,
        seconds=visit.seconds,
        values=visit.values,
        spoils_leaf=visit.spoils_leaf,
        given_nonfinite="",
    )


def repeated(node: StepNode, **changes: Any) -> StepNode:
    """A forward node as a checkpoint runs it again."""
    return replace(node, phase="backward", recomputed=True, counterpart=node.id, stashed_bytes=0, **changes)
