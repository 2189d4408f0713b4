"""What one row of the picture stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ortlab._step.step import StepNode

Kind = Literal["operator", "module", "group", "repeat"]


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """A forward operator with its gradient nodes, one call of a module, a group of neighbours, or equal neighbours."""

    key: str  # the same in any step of the same model, so that what is expanded outlives a new step
    kind: Kind
    module: str
    forward: tuple[StepNode, ...]
    backward: tuple[StepNode, ...]
    signature: int  # equal for items that do the same work
    children: tuple["Item", ...] = ()
    call: int = 0  # on a module that is one of several calls of the whole model

    @classmethod
    def around(cls, key: str, kind: Kind, module: str, children: Sequence["Item"], identity: object = None) -> "Item":
        forward = tuple(node for child in children for node in child.forward)
        backward = tuple(node for child in children for node in child.backward)
        signature = hash((kind, identity, *(child.signature for child in children)))
        return cls(key, kind, module, forward, backward, signature, tuple(children))

    @property
    def nodes(self) -> tuple[StepNode, ...]:
        return self.forward + self.backward


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(module + ".")


def relative(path: str, module: str) -> str:
    return path[len(module) :].removeprefix(".")
