"""Cuts a joint graph into a forward and a backward graph, with a stash between them."""

from dataclasses import dataclass, replace
from functools import cached_property

from ortlab._engine.gradient.joint import SEED
from ortlab._ir.graph import Graph, Node, Place, ancestors

from .forward_values import ForwardValues
from .forward_values import Rebuilt as Rebuilt
from .schedule import Rebuilder, backward_order


@dataclass(frozen=True, eq=False)
class Halves:
    """A joint graph, cut for one choice of what is rebuilt."""

    forward: Graph  # gives the joint graph's forward outputs, then the stashed values that are not among them
    backward: Graph  # takes as much of the stash as it reads, which comes first, then the result's gradient
    stash: tuple[str, ...]
    rebuilt: Rebuilt


class Dataflow(ForwardValues):
    """One joint graph, ready to be cut for any choice of what is rebuilt. Its variant keeps it."""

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
        stash.sort(key=lambda name: name not in read)  # what backward reads comes first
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
