"""A traced graph as a flat list of operators, with what each may alias or overwrite."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import sympy

from ortlab._base.nested import leaves
from ortlab._engine.origins import Origin
from ortlab._ir.dims import Dim, tidy
from ortlab._ir.fragment import Meta


class Kind(Enum):
    """Where an operator runs."""

    ORT = auto()
    TORCH = auto()  # tensor work that is left in PyTorch, with a reason
    GLUE = auto()  # no work to speak of: views, counters, mode switches, drawing a mask for ORT


@dataclass(eq=False, slots=True)
class Storage:
    """A piece of memory, which a value shares with its views."""

    is_input: bool = False
    resident: bool = False  # a weight or a buffer, alive whether it is stashed or not
    epoch: int = 0
    meta: Meta | None = None  # of the tensor that it was made for
    exposed: bool = False  # code that is not understood has seen it
    last_write: int = -1  # position of the last operator that overwrites it


@dataclass(eq=False, slots=True)
class Value:
    """What an operator gives, or an input of the trace. It stands for another tensor on each call."""

    meta: Meta | None  # None unless it is one tensor
    storages: tuple[Storage, ...] = ()
    order: tuple[int, ...] | None = None  # its axes from the largest stride to the smallest, if not in sequence
    obstacle: str = ""  # why ORT cannot read it

    @property
    def tensor(self) -> Meta:
        """For a value that is known to be one."""
        assert self.meta is not None
        return self.meta

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.tensor.shape

    @property
    def dtype(self) -> Any:
        return self.tensor.dtype

    @property
    def device(self) -> Any:
        return self.tensor.device

    @property
    def is_intact(self) -> bool:
        """Whether no operator of the trace overwrites its memory."""
        return all(storage.last_write < 0 for storage in self.storages)

    @property
    def resident(self) -> bool:
        return bool(self.storages) and all(storage.resident for storage in self.storages)


@dataclass(eq=False, slots=True)
class Op:
    """One operator of a trace, with values in the place of tensors."""

    kind: Kind
    name: str
    target: Any  # an ATen overload takes all of `args` in its schema's order; anything else is called as written
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None  # None for a call in the schema's order
    result: Value
    origin: Origin
    epoch: int  # rises at each operator that nothing may be moved across, such as a change of grad mode
    reason: str = ""
    is_view: bool = False
    writes: tuple[Storage, ...] = ()
    flops: Dim = 0
    is_counted: bool = True  # False if it may do far more arithmetic than `flops` says
    is_repeatable: bool = False  # known to give the same result again, and to have no other effect
    draws: bool = False  # it may take numbers from a random generator
    operands: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        self.operands = leaves([self.args, self.kwargs], Value)


@dataclass
class Trace:
    """One graph of Dynamo's as the engine reads it. It lives only until a program has been made from it."""

    inputs: list[Value]
    ops: list[Op]
    outputs: Any  # nested, with Values and sizes as leaves
    symbols: dict[Any, tuple[int, int | None]]  # the input that gives each, and its axis unless it is the number
    row_totals: dict[Any, Dim] = field(default_factory=dict)  # each count of needed rows -> all the rows
    optional_masks: dict[Value, bool] = field(default_factory=dict)  # of transformers, and whether each is causal
    faults: dict[str, Exception] = field(default_factory=dict)  # ortlab's own errors, by the operator it was reading

    @property
    def flops(self) -> Dim:
        return tidy(sympy.Add(*(op.flops for op in self.ops)))

    def makers(self) -> dict[Value, Op]:
        return {op.result: op for op in self.ops}
