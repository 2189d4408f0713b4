"""The runs of regions in one step, and what they hold together."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ortlab._engine.origins import Scope
from ortlab._engine.partition.regions import Site

from .costs import Costs
from .stash import Dataflow, Rebuilt

NOTHING: Rebuilt = frozenset()


@dataclass(eq=False)
class Use:
    """One run of a region that has a backward pass. Recompute chooses for each use what it rebuilds."""

    key: Hashable  # equal on every step that comes this way
    flow: Dataflow
    sizes: tuple[int, ...]
    costs: Costs
    modules: tuple[str, ...]  # the module of each of the fragment's calls
    classes: Mapping[str, str]  # of those modules and the ones around them, by path
    weights: frozenset[str]  # inputs that are alive anyway
    buffers: Mapping[str, tuple[Hashable, int]] = field(default_factory=dict)  # values that other runs may hold too

    @classmethod
    def of(cls, site: Site, scope: Scope, sizes: tuple[int, ...], flow: Dataflow) -> "Use":
        """The run of a site at these sizes, with no buffers yet."""
        weights = frozenset(name for name, value in zip(flow.inputs, site.operands, strict=True) if value.resident)
        costs = Costs(flow.graph, site.fragment.bind(sizes))
        classes = {scope.path(name): kind for origin in set(site.origins) for name, kind in origin.modules}
        return cls((site, scope, flow), flow, sizes, costs, site.modules(scope), classes, weights)

    def buffer(self, name: str) -> tuple[Hashable, int]:
        """What tells the value's memory from all other, and its bytes."""
        name = self.flow.stored(name)
        return self.buffers.get(name) or ((id(self), name), 0 if name in self.weights else self.costs.nbytes(name))

    def stash(self, rebuilt: Rebuilt) -> list[str]:
        return self.flow.walk(rebuilt)[0]

    def seconds(self, rebuilt: Rebuilt) -> float:
        return sum(map(self.costs.seconds, self.flow.walk(rebuilt)[1]))

    def module_of(self, name: str) -> str:
        """Where a value is made or, for an input, first read."""
        node = self.flow.producer.get(name) or next((each for each in self.flow.forward if name in each.inputs), None)
        return self.modules[node.place.call if node else 0]


Selection = Mapping[Use, Rebuilt]


def holdings(uses: Sequence[Use], selection: Selection) -> dict[tuple[Use, str], int]:
    """The bytes of each stashed value, memory that several hold being counted at the first."""
    seen = set()
    held = {}
    for use in uses:
        for name in use.stash(selection.get(use, NOTHING)):
            identity, size = use.buffer(name)
            if size and identity not in seen:
                seen.add(identity)
                held[use, name] = size
    return held


def stash_bytes(uses: Sequence[Use], selection: Selection) -> int:
    return sum(holdings(uses, selection).values())
