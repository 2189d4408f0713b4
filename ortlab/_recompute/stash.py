"""Cuts a joint graph into a forward and a backward graph, with a stash between them."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from .._gradient.joint import SEED, Joint
from .._lower.graph import RESHAPES, SIZES, Graph, Node, Place, ancestors

# Repeating these only widens or relabels a value, so their inputs are always stashed in their place.
_FREE = RESHAPES | {"DequantizeLinear", "Expand"}
Rebuilt = frozenset[str]  # the forward values that backward computes again, if it needs them


@dataclass(frozen=True, eq=False)
class Halves:
    forward: Graph  # gives the joint graph's forward outputs, then the stashed values that are not among them
    backward: Graph  # takes the stash, then the result's gradient
    stash: tuple[str, ...]


class Dataflow:
    """The forward values of a joint graph, as recompute sees them."""

    def __init__(self, joint: Joint) -> None:
        self.joint, self.graph = joint, joint.graph
        self.forward = [node for node in self.graph.nodes if not node.place.backward]
        self.producer = {name: node for node in self.forward for name in node.outputs}
        self._position = {node: at for at, node in enumerate(self.forward)}
        self.inputs = [name for name in self.graph.inputs if name != SEED]
        self.variable = set(self.inputs)  # all other forward values follow from sizes and constants
        for node in self.forward:
            if self.variable.intersection(node.inputs):
                self.variable.update(node.outputs)
        backward = [name for node in self.graph.nodes if node.place.backward for name in node.inputs]
        self.needed = self.sources(backward + joint.gradients)

    def is_free(self, node: Node) -> bool:
        return node.op in _FREE or node.outputs[0] not in self.variable

    def sources(self, names: Iterable[str]) -> list[str]:
        """The values that could be stashed to provide `names` at no cost."""
        found = {}
        for name in names:
            while name in self.variable and name in self.producer and self.is_free(self.producer[name]):
                name = self.producer[name].inputs[0]
            if name in self.variable:
                found[name] = None
        return list(found)

    def walk(self, rebuilt: Rebuilt) -> tuple[list[str], list[Node]]:
        """What is stashed, and which nodes run again."""
        needed, repeated = set(self.needed), []
        for node in reversed(self.forward):
            if any(name in needed and name in rebuilt for name in node.outputs):
                repeated.append(node)
                needed.update(self.sources(node.inputs))
        return [name for name in [*self.inputs, *self.producer] if name in needed and name not in rebuilt], repeated[
            ::-1
        ]

    def root(self, name: str) -> str:
        """The value of which this one is a reshape."""
        while (node := self._any_producer.get(name)) and node.op in RESHAPES:
            name = node.inputs[0]
        return name

    @cached_property
    def _any_producer(self) -> dict[str, Node]:
        return self.graph.producers()

    @cached_property
    def _backward_order(self) -> list[Node]:
        """Follows the forward pass in reverse, so that each gradient is used and freed before the next is made."""
        position = {name: at for at, node in enumerate(self.joint.derived.nodes) for name in node.outputs}
        nodes = [node for node in self.graph.nodes if node.place.backward]
        made = {name: at for at, node in enumerate(nodes) for name in node.outputs if name}
        waiting = [{made[name] for name in node.inputs if name in made} for node in nodes]
        users: list[list[int]] = [[] for _ in nodes]
        for at, earlier in enumerate(waiting):
            for each in earlier:
                users[each].append(at)
        finals = {self.root(name) for name in self.joint.gradients}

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
        return order

    def cut(self, rebuilt: Rebuilt) -> Halves:
        stash = self.walk(rebuilt)[0]
        outputs = self._fetch(self.joint.forward_outputs, self.inputs)
        names = [name for name, _ in outputs]
        names += [name for name in stash if name not in names and name not in self.inputs]
        copies = [node for _, node in outputs if node]
        forward = replace(self.graph, nodes=ancestors(self.forward + copies, names), inputs=self.inputs, outputs=names)

        available, nodes = {*stash, SEED, SIZES, ""}, []

        def provide(wanted: Iterable[str]) -> None:
            """Rebuilds values just before their first use."""
            pending, found = list(wanted), set()
            while pending:
                name = pending.pop()
                if name not in available and (node := self.producer.get(name)) and node not in found:
                    found.add(node)
                    pending.extend(node.inputs)
            for node in sorted(found, key=self._position.__getitem__):
                place = replace(
                    node.place, backward=True, counterpart=node.outputs[0], recomputed=not self.is_free(node)
                )
                nodes.append(replace(self._without(node, available), place=place))
                available.update(node.outputs)

        for node in self._backward_order:
            provide(node.inputs)
            nodes.append(node)
        gradients = self._fetch(self.joint.gradients, [*stash, SEED])
        provide(self.joint.gradients)
        nodes += [node for _, node in gradients if node]
        names = [name for name, _ in gradients]
        backward = replace(self.graph, nodes=ancestors(nodes, names), inputs=[*stash, SEED], outputs=names)
        return Halves(forward, backward, tuple(stash))

    def _without(self, node: Node, available: set[str]) -> Node:
        """The node, giving under another name those of its results that are already there."""
        if not available.intersection(node.outputs):
            return node
        outputs = tuple(f"{name}/again" if name in available else name for name in node.outputs)
        self.graph.types.update({new: self.graph.types[old] for old, new in zip(node.outputs, outputs, strict=True)})
        return replace(node, outputs=outputs)

    def _fetch(self, outputs: list[str], inputs: list[str]) -> list[tuple[str, Node | None]]:
        """For each output, the value to fetch: a reshape is left to PyTorch, and nothing may share its memory."""
        taken, fetched = {*inputs, *self.graph.constants}, []
        for at, name in enumerate(outputs):
            root, copy = self.root(name), None
            backward = SEED in inputs
            if root in taken or (backward and root in self.producer):
                copied = f"{'gradient' if backward else 'result'}_{at}"
                place = self._any_producer[name].place if name in self._any_producer else Place()
                copy = Node(
                    f"Identity_{copied}", "Identity", (name,), (copied,), {}, "", replace(place, backward=backward)
                )
                self.graph.types[copied], root = self.graph.types[name], copied
            taken.add(root)
            fetched.append((root, copy))
        return fetched
