"""One sweep over a graph, in which a function may put other nodes in the place of each."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import exact_key
from ortlab._ir.graph import Node

Change = Callable[["Rewriter", Node, list[Any]], Term | Sequence[Term | None] | None]


class Maker(NamedTuple):
    """The node that made a term, with that node's inputs."""

    node: Node
    inputs: list[Term]


class Rewriter:
    """Applies changes to one builder's graph, and remembers what became of each value that they replaced."""

    def __init__(self, g: Builder) -> None:
        self.g = g
        self.aliases: dict[str, str] = {}
        self.producers: dict[str, Node] = {}
        self.uses: Counter[str] = Counter()

    def current(self, name: str) -> str:
        while name in self.aliases:
            name = self.aliases[name]
        return name

    def made_by(self, term: Term, *ops: str) -> Maker | None:
        """None unless the term's node is one of `ops`."""
        node = self.producers.get(term.name)
        if node is None or node.op not in ops:
            return None
        return Maker(node, [self.g.term(name) for name in node.inputs if name])

    def apply(self, change: Change) -> None:
        """Also merges equal nodes of one pass, and drops those that nothing needs."""
        graph = self.g.graph
        old, graph.nodes = graph.nodes, []
        self.uses = Counter([name for node in old for name in node.inputs] + graph.outputs)
        self.producers = {}
        seen: dict[Hashable, Node] = {}
        for node in old:
            node = replace(node, inputs=tuple(map(self.current, node.inputs)))
            self.g.place = node.place
            start = len(graph.nodes)
            results = change(self, node, [self.g.term(name) if name else None for name in node.inputs])
            if results is None:
                graph.nodes.append(node)
            else:
                terms = [results] if isinstance(results, Term) else results
                self.rename(node.outputs, [term.name if term else "" for term in terms])
            added, graph.nodes[start:] = graph.nodes[start:], []
            for each in added:
                each = replace(each, inputs=tuple(map(self.current, each.inputs)))
                named = tuple(map(bool, each.outputs))
                twin = seen.setdefault(
                    (each.op, each.inputs, exact_key(each.attributes), named, each.place.backward), each
                )
                if twin is each:
                    graph.nodes.append(each)
                    self.producers.update(dict.fromkeys(each.outputs, each))
                else:
                    self.rename(each.outputs, twin.outputs)
        graph.outputs = [self.current(name) for name in graph.outputs]
        graph.prune()

    def rename(self, old: Sequence[str], new: Sequence[str]) -> None:
        for before, after in zip(old, new, strict=False):
            if before and after:
                self.aliases[before] = after
                self.uses[after] += self.uses[before]
