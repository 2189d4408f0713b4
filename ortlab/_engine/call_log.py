"""The log of one call of a wrapped model, or of the plain code between two. Capture and the engine write it.

It lists what ran, in order, and holds no tensor alive. Reports, graphs and plans are all read from it.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.autograd.graph import Node

from ortlab._base.torch_internals import autograd
from ortlab._base.weak_table import WeakTable
from ortlab._step.step import PythonOpInfo, StepNode, TensorInfo
from ortlab._step.times import Activity

from .fallback import Fallback
from .op_log import BackwardLog, BackwardObserver, Detail, OpLog, Saved, buffers_of, next_moment, values_of
from .recompute.choices import CallChoices

Port = tuple[int, int]  # the moment of an event, and the index of one of its outputs
DETACH = "detach"

_MOST_RERUNS = 1024  # of one call, in one backward pass
_MOST_SAMPLES = 200  # of one Function
_MOST_SAMPLE_BYTES = 1 << 28  # likewise, unless its first call has more
_producers = WeakTable[Port]()  # by tensor


@dataclass(slots=True, kw_only=True)
class Event:
    """Something that ran: one of the three below, or a traced graph (`GraphCall`)."""

    ports: tuple[Port | None, ...] = ()  # what made each operand
    moment: int = field(default_factory=next_moment)

    @property
    def operators(self) -> int:
        return 1


@dataclass(slots=True)
class EagerCall(Event):
    """A call that PyTorch ran outside every traced graph."""

    name: str
    module: str
    source: str
    input_shapes: tuple[TensorInfo, ...] = field(default=(), kw_only=True)
    log: OpLog = field(default_factory=OpLog, kw_only=True)

    @property
    def activity(self) -> Activity:
        return Activity("forward", (self.moment, 0))


@dataclass(slots=True)
class EagerOp(EagerCall):
    """An ATen operator. A view has no reason, and only links other events."""

    reason: str  # why it is not in ORT
    constants: tuple[float, ...] = ()
    given_nonfinite: str = ""


@dataclass(slots=True)
class PythonOpCall(EagerCall):
    """One call of a custom autograd Function."""

    function: type[torch.autograd.Function]
    described: tuple[TensorInfo | str, ...]  # its arguments
    bytes_in: int
    saved: tuple[TensorInfo, ...] = ()
    arguments: tuple[Any, ...] = ()  # copies, if it is one of a record's samples

    @property
    def info(self) -> PythonOpInfo:
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        bytes_out = sum(each.nbytes for each in self.log.shapes)
        return PythonOpInfo(name, self.described, self.saved, self.bytes_in, bytes_out)


@dataclass(slots=True)
class Update(Event):
    """One step of an optimizer."""

    node: StepNode


@dataclass(slots=True)
class Samples:
    """A record's calls of custom Functions whose arguments are kept, for a check of their backward."""

    calls: list[PythonOpCall] = field(default_factory=list)
    left_out: int = 0

    def admit(self, call: PythonOpCall) -> bool:
        sizes = [each.bytes_in for each in self.calls if each.function is call.function]
        if len(sizes) < _MOST_SAMPLES and sum(sizes) < _MOST_SAMPLE_BYTES:
            self.calls.append(call)
            return True
        self.left_out += 1
        return False


@dataclass(frozen=True, slots=True)
class Build:
    """Something that the engine had to make during a call."""

    kind: Literal["gradient graph", "forward graph", "session"]
    cause: str  # in plain words; says why when no new trace explains it
    seconds: float


@dataclass(frozen=True, slots=True)
class CallContext:
    """What is known of a call before it runs."""

    training: bool = True
    strict: bool = False
    caller: Hashable = None  # the line that made the call, and which of its arguments need gradients
    cell: int = 0  # of the notebook
    is_within_function: bool = False  # it was called by a custom Function, as by a reentrant checkpoint


@dataclass(slots=True, weakref_slot=True, eq=False)
class CallLog:
    """Capture makes one for each call, and the engine keeps those of the latest step."""

    context: CallContext = field(default_factory=CallContext)
    grad_enabled: bool = True  # a method of the wrapper may switch gradients on halfway
    recompute: CallChoices = field(default_factory=CallChoices)
    detail: Detail = Detail.NOTHING
    samples: Samples | None = None  # of the record that follows it
    source: str = ""  # in a record: the user's line that made the call
    moment: int = field(default_factory=next_moment)

    # These only grow.
    events: list[Event] = field(default_factory=list)
    builds: list[Build] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the report: a cache bound reached, a failed check
    checkpoint_inputs: list[tuple[int, Saved]] = field(default_factory=list)  # what each keeps, from which moment
    backward: BackwardLog = field(default_factory=BackwardLog)

    error: str = ""  # what the call raised
    is_plain_by_choice: bool = False  # ortlab had PyTorch run it all, so no warning is due
    reruns: list["CallLog"] = field(default_factory=list)  # what checkpoints ran again in its last backward pass
    rerun_in: int = autograd.NO_PASS  # the backward pass in which it ran, if it is such a run
    stands_for: "CallLog | None" = None  # an equal call whose events serve for this one, which was not watched

    @property
    def is_rerun(self) -> bool:
        return self.rerun_in != autograd.NO_PASS

    @property
    def runs_with_stash(self) -> list["CallLog"]:
        """A reentrant checkpoint around the wrapper stashes only in its second run."""
        return self.reruns[-1:] if self.context.is_within_function else [self]

    def add(self, event: Event, outputs: Iterable[object]) -> None:
        self.events.append(event)
        note_outputs(event.moment, outputs)

    def follow(self, log: OpLog, nodes: Sequence[Node], results: Sequence[torch.Tensor]) -> None:
        """For an operator that PyTorch has just run: logs its values, and whatever backward does in its nodes."""
        log.differentiable = bool(nodes)
        if self.detail & (Detail.VALUES | Detail.LAYERS) and results:
            log.values = next(filter(None, map(values_of, results)), None)
        if self.detail & ~Detail.LAYERS:
            for node in nodes:
                BackwardObserver(log, self.backward.hook(), self.detail).attach(node)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_plain_call(self, fallback: Fallback) -> None:
        self.note(f"The whole call ran in PyTorch: {fallback.reason}.")

    def note_checkpoint(self, inputs: Iterable[torch.Tensor]) -> None:
        """A checkpoint of the user's begins, and keeps these for its second run."""
        if self.grad_enabled:
            self.checkpoint_inputs.append((next_moment(), buffers_of(inputs)))

    def rerun(self) -> "CallLog":
        """For code that a checkpoint runs again in backward, which must stash what the first run stashed."""
        recompute = CallChoices(self.recompute.choices, self.recompute.place, self.recompute.checkpoints)
        again = CallLog(CallContext(self.context.training, self.context.strict), True, recompute, self.detail)
        self.keep_rerun(again)
        return again

    def keep_rerun(self, again: "CallLog") -> None:
        again.rerun_in = autograd.running_pass()
        again.source = self.source
        if self.reruns and self.reruns[-1].rerun_in != again.rerun_in:
            self.reruns.clear()
        if len(self.reruns) < _MOST_RERUNS:
            self.reruns.append(again)

    def repeat(self) -> "CallLog":
        """For an equal call that is not watched."""
        backward = BackwardLog(graph_passes=self.backward.graph_passes)
        recompute = replace(self.recompute)
        return replace(self, recompute=recompute, events=[], builds=[], backward=backward, stands_for=self)


def port_of(value: object) -> Port | None:
    """Which event made this tensor, if one did."""
    return _producers.get(value)


def note_outputs(moment: int, outputs: Iterable[object]) -> None:
    for index, output in enumerate(outputs):
        if isinstance(output, torch.Tensor) and not isinstance(output, torch.nn.Parameter):
            _producers[output] = moment, index
