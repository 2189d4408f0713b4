"""Orders a backward pass so that values are made late and freed early."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import replace

from ortlab._engine.gradient.joint import SEED
from ortlab._ir.graph import RESHAPES, SIZES, Node
from ortlab._ir.inference import ONNX_TYPES
from ortlab._ir.precision import COMPUTE

from .forward_values import ForwardValues


def backward_order(flow: ForwardValues) -> list[Node]:
    """Follows the forward pass in reverse, so that each gradient is used and freed before the next is made."""
    position = {name: at for at, node in enumerate(flow.joint.derived.nodes) for name in node.outputs}
    nodes = [node for node in flow.graph.nodes if node.place.backward]
    made = {name: at for at, node in enumerate(nodes) for name in node.outputs if name}
    waiting = [{made[name] for name in node.inputs if name in made} for node in nodes]
    users: list[list[int]] = [[] for _ in nodes]
    for at, earlier in enumerate(waiting):
        for each in earlier:
            users[each].append(at)
    finals = {flow.root(name) for name in flow.joint.gradients}

    def rank(at: int) -> tuple[int, int, bool, int]:
        node = nodes[at]
        # A weight's gradient goes first: it frees the rebuilt input before the input's gradient is allocated.
        return -node.place.call, -position.get(node.place.counterpart, 0), not finals.intersection(node.outputs), at

    ready, order = [rank(at) for at, earlier in enumerate(waiting) if not earlier], []
    heapq.heapify(ready)
    while ready:
        at = heapq.heappop(ready)[-1]
        order.append(nodes[at])
        for user in users[at]:
            waiting[user].discard(at)
            if not waiting[user]:
                heapq.heappush(ready, rank(user))
    return _derivatives_first(order)


def _derivatives_first(order: list[Node]) -> list[Node]:
    """An activation's derivative needs temporaries, so it runs before the product that makes the wide gradient."""
    seeded: set[str] = {SEED}  # the values that follow from the result's gradient
    result: list[Node] = []
    slot = 0  # in `result`: just before the latest product
    follows_product = True  # with nothing but reshapes of its result in between
    for node in order:
        if seeded.intersection(node.inputs):
            seeded.update(node.outputs)
            if node.is_heavy:
                slot, follows_product = len(result), True
            elif node.op not in RESHAPES:
                follows_product = False
        elif node.place.stands_for.endswith("GeluGrad") and follows_product:
            later = {name for each in result[slot:] for name in each.outputs}
            if not later.intersection(node.inputs):
                result.insert(slot, node)
                slot += 1
                continue
        result.append(node)
    return result


def _widening(narrowing: Node) -> Node:
    return replace(
        narrowing,
        name=f"{narrowing.name}_back",
        inputs=narrowing.outputs,
        outputs=narrowing.inputs,
        attributes={"to": ONNX_TYPES[COMPUTE]},
    )


class Rebuilder:
    """Writes a backward pass, repeating forward nodes just before their results are first read."""

    def __init__(self, flow: ForwardValues, stash: Collection[str], narrowed: Collection[str]) -> None:
        """`narrowed` are the values for which the stash holds a half copy."""
        self.flow, self.nodes = flow, list[Node]()
        self._producer = flow.producer | {name: _widening(flow.narrowings[name]) for name in narrowed}
        self._stash = {*stash, SIZES}
        self._current: dict[str, str] = {}  # a rebuilt value -> its name in this graph
        self._names = set(stash)

    def add(self, node: Node) -> None:
        self.nodes.append(replace(node, inputs=self._provide(node.inputs)))

    def _provide(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """Repeats the forward nodes that these values need, and returns the values' names in this graph."""
        flow, pending, found = self.flow, list(wanted), set[Node]()
        while pending:
            name = pending.pop()
            node = None if name in self._stash or name in self._current else self._producer.get(name)
            if node and node not in found:
                found.add(node)
                pending.extend(node.inputs)
        repeated = sorted(found, key=lambda node: flow.position[flow.producer[node.outputs[0]]])
        for node in repeated:
            self._repeat(node)
        names = tuple(self._current.get(name, name) for name in wanted)
        for node in repeated:
            if self._is_quick_to_repeat(node, wanted):
                self._current.pop(node.outputs[0], None)
        return names

    def _is_quick_to_repeat(self, node: Node, wanted: Sequence[str]) -> bool:
        """Such a value is not held from one use to the next: a widened mask, or its product with a held value."""
        flow = self.flow
        if node.op in RESHAPES:
            return node.inputs[0] not in self._current and node.inputs[0] not in self._stash
        if flow.is_free(node):
            return node.outputs[0] in flow.variable
        is_held = all(name in self._stash or name in flow.needed for name in flow.sources(node.inputs))
        return node.op == "Mul" and is_held and node.outputs[0] not in flow.sources(wanted)

    def _repeat(self, node: Node) -> None:
        name, outputs = self._unused(node.name), tuple(map(self._unused, node.outputs))
        types = self.flow.graph.types
        types.update({new: types[old] for old, new in zip(node.outputs, outputs, strict=True)})
        place = replace(node.place, backward=True, counterpart=node.outputs[0], recomputed=not self.flow.is_free(node))
        inputs = tuple(self._current.get(each, each) for each in node.inputs)
        self.nodes.append(replace(node, name=name, inputs=inputs, outputs=outputs, place=place))
        pairs = zip(node.outputs, outputs, strict=True)
        self._current.update({old: new for old, new in pairs if old not in self._stash})

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "_again"
        self._names.add(name)
        return name
