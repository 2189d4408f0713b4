"""Which forward values of a joint graph backward needs, and which of them could be rebuilt."""

from collections.abc import Iterable
from functools import cached_property

import torch

from ortlab._engine.gradient.joint import SEED, Joint
from ortlab._ir.graph import RESHAPES, Node, Type
from ortlab._ir.inference import ONNX_TYPES

# Repeating these only widens or relabels a value, so their inputs are always stashed in their place.
_FREE = RESHAPES | {"DequantizeLinear", "Expand"}
Rebuilt = frozenset[str]  # the forward values that backward computes again, if it needs them


class ForwardValues:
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
        if node.op == "Cast" and self.joint.half.get(node.inputs[0]) == self.graph.types[node.outputs[0]].dtype:
            return True  # its result is what the stash holds for its input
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
