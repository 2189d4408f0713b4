"""Finds, for each stashed value, the subgraph that can rebuild it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from ortlab._ir.graph import LIVE_ROWS, Node

from .stash import Rebuilt
from .uses import NOTHING, Use

_NEGLIGIBLE = 0.01  # of the region's largest stashed value
_MOST_OPS_A_CALL = 6  # a longer lowering is named by its last node
_MINOR = 2  # a node this many times smaller than the rebuilt value is not part of the plan's name


@dataclass(frozen=True, slots=True)
class Candidate:
    """One way to rebuild one stashed value of one run."""

    name: str
    value: str
    rebuilt: Rebuilt
    compromise: bool  # a smaller value is stashed in its place
    calls: tuple[int, ...]  # of the fragment, that its name stands for


def _main_nodes(use: Use, nodes: Sequence[Node]) -> list[Node]:
    """Small ones at the side, such as a mask's, are left out."""
    least = math.prod(use.costs.shape(nodes[-1].outputs[0])) / _MINOR
    main = [node for node in nodes if math.prod(use.costs.shape(node.outputs[0])) >= least or node.is_heavy]
    return [node for node in main if node.place.stands_for != LIVE_ROWS] or main  # so padding changes no name


def _name(use: Use, main: Sequence[Node]) -> str:
    """The operators in order, as ORTModule names a plan. Nodes that stand for one operator count as it."""
    ops = []
    for _, of_call in groupby(main, lambda node: node.place.call):
        own = [op for op, _ in groupby(_known_as(use, node) for node in of_call)]
        ops += own if len(own) <= _MOST_OPS_A_CALL else own[-1:]
    return "".join(f"{op}+" for op in ops)


def _known_as(use: Use, node: Node) -> str:
    mask = use.flow.producer.get(node.inputs[-1])
    is_dropout = node.op == "Mul" and mask and mask.op == "DequantizeLinear"
    return "Dropout" if is_dropout else node.place.stands_for or node.op


def _ways_to_rebuild(use: Use, value: str, kept: Sequence[str]) -> Iterator[tuple[int, bool, Candidate]]:
    """Ever longer subgraphs, up to the one that starts from kept values: the saving, and whether a product runs."""
    flow, pending = use.flow, {value}
    nodes: list[Node] = []
    rebuilt: set[str] = set()
    for node in reversed(flow.forward):
        if pending.intersection(node.outputs):
            nodes.insert(0, node)
            rebuilt |= pending.intersection(node.outputs)
            pending = pending.difference(node.outputs) | set(flow.sources(node.inputs)).difference(kept)
            instead = sum(use.buffer(name)[1] for name in pending)
            main = _main_nodes(use, nodes)
            calls = tuple(dict.fromkeys(each.place.call for each in main))
            candidate = Candidate(_name(use, main), value, frozenset(rebuilt), instead > 0, calls)
            yield use.buffer(value)[1] - instead, any(each.is_heavy for each in nodes), candidate


def probe(use: Use) -> list[Candidate]:
    """For each stashed value, the whole subgraph that rebuilds it, and the best compromise if there is one."""
    flow, kept = use.flow, use.stash(NOTHING)
    least = _NEGLIGIBLE * max((use.buffer(name)[1] for name in kept), default=0)
    found = []
    for value in kept:
        if value in flow.producer and flow.producer[value].outputs[0] == value:
            *shorter, (saved, is_heavy, whole) = _ways_to_rebuild(use, value, kept)
            if saved > least:
                found.append(whole)
            # A compromise must beat the whole subgraph in bytes, or spare its products.
            to_beat = least if is_heavy else max(least, saved)
            light = [(size, candidate) for size, heavy, candidate in shorter if size > to_beat and not heavy]
            if light:
                found.append(max(light, key=lambda way: way[0])[1])
    return found


def probe_step(uses: Sequence[Use]) -> dict[str, list[tuple[Use, Candidate]]]:
    """Each plan's occurrences, in the order of the step."""
    probed: dict[Hashable, list[Candidate]] = {}
    plans: dict[str, list[tuple[Use, Candidate]]] = {}
    for use in uses:
        key = use.flow, use.sizes, use.weights
        if key not in probed:
            probed[key] = probe(use)
        for candidate in probed[key]:
            plans.setdefault(candidate.name, []).append((use, candidate))
    return plans


def select(occurrences: Sequence[tuple[Use, Candidate]]) -> dict[Use, Rebuilt]:
    selection: dict[Use, Rebuilt] = {}
    for use, candidate in occurrences:
        selection[use] = selection.get(use, NOTHING) | candidate.rebuilt
    return selection
