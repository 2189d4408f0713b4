"""Arranges a step's nodes as a tree of module calls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from heapq import heappop, heappush

from ortlab._step.step import Node

from .folding import fold
from .items import Item, relative


def build_tree(nodes: Sequence[Node], classes: Mapping[str, str], module: str = "") -> Item:
    """The tree under `module`, which must hold all the nodes."""
    return _module_item(module, _operators(nodes), classes, Counter())


def _operators(nodes: Sequence[Node]) -> list[Item]:
    """One item for each forward node, with the backward nodes that differentiate or repeat it."""
    forward = [node for node in nodes if node.phase == "forward"]
    gradients: dict[str | None, list[Node]] = {node.id: [] for node in forward}
    last_of_module = {(node.region, node.module): index for index, node in enumerate(forward)}
    placed = []
    for node in nodes:
        if node.phase == "backward" and node.counterpart in gradients:
            gradients[node.counterpart].append(node)
        elif node.phase == "backward":
            placed.append((last_of_module.get((node.region, node.module), len(forward)) + 0.5, _operator((), (node,))))
    placed.reverse()  # rows go down the page, and backward runs up it
    placed += [(index, _operator((node,), tuple(gradients[node.id]))) for index, node in enumerate(forward)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def _operator(forward: tuple[Node, ...], backward: tuple[Node, ...]) -> Item:
    first = (forward or backward)[0]
    # The leading size is left out, so that experts that were sent different numbers of tokens are still alike.
    shapes = tuple(info.shape[1:] for info in first.shapes)
    signature = hash((shapes, *((node.op, node.runs_in, node.recomputed) for node in forward + backward)))
    return Item(f"node:{first.id}", "operator", first.module, forward, backward, signature)


def _module_item(module: str, operators: Sequence[Item], classes: Mapping[str, str], calls: Counter[str]) -> Item:
    calls[module] += 1
    key = f"module:{calls[module]}:{module}"
    children = _children(module, operators, classes, calls)
    if len(children) == 1 and children[0].kind == "module":
        return children[0]  # a module that only wraps another shares its row
    name = module.rpartition(".")[2]
    identity = classes.get(module), "" if name.isdigit() else name
    return Item.around(key, "module", module, fold(children, key, module), identity)


def _children(module: str, operators: Sequence[Item], classes: Mapping[str, str], calls: Counter[str]) -> list[Item]:
    visits = _in_running_order(_visits(module, operators))
    children: list[Item] = []
    for visit in visits:
        kind = classes.get(visit.module)
        if visit.module == module:
            children += visit.operators
        elif kind in ("ModuleList", "ModuleDict") or (kind == "Sequential" and len(visits) == 1):
            children += _children(visit.module, visit.operators, classes, calls)  # a frame would say nothing
        else:
            children.append(_module_item(visit.module, visit.operators, classes, calls))
    return children


@dataclass(eq=False)
class _Visit:
    """One operator of the parent's own, or one call of a child module."""

    module: str
    number: int
    operators: list[Item] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    feeders: set["_Visit"] = field(default_factory=set)
    upstream: int = 0  # a bit for each visit that leads to this one


def _visits(parent: str, operators: Sequence[Item]) -> list[_Visit]:
    """ORT may interleave the nodes of two modules, so a second call is told by data that left and came back."""
    visits: list[_Visit] = []
    latest: dict[str, _Visit] = {}
    home: dict[str, _Visit] = {}
    for position, operator in enumerate(operators):
        child = relative(operator.module, parent).partition(".")[0]
        feeders = {home[source] for node in operator.forward for source in node.inputs if source in home}
        visit = latest.get(child) if child else None
        if visit is None or any(feeder.upstream >> visit.number & 1 for feeder in feeders):
            visit = latest[child] = _Visit(".".join(filter(None, (parent, child))), len(visits))
            visits.append(visit)
        for feeder in feeders - visit.feeders - {visit}:
            visit.feeders.add(feeder)
            gained = feeder.upstream | 1 << feeder.number
            visit.upstream |= gained
            for other in visits if visit.operators else ():
                if other.upstream >> visit.number & 1:
                    other.upstream |= gained
        visit.operators.append(operator)
        visit.positions.append(position)
        home.update((node.id, visit) for node in operator.forward)
    return visits


def _in_running_order(visits: Sequence[_Visit]) -> list[_Visit]:
    """Each visit after its feeders, and otherwise by where the middle of its work ran."""
    sorter = TopologicalSorter({visit: visit.feeders for visit in visits})
    sorter.prepare()
    ready: list[tuple[int, _Visit]] = []
    ordered = []
    while sorter.is_active():
        for visit in sorter.get_ready():
            heappush(ready, (visit.positions[len(visit.positions) // 2], visit))
        ordered.append(heappop(ready)[1])
        sorter.done(ordered[-1])
    return ordered
