"""What a call that is being traced has read and changed so far. The age of an object tells whose it is."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

from .holes import Hole, mark_as_used

clock = itertools.count(1)


def birth(variable: Any) -> int:
    """When the trace made the object; 0 if it existed before."""
    kind = vars(variable).get("mutation_type")  # which leaves a lazy variable unread
    return getattr(kind, "birth", 0) if isinstance(kind, AttributeMutationNew | ValueMutationNew) else 0


@dataclass(slots=True)
class CallScope:
    """One call, while it is traced. When it returns, its caller's scope takes over what it did."""

    start: int
    oldest_touched: int  # the birth of the oldest object that it depends on or has changed
    names: set[str] = field(default_factory=set)  # of the attributes that it read or set, on any object
    changed: set[int] = field(default_factory=set)  # the births of the objects that it changed
    holes: list[Hole] = field(default_factory=list)  # what these did is not counted above

    @classmethod
    def begin(cls) -> "CallScope":
        start = next(clock)
        return cls(start, start)

    def touch(self, variable: Any) -> None:
        self.oldest_touched = min(self.oldest_touched, birth(variable))

    def change(self, variable: Any) -> None:
        self.touch(variable)
        self.changed.add(birth(variable))

    def take_over(self, inner: "CallScope") -> None:
        self.oldest_touched = min(self.oldest_touched, inner.oldest_touched)
        self.names |= inner.names
        self.changed |= inner.changed
        self.holes += inner.holes

    def owns_dicts_of(self, hole: Hole) -> bool:
        """Whether this call made each dict that it gave the hole, and changed none. The hole may have kept them."""
        return all(birth(each) > self.start and birth(each) not in self.changed for each in hole.exchanged.containers)

    def close_holes(self) -> None:
        """They then count as any other part of the call."""
        holes, self.holes = self.holes, []
        for hole in holes:
            self.take_over(hole.scope)
            mark_as_used(hole.settings)
