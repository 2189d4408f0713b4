"""The backward nodes of a step, pass by pass."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from ortlab._engine.op_log import Detail, Visit
from ortlab._step.step import StepNode

from .piece import Piece

_SECOND_RUN = "a checkpoint runs it again in backward"


@dataclass
class BackwardNodes:
    """All passes of one step."""

    nodes: list[tuple[int, StepNode]] = field(default_factory=list)  # each with its moment
    reached: set[str] = field(default_factory=set)  # the forward nodes through which a gradient flows
    is_assumed: bool = False  # no backward pass has run


def backward_nodes(pieces: Sequence[Piece], *, assumes_all: bool) -> BackwardNodes:
    """A piece that was not followed is taken to be in the last pass.

    If no pass has run, one is made up: from every piece with `assumes_all`, and otherwise from the step's results.
    """
    call_logs = {piece.call_log for piece in pieces}
    own_passes = [number for each in call_logs if not each.is_rerun for number in each.backward.passes]
    last_pass = max(own_passes or [each.rerun_in for each in call_logs if each.is_rerun], default=None)
    visits: dict[int, list[tuple[Piece, Visit]]] = defaultdict(list)
    for piece in pieces:
        for visit in piece.log.visits:
            visits[_pass_of(piece, visit, last_pass)].append((piece, visit))
    found = BackwardNodes(is_assumed=not visits and last_pass is None)
    last_pass = max(visits, default=0) if last_pass is None else last_pass
    for piece in _assumed(pieces, found.is_assumed, assumes_all):
        number = piece.call_log.rerun_in if piece.is_rerun else last_pass
        visits[number].append((piece, Visit(number, 1, piece.moment, is_assumed=True)))

    position = {piece: at for at, piece in enumerate(pieces)}
    first_runs = _first_runs(pieces)
    reruns = [piece for piece in pieces if piece.is_rerun]
    for ordinal, number in enumerate(sorted({*visits, *(piece.call_log.rerun_in for piece in reruns)}), 1):
        nodes = [
            (piece.moment, _as_second_run(node))
            for piece in reruns
            if piece.call_log.rerun_in == number
            for node in piece.forward
        ]
        # The gradient of a gradient runs against backward's direction, and before the plain gradient.
        order = sorted(visits[number], key=lambda each: (-each[1].derivative, _direction(each[1]) * position[each[0]]))
        nodes += _one_pass(order, "" if ordinal == 1 else f" {ordinal}")
        found.reached.update(first_runs.get(name) or name for piece, _ in order for name in piece.flowing)
        for moment, node in nodes:
            counterpart = first_runs.get(node.counterpart, node.counterpart) if node.counterpart else None
            found.nodes.append((moment, replace(node, backward_pass=ordinal, counterpart=counterpart)))
    return found


def _direction(visit: Visit) -> int:
    """1 if the work goes through the pieces as forward does, and -1 if as backward does."""
    return -1 if visit.derivative % 2 else 1


def _pass_of(piece: Piece, visit: Visit, last_pass: int | None) -> int:
    """A reentrant checkpoint starts a pass of its own, and a call that stands for another was in an earlier step."""
    call_log = piece.call_log
    if call_log.is_rerun:
        return call_log.rerun_in
    is_stale = call_log.stands_for and visit.backward_pass in call_log.stands_for.backward.passes
    return last_pass if is_stale and last_pass is not None else visit.backward_pass


def _assumed(pieces: Sequence[Piece], no_pass_ran: bool, assumes_all: bool) -> list[Piece]:
    """The pieces that get a backward node, though no pass was seen to come through them."""
    if no_pass_ran and not assumes_all:
        read = {feeder for piece in pieces for feeders in piece.feeders for feeder in feeders}
        reached: set[Piece] = set()
        for piece in reversed(pieces):
            if piece.log.differentiable and (piece in reached or piece not in read):
                reached.update([piece], *piece.feeders)
        return [piece for piece in pieces if piece in reached and piece.log.differentiable]
    return [
        piece
        for piece in pieces
        if piece.log.differentiable
        and not piece.log.visits
        and (no_pass_ran or (piece.call_log.detail is Detail.NOTHING and not piece.call_log.stands_for))
        and (
            not piece.is_rerun or piece.call_log.backward.passes
        )  # the usual checkpoint drops the graph of its second run
    ]


def _one_pass(visits: Sequence[tuple[Piece, Visit]], tag: str) -> list[tuple[int, StepNode]]:
    seeds: dict[tuple[Piece, int], list[str]] = defaultdict(list)
    onward: dict[Piece, list[str]] = defaultdict(list)  # the last node of each second derivative
    nodes = []
    for piece, visit in visits:
        own_seeds = seeds[piece, visit.derivative]
        if _direction(visit) > 0:
            own_seeds = [name for feeders in piece.feeders for each in feeders for name in onward[each]]
        own_tag = tag if visit.derivative == 1 else f"{tag} derivative {visit.derivative}"
        own, gradients = piece.differentiate(visit, own_tag, tuple(dict.fromkeys(own_seeds)))
        nodes += [(visit.moment, replace(node, derivative=0 if node.recomputed else visit.derivative)) for node in own]
        if _direction(visit) > 0:
            onward[piece] = [node.id for node in own[-1:]]
            continue
        for feeders, ids in zip(piece.feeders, gradients, strict=True):
            for feeder in feeders:
                seeds[feeder, visit.derivative] += ids
    return nodes


def _as_second_run(node: StepNode) -> StepNode:
    is_in_pytorch = node.runs_in == "torch"
    return replace(
        node,
        phase="backward",
        recomputed=True,
        counterpart=node.id,
        stashed_bytes=0,
        reason=f"{_SECOND_RUN}, and {node.reason}" if is_in_pytorch else node.reason,
        is_left_by_backward=is_in_pytorch,
    )


def _first_runs(pieces: Sequence[Piece]) -> dict[str, str | None]:
    """For each node of a checkpoint's second run, the node of the first run that it repeats."""

    def keys(node: StepNode) -> list[Hashable]:
        place = node.module, node.source
        return [(node.call, *place, node.op, node.onnx_name), (*place, node.torch_op or node.op), place]

    firsts = {key: node.id for piece in pieces if not piece.is_rerun for node in piece.forward for key in keys(node)}
    seconds = (node for piece in pieces if piece.is_rerun for node in piece.forward)
    return {node.id: next(filter(None, map(firsts.get, keys(node))), None) for node in seconds}
