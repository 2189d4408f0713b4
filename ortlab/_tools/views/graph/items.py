"""What one row of the picture stands for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ortlab._step.step import Node, Phase

Kind = Literal["operator", "module", "group", "repeat"]


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """A forward operator with its gradient nodes, one call of a module, a group of neighbours, or equal neighbours."""

    key: str  # the same in any step of the same model, so that what is expanded outlives a new step
    kind: Kind
    module: str
    forward: tuple[Node, ...]
    backward: tuple[Node, ...]
    signature: int  # equal for items that do the same work
    children: tuple["Item", ...] = ()

    @classmethod
    def around(cls, key: str, kind: Kind, module: str, children: Sequence["Item"], identity: object = None) -> "Item":
        forward = tuple(node for child in children for node in child.forward)
        backward = tuple(node for child in children for node in child.backward)
        signature = hash((kind, identity, *(child.signature for child in children)))
        return cls(key, kind, module, forward, backward, signature, tuple(children))

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.forward + self.backward

    @property
    def stashed_bytes(self) -> int:
        return sum(node.stashed_bytes for node in self.nodes)

    @property
    def stand_in(self) -> "Item":
        """What takes this item's row: for a module that holds only equal blocks, their repeat."""
        is_stack = self.kind == "module" and [child.kind for child in self.children] == ["repeat"]
        return self.children[0] if is_stack and self.children[0].children[0].kind == "module" else self

    @property
    def handle(self) -> "Item":
        """What opens on a click: for a repeat, its first member, which stands for them all."""
        return self.children[0] if self.kind == "repeat" and self.children[0].children else self

    def side(self, phase: Phase) -> tuple[Node, ...]:
        return self.forward if phase == "forward" else self.backward

    def walk(self, ancestors: tuple["Item", ...] = ()) -> Iterator[tuple["Item", ...]]:
        """The way from here to each item at or below it."""
        way = (*ancestors, self)
        yield way
        for child in self.children:
            yield from child.walk(way)


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(module + ".")


def relative(path: str, module: str) -> str:
    return path[len(module) :].removeprefix(".")
