"""Keeps half precision at the edges of a joint graph: its inputs, its outputs and its stash."""

from collections.abc import Sequence
from typing import Any

import torch

from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import RESHAPES, Graph, Node
from ortlab._ir.precision import COMPUTE, HALF

from .rewriting import Rewriter

_SAME_VALUES = RESHAPES | {"Transpose", "Slice", "Expand"}


def narrow_outputs(g: Builder, graph: Graph, dtypes: Sequence[torch.dtype | None]) -> None:
    """Gives each output of the graph its dtype in PyTorch, if that is given and half."""
    own, g.graph, producers = g.graph, graph, graph.producers()
    for at, (name, dtype) in enumerate(zip(graph.outputs, dtypes, strict=False)):
        if dtype in HALF:
            g.place = producers[name].place
            graph.outputs[at] = g.term(name).cast(dtype).name
    g.graph = own


def move_conversions(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """Widens as little as possible, and narrows a value itself rather than a reshape of it, so that it is done once."""
    g, x = r.g, inputs[0] if inputs else None
    if x is None or x.dtype != COMPUTE:
        return None
    result = g.graph.types[node.outputs[0] or node.inputs[0]]
    widening = r.made_by(x, "Cast")
    stored = widening.inputs[0] if widening and g.graph.is_widening(widening.node) else None
    if node.op == "Cast" and result.dtype in HALF:
        while reshape := r.made_by(x, *RESHAPES):
            x = reshape.inputs[0]
        earlier = r.made_by(x, "Cast")
        narrow = earlier.inputs[0] if earlier and earlier.inputs[0].dtype == result.dtype else x.cast(result.dtype)
        return narrow.reshape(*result.shape)
    if stored and node.op in ("Gather", "Slice"):  # an embedding widens the rows that it looks up, not its table
        return g.op(node.op, stored, *inputs[1:], shape=result.shape, **node.attributes).cast(COMPUTE)
    return None


def convert_just_in_time(graph: Graph) -> None:
    """Moves each widening to its first use, so that only one weight at a time exists in float32."""
    waiting: dict[str, Node] = {}
    order: list[Node] = []

    def provide(names: Sequence[str]) -> None:
        for name in names:
            if node := waiting.pop(name, None):
                provide(node.inputs)
                order.append(node)

    for node in graph.nodes:
        if graph.is_widening(node) or (node.op in RESHAPES and node.inputs[0] in waiting):
            waiting[node.outputs[0]] = node
        else:
            provide(node.inputs)
            order.append(node)
    provide(list(waiting))
    graph.nodes = order


def stashed_in_half(graph: Graph, fragment: Fragment, slots: Sequence[str]) -> dict[str, torch.dtype]:
    """The forward values that PyTorch would hold in half. A rule's own statistics stay in float32, as they do there."""
    if not any(meta.dtype in HALF for meta in fragment.metas) or _finds_ties(graph):
        return {}
    forward = [node for node in graph.nodes if not node.place.backward]
    root: dict[str, str] = {}
    for node in forward:
        if node.op in _SAME_VALUES:
            root[node.outputs[0]] = root.get(node.inputs[0], node.inputs[0])

    made_as: dict[str, torch.dtype] = {}
    half: dict[str, torch.dtype] = {}
    for name, meta in zip(slots, fragment.metas, strict=True):
        made_as.setdefault(root.get(name, name), meta.dtype)
        if meta.dtype in HALF:
            half.setdefault(root.get(name, name), meta.dtype)
    for node in graph.nodes:
        dtype = fragment.calls[node.place.call].meta.dtype
        if node.op == "Softmax" and dtype in HALF:  # attention's weights
            half[node.outputs[0]] = dtype
        elif node.place.backward and dtype == COMPUTE and node.op not in _SAME_VALUES:
            # Autocast gives some users of a float32 value a half copy, and this one the value itself.
            for name in node.inputs:
                if made_as.get(root.get(name, name)) == COMPUTE:
                    half.pop(root.get(name, name), None)
    names = (name for node in forward for name in node.outputs if name and graph.types[name].dtype == COMPUTE)
    return {name: half[root.get(name, name)] for name in names if root.get(name, name) in half}


def _finds_ties(graph: Graph) -> bool:
    """Backward finds a maximum again by equality, which a value that is rebuilt from rounded ones would miss."""
    comparisons = (node for node in graph.nodes if node.place.backward and node.op == "Equal")
    return any(graph.constants.keys().isdisjoint(node.inputs) for node in comparisons)
