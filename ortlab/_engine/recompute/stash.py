"""Cuts a joint graph into a forward and a backward graph, with a stash between them.

Backward is ordered so that values are made late and freed early, and repeats the forward nodes of what is rebuilt.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ortlab._base.lists import in_topological_order
from ortlab._engine.gradient.joint import SEED, Joint
from ortlab._ir.graph import RESHAPES, SIZES, Graph, Node, Place, Type, ancestors, dependents
from ortlab._ir.inference import ONNX_TYPES
from ortlab._ir.precision import COMPUTE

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
    releasable: frozenset[str]  # the part of the stash that nothing outside the region holds


class Dataflow:
    """A joint graph, with the forward values that backward needs and the ways in which they could be rebuilt."""

    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        self.graph = joint.graph
        self.forward = [node for node in self.graph.nodes if not node.place.backward]
        self.producer = {name: node for node in self.forward for name in node.outputs}
        self._any_producer = self.graph.producers()
        self.position = {node: at for at, node in enumerate(self.forward)}
        self.inputs = [name for name in self.graph.inputs if name != SEED]
        self.variable = dependents(self.forward, self.inputs)  # all other values follow from sizes and constants
        backward = [name for node in self.graph.nodes if node.place.backward for name in node.inputs]
        self._for_gradients = self.sources(backward + joint.gradients)
        self.result = self.root(joint.forward_outputs[0])  # the value that holds the region's result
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
        attributes = {"to": ONNX_TYPES[dtype]}
        place = self.producer[name].place
        cast = "Cast", (name,), attributes
        own = (node for node in self.forward if (node.op, node.inputs, node.attributes) == cast)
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
        needed = set(self.needed)
        repeated = []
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
    def _backward_order(self) -> list[Node]:
        """Follows the forward pass in reverse, so that each gradient is used and freed before the next is made."""
        position = {name: at for at, node in enumerate(self.joint.derived.nodes) for name in node.outputs}
        nodes = [node for node in self.graph.nodes if node.place.backward]
        made = {name: at for at, node in enumerate(nodes) for name in node.outputs if name}
        finals = {self.root(name) for name in self.joint.gradients}

        def rank(at: int) -> tuple[int, int, bool, int]:
            place = nodes[at].place
            # A weight's gradient goes first: it frees the rebuilt input before the input's gradient is allocated.
            return -place.call, -position.get(place.counterpart, 0), finals.isdisjoint(nodes[at].outputs), at

        needs = {at: {made[name] for name in node.inputs if name in made} for at, node in enumerate(nodes)}
        return _derivatives_first([nodes[at] for at in in_topological_order(needs, rank)])

    def cut(self, rebuilt: Rebuilt) -> Halves:
        kept = self.walk(rebuilt)[0]
        stash = list(dict.fromkeys(map(self.stored, kept)))
        names, copies = self._fetch(self.joint.forward_outputs, self.inputs)
        names += [name for name in stash if name not in names and name not in self.inputs]
        nodes = []
        for node in self.forward:  # narrowed at once, so that the wide value goes after its last use
            narrowings = (self.narrowings[name] for name in node.outputs if name in self.narrowings)
            nodes += [node, *(each for each in narrowings if each not in self.position)]
        forward = replace(self.graph, nodes=ancestors(nodes + copies, names), inputs=self.inputs, outputs=names)

        rebuilder = _Rebuilder(self, stash, [name for name in kept if name in self.narrowings])
        names, copies = self._fetch(self.joint.gradients, [*stash, SEED])
        for node in *self._backward_order, *copies:
            rebuilder.add(node)
        nodes = ancestors(rebuilder.nodes, names)
        read = {name for node in nodes for name in node.inputs}
        stash.sort(key=lambda name: name not in read)  # what backward reads comes first
        inputs = [*(name for name in stash if name in read), SEED]
        backward = replace(self.graph, nodes=nodes, inputs=inputs, outputs=names)
        releasable = frozenset(inputs) - {SEED, *self.inputs, forward.outputs[0]}
        return Halves(forward, backward, tuple(stash), rebuilt, releasable)

    def _fetch(self, outputs: list[str], inputs: list[str]) -> tuple[list[str], list[Node]]:
        """The value to fetch for each output, a reshape being left to PyTorch. One that shares memory is copied."""
        backward = SEED in inputs
        taken = {*inputs, *self.graph.constants, *(self.producer if backward else ())}
        fetched, copies = [], []
        for at, name in enumerate(outputs):
            if (root := self.root(name)) in taken or root in fetched:
                root = f"{'gradient' if backward else 'result'}_{at}"
                place = self._any_producer[name].place if name in self._any_producer else Place()
                place = replace(place, backward=backward)
                copies.append(Node(f"Identity_{root}", "Identity", (name,), (root,), {}, "", place))
                self.graph.types[root] = self.graph.types[name]
            fetched.append(root)
        return fetched, copies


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
                slot = len(result)
                follows_product = True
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
    attributes = {"to": ONNX_TYPES[COMPUTE]}
    return Node(f"{narrowing.name}_back", "Cast", narrowing.outputs, narrowing.inputs, attributes, "", narrowing.place)


class _Rebuilder:
    """Writes a backward pass, repeating forward nodes just before their results are first read."""

    def __init__(self, flow: Dataflow, stash: Collection[str], narrowed: Collection[str]) -> None:
        """`narrowed` are the values for which the stash holds a half copy."""
        self.flow = flow
        self.nodes: list[Node] = []
        self._producer = flow.producer | {name: _widening(flow.narrowings[name]) for name in narrowed}
        self._stash = {*stash, SIZES}
        self._current: dict[str, str] = {}  # a rebuilt value -> its name in this graph
        self._names = set(stash)

    def add(self, node: Node) -> None:
        self.nodes.append(replace(node, inputs=self._provide(node.inputs)))

    def _provide(self, wanted: Sequence[str]) -> tuple[str, ...]:
        """Repeats the forward nodes that these values need, and returns the values' names in this graph."""
        flow = self.flow
        pending = list(wanted)
        found = set[Node]()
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
        name = self._unused(node.name)
        outputs = tuple(map(self._unused, node.outputs))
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
