"""The meeting point of capture and engine: what one call of a wrapped model did."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from ortlab._step.step import PythonOpInfo, TensorInfo

Port = tuple[int, int]  # an event's index in the recording, and the index of one of its outputs


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an operator was written. Capture puts one in `node.meta["origin"]` of every traced node."""

    modules: tuple[tuple[str, str], ...]  # (local name, class name), outermost first; never empty
    source: str  # "file:line"


class Scope(Protocol):
    """Turns an Origin's local names into named_modules() paths, since one graph can serve many modules.

    Scopes are hashable, and equal on every call that comes through the same modules.
    """

    def path(self, local_name: str) -> str: ...

    def __hash__(self) -> int: ...


@dataclass(slots=True)
class PythonOpCall:
    name: str
    module: str
    source: str
    info: PythonOpInfo
    outputs: tuple[TensorInfo, ...]
    differentiable: bool
    stashed_bytes: int  # of saved tensors, weights aside
    inputs: tuple[Port | None, ...]
    flops: int = 0


@dataclass(slots=True)
class LooseOp:
    """A PyTorch operator that ran outside every traced graph."""

    name: str
    module: str
    source: str
    reason: str
    outputs: tuple[TensorInfo, ...]
    differentiable: bool
    inputs: tuple[Port | None, ...]
    flops: int = 0


@dataclass(frozen=True, slots=True)
class Build:
    kind: Literal["gradient graph", "forward graph", "session"]
    cause: str  # in plain words; says why when no new trace explains it
    seconds: float


@dataclass(slots=True, weakref_slot=True)
class Recording:
    """Holds no tensor alive."""

    training: bool
    grad_enabled: bool
    choices: Any  # the engine's recompute choices, fixed for the length of the call
    events: list[Any] = field(default_factory=list)  # PythonOpCall, LooseOp and the engine's GraphCall, in order
    builds: list[Build] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the report: a cache bound reached, a failed check
    _producers: dict[int, tuple[weakref.ref[torch.Tensor], Port]] = field(default_factory=dict)

    def port_of(self, value: object) -> Port | None:
        found = self._producers.get(id(value))
        return found[1] if found and found[0]() is value else None

    def add(self, event: object, outputs: tuple[object, ...] | list[object]) -> None:
        for index, output in enumerate(outputs):
            if isinstance(output, torch.Tensor):
                self._producers[id(output)] = weakref.ref(output), (len(self.events), index)
        self.events.append(event)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_plain_call(self, reason: str) -> None:
        self.note(f"The whole call ran in PyTorch: {reason}.")

    def rerun(self) -> "Recording":
        """For code that a checkpoint runs again in backward, which must stash what the first run stashed."""
        return Recording(self.training, self.grad_enabled, self.choices)
