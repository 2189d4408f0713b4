"""Finds, for each stashed value, the subgraph that can rebuild it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

from .._lower.graph import HEAVY, Node
from .stash import Rebuilt
from .uses import NOTHING, Use

_NEGLIGIBLE = 0.01  # of the region's largest stashed value


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    value: str
    rebuilt: Rebuilt
    compromise: bool  # a smaller value is stashed in its place


def _name(nodes: Sequence[Node]) -> str:
    """The operators in order, as ORTModule names a plan. Nodes that stand for one operator count as it."""
    runs = groupby(nodes, lambda node: (node.place.stands_for, node.place.call) if node.place.stands_for else node)
    return "".join(f"{key.op if isinstance(key, Node) else key[0]}+" for key, _ in runs)


def probe(use: Use) -> list[Candidate]:
    flow, kept = use.flow, use.stash(NOTHING)

    def size(names: Sequence[str]) -> int:
        return sum(use.buffer(name)[1] for name in names)

    least = _NEGLIGIBLE * max((use.buffer(name)[1] for name in kept), default=0)
    found = []
    for value in kept:
        if value not in flow.producer or flow.producer[value].outputs[0] != value:
            continue
        pending, nodes, rebuilt, best = {value}, [], set(), None
        for node in reversed(flow.forward):
            if not pending.intersection(node.outputs):
                continue
            rebuilt |= pending.intersection(node.outputs)
            pending = pending.difference(node.outputs).union(
                name for name in flow.sources(node.inputs) if name not in kept
            )
            nodes.insert(0, node)
            saved = size([value]) - size(list(pending))
            candidate = Candidate(_name(nodes), value, frozenset(rebuilt), saved < size([value]))
            if not pending.intersection(flow.producer):
                found += [candidate] * (saved > least)
            elif saved > max(least, best[0] if best else 0) and not any(each.op in HEAVY for each in nodes):
                best = saved, candidate
        if best and best[1].compromise:
            found.append(best[1])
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
