"""Keeps half precision at the edges of a joint graph: its inputs, its outputs and its stash."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from ortlab._engine.lower.half import rounding_of
from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import RESHAPES, Graph, Node
from ortlab._ir.precision import COMPUTE, HALF

from .rewriting import Rewriter

_SAME_VALUES = RESHAPES | {"Transpose", "Slice", "Expand"}


def narrow_outputs(g: Builder, dtypes: Sequence[torch.dtype | None]) -> None:
    """Gives each output its dtype in PyTorch, if that is given and half, and drops the nodes that none needs."""
    producers = g.graph.producers()
    for at, (name, dtype) in enumerate(zip(g.graph.outputs, dtypes, strict=False)):
        if dtype in HALF:
            g.place = producers[name].place if name in producers else g.place  # the seed itself may be a gradient
            g.graph.outputs[at] = g.term(name).cast(dtype).name
    g.graph.prune()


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
        lookup = r.made_by(x, "Gather")
        if lookup and lookup.node.place.stands_for == "GatherGrad":  # spreads a few rows over a vast table
            rows, places = lookup.inputs
            table = g.op("Gather", rows.cast(result.dtype), places, shape=x.shape, **lookup.node.attributes)
            return table.reshape(*result.shape)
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
    """The float32 values of which forward reads no more than half holds. Statistics stay in float32, as in PyTorch."""
    if not any(meta.dtype in HALF for meta in fragment.metas):
        return {}
    forward = [node for node in graph.nodes if not node.place.backward]
    root = {name: name for name in (*graph.types, *slots, "")}
    for node in forward:
        if node.op in _SAME_VALUES:
            root[node.outputs[0]] = root[node.inputs[0]]

    made_as: dict[str, torch.dtype] = {}
    for name, meta in zip(slots, fragment.metas, strict=True):
        made_as.setdefault(root[name], meta.dtype)
    read_as: dict[str, set[torch.dtype]] = defaultdict(set)
    for node in graph.nodes:
        if node.op in _SAME_VALUES:
            continue
        if not node.place.backward:
            for name in node.inputs:
                read_as[root[name]].add(graph.types[node.outputs[0]].dtype if node.op == "Cast" else COMPUTE)
        elif fragment.calls[node.place.call].meta.dtype == COMPUTE:  # PyTorch saves its own float32 values for these
            for name in node.inputs:
                read_as[root[name]].update([COMPUTE] if made_as.get(root[name]) == COMPUTE else [])

    half = {name: dtypes.pop() for name, dtypes in read_as.items() if len(dtypes) == 1 and dtypes <= HALF}
    _, exact = rounding_of(fragment)
    half |= {root[slots[index]]: fragment.metas[index].dtype for index in exact}
    half |= {node.outputs[0]: graph.types[node.inputs[0]].dtype for node in forward if graph.is_widening(node)}
    for name in graph.outputs:
        if graph.types[name].dtype == COMPUTE and made_as.get(root[name]) == COMPUTE:
            half.pop(root[name], None)
    names = (name for node in forward for name in node.outputs if name and graph.types[name].dtype == COMPUTE)
    return {name: half[root[name]] for name in names if root[name] in half}
