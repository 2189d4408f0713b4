"""The meeting point of capture and engine: what one call of a wrapped model did."""

import itertools
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, Protocol

import torch

from ortlab._base.torch_internals import autograd
from ortlab._base.weak_table import WeakTable
from ortlab._step.plans import Checkpoints

from .recompute.choices import Choices

Port = tuple[int, int]  # the moment of an event, and the index of one of its outputs
next_moment = itertools.count(1).__next__  # orders all events of the process, and tells them apart

_MOST_PASSES = 64  # that are remembered for one call
_MOST_RERUNS = 1024  # of one call, in one backward pass
_producers = WeakTable[Port]()  # by tensor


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


@dataclass(frozen=True, slots=True)
class Build:
    """Something that the engine had to make during a call."""

    kind: Literal["gradient graph", "forward graph", "session"]
    cause: str  # in plain words; says why when no new trace explains it
    seconds: float


class Watching(Enum):
    """How closely the pieces of a call are followed. Each level costs time for each operator in PyTorch."""

    NOTHING = auto()
    GRADIENTS = auto()  # which backward passes come through each
    VALUES = auto()  # and the values of both passes


class Signal:
    """A flag that backward can set without keeping its reader alive."""

    def __init__(self) -> None:
        self.is_set = False

    def take(self) -> bool:
        was_set, self.is_set = self.is_set, False
        return was_set


class Tether:
    """What autograd's graph holds of a call. While it lives, a backward pass may still come."""

    __slots__ = ("__weakref__", "recording")

    def __init__(self, recording: "Recording") -> None:
        self.recording = recording

    def pull(self, *_: Any) -> None:
        """Called from within a backward pass that has reached the call."""
        recording, running, builds_graph = self.recording, autograd.running_pass(), torch.is_grad_enabled()
        passes = recording.graph_passes if builds_graph else recording.passes
        if running not in passes[-1:]:
            passes[_MOST_PASSES - 1 :] = [running]
            recording.latest_moment = next_moment()
            if recording.backward_ran and not builds_graph:
                recording.backward_ran.is_set = True


@dataclass(slots=True, weakref_slot=True, eq=False)
class Recording:
    """Capture makes one for each call, and the engine keeps those of the latest step. It holds no tensor alive."""

    training: bool
    grad_enabled: bool
    choices: Choices = field(default_factory=Choices)  # of what to recompute, fixed for the length of the call
    events: list[Any] = field(default_factory=list)  # those of `events.py` and the runs of programs, in order
    builds: list[Build] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the report: a cache bound reached, a failed check
    error: str = ""  # what the call raised
    watching: Watching = Watching.NOTHING
    samples: list[Any] | None = None  # a record's calls of PythonOps whose arguments are kept
    is_strict: bool = False
    is_plain_by_choice: bool = False  # ortlab had PyTorch run it all, so no warning is due
    is_within_function: bool = False  # it was called by a custom Function, as by a reentrant checkpoint

    caller: Hashable = None  # the line that made the call, and which of its arguments need gradients
    cell: int = 0  # of the notebook
    place: int = 0  # among the calls of its step
    checkpoints: Checkpoints | None = None  # that ortlab puts around modules in PyTorch; chosen at its first graph
    is_checkpointing: bool = False  # at this moment
    has_guessed: bool = False  # what to recompute, since no step had shown this call yet
    moment: int = field(default_factory=next_moment)

    passes: list[int] = field(default_factory=list)  # the backward passes that reached it
    graph_passes: list[int] = field(default_factory=list)  # and those with create_graph=True
    latest_moment: int = field(default_factory=next_moment)  # of the call, or of such a pass
    backward_ran: Signal | None = None
    checkpoint_inputs: list[tuple[int, Any]] = field(default_factory=list)  # what each keeps, and from which moment
    reruns: list["Recording"] = field(default_factory=list)  # what checkpoints ran again in its last backward pass
    rerun_in: int = autograd.NO_PASS  # the backward pass in which it ran, if it is such a run
    stands_for: "Recording | None" = None  # an equal call whose events serve for this one, which was not watched

    _tether: weakref.ref[Tether] | None = None

    @property
    def tether(self) -> Tether:
        tether = self._tether() if self._tether else None
        if tether is None:
            tether = Tether(self)
            self._tether = weakref.ref(tether)
        return tether

    @property
    def is_alive(self) -> bool:
        return self._tether is not None and self._tether() is not None

    @property
    def is_rerun(self) -> bool:
        return self.rerun_in != autograd.NO_PASS

    @property
    def runs_with_stash(self) -> list["Recording"]:
        """A reentrant checkpoint around the wrapper stashes only in its second run."""
        return self.reruns[-1:] if self.is_within_function else [self]

    def add(self, event: Any, outputs: Iterable[object]) -> None:
        self.events.append(event)
        note_outputs(event.moment, outputs)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_plain_call(self, reason: str) -> None:
        self.note(f"The whole call ran in PyTorch: {reason}.")

    def rerun(self) -> "Recording":
        """For code that a checkpoint runs again in backward, which must stash what the first run stashed."""
        again = Recording(self.training, True, self.choices, watching=self.watching, is_strict=self.is_strict)
        again.place, again.checkpoints = self.place, self.checkpoints
        self.keep_rerun(again)
        return again

    def keep_rerun(self, again: "Recording") -> None:
        again.rerun_in = autograd.running_pass()
        if self.reruns and self.reruns[-1].rerun_in != again.rerun_in:
            self.reruns.clear()
        if len(self.reruns) < _MOST_RERUNS:
            self.reruns.append(again)


def port_of(value: object) -> Port | None:
    """Which event made this tensor, if one did."""
    return _producers.get(value)


def note_outputs(moment: int, outputs: Iterable[object]) -> None:
    for index, output in enumerate(outputs):
        if isinstance(output, torch.Tensor) and not isinstance(output, torch.nn.Parameter):
            _producers[output] = moment, index
