"""What ran outside the traced graphs of a call. A recording lists these between the runs of its programs."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from ortlab._step.step import PythonOpInfo, TensorInfo

from .pieces import PieceLog
from .recording import Port, next_moment

DETACH = "detach"


@dataclass(slots=True, kw_only=True)
class LoneEvent:
    """An event of one piece."""

    operators: ClassVar[int] = 1
    log: PieceLog = field(default_factory=PieceLog)
    moment: int = field(default_factory=next_moment)


@dataclass(slots=True)
class PythonOpCall(LoneEvent):
    """One call of a custom autograd Function."""

    name: str
    module: str
    source: str
    info: PythonOpInfo
    ports: tuple[Port | None, ...]  # what made each operand
    function: Any
    outputs: tuple[TensorInfo, ...] = ()
    flops: int = 0
    arguments: tuple[Any, ...] = ()  # copies of them, if it is one of a record's samples


@dataclass(slots=True)
class LooseOp(LoneEvent):
    """A PyTorch operator that ran outside every traced graph. A view has no reason, and only links other events."""

    name: str
    module: str
    source: str
    reason: str
    ports: tuple[Port | None, ...]  # what made each operand
    input_shapes: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...] = ()
    flops: int = 0
    given_nonfinite: str = ""


@dataclass(slots=True)
class Update(LoneEvent):
    """One step of an optimizer."""

    name: str
    source: str
    weights: int  # how many tensors it changed
    ports: ClassVar[tuple[Port, ...]] = ()
