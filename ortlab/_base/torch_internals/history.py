"""What one wrapper's conversions remember."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo import pgo

from .patches.members import ClassMembers
from .patches.shared import CallSite


@dataclass(slots=True)
class History:
    """What earlier conversions have taught Dynamo about one wrapper. Its tracer keeps it."""

    sizes: Any = field(default_factory=lambda: defaultdict(pgo.CodeState))  # those that change become symbolic
    frames: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    # Calls on the way to a graph break met in this call of the model. Each enclosing frame would find it anew.
    calls_that_break: dict[CallSite, Any] = field(default_factory=dict)
    members: list[ClassMembers] = field(default_factory=list)  # guards hold these only weakly
    finalizers: list[weakref.finalize] = field(default_factory=list)

    def finalize(self, *args: Any) -> weakref.finalize:
        """Dynamo ties each trace's guards to the life of every class and function that they name."""
        self.finalizers.append(weakref.finalize(*args))
        return self.finalizers[-1]

    def release(self) -> None:
        for finalizer in self.finalizers:
            finalizer.detach()
