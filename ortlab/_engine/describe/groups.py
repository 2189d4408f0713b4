"""A step is described in groups of nodes that autograd sees as one, so that backward can be drawn through them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from ortlab._engine.call_log import CallLog
from ortlab._engine.op_log import OpLog, Visit
from ortlab._step.step import StepNode

Ids = tuple[str, ...]
# From a visit, a tag that makes ids unique, and the nodes that give the result's gradient: the group's backward
# nodes, and those among them that give each operand's gradient.
Differentiate = Callable[[Visit, str, Ids], tuple[list[StepNode], Sequence[Ids]]]

SECOND_DERIVATIVE = "it is the gradient of a gradient (create_graph=True), which only PyTorch can run"


@dataclass(eq=False)
class NodeGroup:
    """A region, a PythonOp, or an operator in PyTorch. It lives while one description is made."""

    forward: list[StepNode]
    result: Ids
    feeders: Sequence[Sequence["NodeGroup"]]  # for each operand
    log: OpLog
    differentiate: Differentiate
    call_log: CallLog
    moment: int = 0
    flowing: Ids = ()  # the forward nodes through which a gradient flows, if one comes
    step: int = 0  # of its program

    @property
    def is_rerun(self) -> bool:
        return self.call_log.is_rerun


def all_of(feeders: Iterable[Sequence[NodeGroup]]) -> list[NodeGroup]:
    """The groups that feed any operand, each once."""
    return list(dict.fromkeys(group for groups in feeders for group in groups))


def result_ids(groups: Sequence[NodeGroup]) -> Ids:
    return tuple(dict.fromkeys(name for group in groups for name in group.result))


def gradient_in_pytorch(node: StepNode, visit: Visit, tag: str, seeds: Ids, flops: int) -> StepNode:
    """The backward node of a forward one, where PyTorch did that work."""
    reason = SECOND_DERIVATIVE if visit.derivative > 1 else visit.reason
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
