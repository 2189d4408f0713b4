"""Cuts a joint graph into a forward and a backward graph, with a stash between them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ortlab._engine.gradient.joint import SEED, Joint
from ortlab._ir.graph import RESHAPES, Graph, Node, Place, Type, ancestors
from ortlab._ir.inference import ONNX_TYPES

from .schedule import Rebuilder, backward_order

# Repeating these only widens or relabels a value, so their inputs are always stashed in their place.
_FREE = RESHAPES | {"DequantizeLinear", "Expand"}
Rebuilt = frozenset[str]  # the forward values that backward computes again, if it needs them


@dataclass(frozen=True, eq=False)
class Halves:
    """A joint graph, cut for one choice of what is rebuilt."""

    forward: Graph  # gives the joint graph's forward outputs, then the stashed values that are not among them
    backward: Graph  # takes as much of the stash as it reads, which comes first, then the result's gradient
    stash: tuple[str, ...]
    rebuilt: Rebuilt


class Dataflow:
    """The forward values of a joint graph, as recompute sees them."""

    def __init__(self, joint: Joint) -> None:
        self.joint, self.graph = joint, joint.graph
        self.forward = [node for node in self.graph.nodes if not node.place.backward]
        self.producer = {name: node for node in self.forward for name in node.outputs}
        self.position = {node: at for at, node in enumerate(self.forward)}
        self.inputs = [name for name in self.graph.inputs if name != SEED]
        self.variable = set(self.inputs)  # all other forward values follow from sizes and constants
        for node in self.forward:
            if self.variable.intersection(node.inputs):
                self.variable.update(node.outputs)
        backward = [name for node in self.graph.nodes if node.place.backward for name in node.inputs]
        self._for_gradients = self.sources(backward + joint.gradients)
        self.narrowings = {name: self._narrowing(name, dtype) for name, dtype in joint.half.items()}
        self.pinned: list[str] = []  # inputs that are stashed only so that PyTorch can replay the region

    @property
    def needed(self) -> list[str]:
        return self._for_gradients + self.pinned

    def is_free(self, node: Node) -> bool:
        return node.op in _FREE or self.graph.is_widening(node) or node.outputs[0] not in self.variable

    def _narrowing(self, name: str, dtype: torch.dtype) -> Node:
        """The node that gives a value in half. The result has one already."""
        attributes, place = {"to": ONNX_TYPES[dtype]}, self.producer[name].place
        own = (
            node for node in self.forward if (node.op, node.inputs, node.attributes) == ("Cast", (name,), attributes)
        )
        self.graph.types[f"{name}_half"] = Type(dtype, self.graph.types[name].shape)
        return next(own, None) or Node(f"Cast_{name}", "Cast", (name,), (f"{name}_half",), attributes, "", place)

    def stored(self, name: str) -> str:
        """The tensor that the stash holds for a value."""
        return self.narrowings[name].outputs[0] if name in self.narrowings else name

    def sources(self, names: Iterable[str]) -> list[str]:
        """The values that could be stashed to provide `names` at no cost."""
        found: dict[str, None] = {}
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
        stashed = [name for name in [*self.inputs, *self.producer] if name in needed and name not in rebuilt]
        return stashed, repeated[::-1]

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
        return backward_order(self)

    def cut(self, rebuilt: Rebuilt) -> Halves:
        kept = self.walk(rebuilt)[0]
        stash = list(dict.fromkeys(map(self.stored, kept)))
        outputs = self._fetch(self.joint.forward_outputs, self.inputs)
        names = [name for name, _ in outputs]
        names += [name for name in stash if name not in names and name not in self.inputs]
        nodes = []
        for node in self.forward:  # narrowed at once, so that the wide value goes after its last use
            narrowings = (self.narrowings[name] for name in node.outputs if name in self.narrowings)
            nodes += [node, *(each for each in narrowings if each not in self.position)]
        nodes += [copy for _, copy in outputs if copy]
        forward = replace(self.graph, nodes=ancestors(nodes, names), inputs=self.inputs, outputs=names)

        rebuilder = Rebuilder(self, stash, [name for name in kept if name in self.narrowings])
        gradients = self._fetch(self.joint.gradients, [*stash, SEED])
        for node in *self._backward_order, *(copy for _, copy in gradients if copy):
            rebuilder.add(node)
        names = [name for name, _ in gradients]
        nodes = ancestors(rebuilder.nodes, names)
        read = {name for node in nodes for name in node.inputs}
        stash.sort(key=lambda name: name not in read)
        inputs = [*(name for name in stash if name in read), SEED]
        backward = replace(self.graph, nodes=nodes, inputs=inputs, outputs=names)
        return Halves(forward, backward, tuple(stash), rebuilt)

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
