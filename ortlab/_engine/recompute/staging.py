"""Cuts a graph into stages: around nodes that PyTorch runs, and where that lowers the peak of a backward pass.

A session holds its inputs until it returns, so only between two sessions can spent parts of the stash be freed.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from ortlab._ir.graph import RESHAPES, SIZES, Graph, Node, ancestors

from .costs import Costs

Stage = Graph | Node
_WORTHWHILE_BYTES = 1 << 20
_WORTHWHILE_SHARE = 0.1


def _best_split(graph: Graph, costs: Costs, releasable: Collection[str]) -> int | None:
    """How many nodes the first stage should have."""
    root: dict[str, str] = {}  # for a reshape, the value that owns its memory
    born = dict.fromkeys(releasable, -1)  # for each value, the node that makes it
    last = {}  # and the last that reads it
    for at, node in enumerate(graph.nodes):
        if node.op in RESHAPES:
            root[node.outputs[0]] = root.get(node.inputs[0], node.inputs[0])
        else:
            born.update({name: at for name in node.outputs if name and name not in graph.outputs})
            last.update({root.get(name, name): at for name in node.inputs})
    count = len(graph.nodes)
    changes, crossing, spent = [0] * (count + 1), [0] * (count + 1), [0] * (count + 1)
    for name, start in born.items():
        size = costs.nbytes(name)
        end = last.get(name, start) + 1
        if start < 0:
            spent[end] += size
        else:
            changes[start] += size
            changes[end] -= size
            crossing[start + 1] += size
            crossing[end] -= size
    # At each node: the bytes in use, those that a split there would hand over, and the inputs that it would free.
    live, crossing, spent = (list(accumulate(each)) for each in (changes, crossing, spent))
    before, after = list(accumulate(live, max)), list(accumulate(live[::-1], max))[::-1]  # the peaks on either side
    peaks = {at: max(before[at - 1], after[at] + crossing[at] - spent[at]) for at in range(1, count)}
    best = min(peaks, key=peaks.__getitem__, default=None)
    least_gain = max(_WORTHWHILE_BYTES, _WORTHWHILE_SHARE * after[0])
    return best if best and after[0] - peaks[best] >= least_gain else None


def stages(graph: Graph, costs: Costs, releasable: Collection[str] = ()) -> list[Stage]:
    """They give the outputs of `graph` between them. `releasable` names the inputs that nothing else holds."""
    nodes = _with_constants_copied(graph)
    cuts = {end for at, node in enumerate(nodes) if node.handover for end in (at, at + 1)}
    cuts |= graph.provider.cuts(graph, nodes)
    if releasable and (split := _best_split(replace(graph, nodes=nodes), costs, releasable)):
        cuts.add(split)
    if not cuts:
        return [graph]
    found: list[Stage] = []
    wanted = set(graph.outputs)
    for start, end in reversed(list(pairwise(sorted({0, *cuts, len(nodes)})))):
        given = [name for node in nodes[start:end] for name in node.outputs if name in wanted]
        if given:
            first = nodes[start]
            found.append(first if first.handover else _stage(graph, nodes[:start], nodes[start:end], given))
            wanted.update(found[-1].inputs)
    return found[::-1]


def _stage(graph: Graph, earlier: Sequence[Node], own: Sequence[Node], outputs: list[str]) -> Graph:
    # Passing these on would copy them, or hide from a product that its factor is stored in half precision.
    repeated = [node for node in earlier if node.op in RESHAPES or SIZES in node.inputs or graph.is_widening(node)]
    nodes = ancestors([*repeated, *own], outputs)
    at_hand = {"", SIZES, *graph.constants, *(name for node in nodes for name in node.outputs)}
    inputs = dict.fromkeys(name for node in nodes for name in node.inputs if name not in at_hand)
    return replace(graph, nodes=nodes, inputs=list(inputs), outputs=outputs)


def _with_constants_copied(graph: Graph) -> list[Node]:
    """PyTorch can only be given a constant that a session puts out."""
    nodes = []
    for node in graph.nodes:
        constants = [name for name in node.inputs if name in graph.constants] if node.handover else []
        copies = {name: f"{name}_for_{node.name}" for name in constants}
        graph.types.update({copy: graph.types[name] for name, copy in copies.items()})
        nodes += [Node(copy, "Identity", (name,), (copy,), {}, "", node.place) for name, copy in copies.items()]
        nodes.append(replace(node, inputs=tuple(copies.get(name, name) for name in node.inputs)) if copies else node)
    return nodes
