"""Runs a backward graph in two stages where that lowers its peak.

A session holds its inputs until it returns, so only between two sessions can spent parts of the stash be freed.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate

from .._ir.graph import RESHAPES, SIZES, Graph, ancestors
from .costs import Costs

_WORTHWHILE_BYTES = 1 << 20
_WORTHWHILE_SHARE = 0.1


def _best_split(graph: Graph, costs: Costs, releasable: Collection[str]) -> int | None:
    """How many nodes the first stage should have."""
    root: dict[str, str] = {}
    born, last = dict.fromkeys(releasable, -1), {}
    for at, node in enumerate(graph.nodes):
        if node.op in RESHAPES:
            root[node.outputs[0]] = root.get(node.inputs[0], node.inputs[0])
        else:
            born.update({name: at for name in node.outputs if name and name not in graph.outputs})
            last.update({root.get(name, name): at for name in node.inputs})
    count = len(graph.nodes)
    changes, crossing, spent = [0] * (count + 1), [0] * (count + 1), [0] * (count + 1)
    for name, start in born.items():
        size, end = costs.nbytes(name), last.get(name, start) + 1
        if start < 0:
            spent[end] += size
        else:
            changes[start] += size
            changes[end] -= size
            crossing[start + 1] += size
            crossing[end] -= size
    live, crossing, spent = (list(accumulate(each)) for each in (changes, crossing, spent))
    before, after = list(accumulate(live, max)), list(accumulate(live[::-1], max))[::-1]
    peaks = {at: max(before[at - 1], after[at] + crossing[at] - spent[at]) for at in range(1, count)}
    best = min(peaks, key=peaks.__getitem__, default=None)
    least_gain = max(_WORTHWHILE_BYTES, _WORTHWHILE_SHARE * after[0])
    return best if best and after[0] - peaks[best] >= least_gain else None


def stages(graph: Graph, costs: Costs, releasable: Collection[str]) -> list[Graph]:
    """Graphs that give the outputs of `graph` between them. `releasable` names the inputs that nothing else holds."""
    split = _best_split(graph, costs, releasable)
    if split is None:
        return [graph]
    early, late = graph.nodes[:split], graph.nodes[split:]
    repeated = [node for node in early if node.op in RESHAPES or SIZES in node.inputs]  # passing these on would copy
    made_late = {name for node in late for name in node.outputs}
    second = ancestors(repeated + late, made_late.intersection(graph.outputs))
    handed_on = {name for node in second for name in node.inputs}.difference(*(node.outputs for node in second))
    wanted = handed_on.union(graph.outputs) - {""}
    given = [name for node in early for name in node.outputs if name in wanted]
    if not given or not second:
        return [graph]
    first = ancestors(early, given)
    read = {name for node in first for name in node.inputs}
    return [
        replace(graph, nodes=first, inputs=[name for name in graph.inputs if name in read], outputs=given),
        replace(
            graph,
            nodes=second,
            inputs=[name for name in (*graph.inputs, *given) if name in handed_on],
            outputs=[name for name in graph.outputs if name in made_late],
        ),
    ]
