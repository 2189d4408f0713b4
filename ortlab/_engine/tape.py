"""A step as the solvers and the forecast read it: when each of its buffers is made, read, saved and freed.

Time is counted in operations.
"""

import bisect
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.autograd.graph import saved_tensors_hooks

from ortlab._base.torch_internals import autograd, fakes, frames
from ortlab._step.blocks import common_module
from ortlab._step.memory import MemoryPart

from .fallback import Fallback
from .origins import Scope
from .partition.regions import Site
from .run.variant import Variant

NEVER = 1 << 30  # as an index into the operations


@dataclass(slots=True)
class Buffer:
    """The memory that a tensor shares with its views."""

    shape: tuple[int, ...]
    itemsize: int
    kind: MemoryPart
    born: int  # the operation that made it; -1 if it was there before the step
    died: int = NEVER  # the first operation that ran after Python let go of it. Autograd's holds are the saves.
    last_read: int = -1  # in the forward pass
    is_overwritten: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(slots=True)
class Save:
    """A buffer that autograd kept for backward."""

    buffer: int
    at: int  # how many operations had run
    used: int = NEVER
    released: int = NEVER
    saver: int = -1  # of a real step: the operation that saved it


@dataclass(slots=True)
class ModuleCall:
    """The part of the forward pass that one call of a module took."""

    path: str
    operations: range
    saves: range


@dataclass(eq=False)
class RehearsedRun:
    """One run of a region on a tape. Its forward and its backward operation share it."""

    site: Site
    scope: Scope
    sizes: tuple[int, ...]
    variant_at: Callable[[tuple[int, ...]], Variant | Fallback]  # the graph that runs at any sizes, or why none does
    are_copied: tuple[bool, ...]  # for each input: ORT reads only contiguous memory
    at: int  # the index of its forward operation
    backward_at: int | None = None

    def __post_init__(self) -> None:
        self.modules = self.site.modules(self.scope)  # of each call of its fragment
        self.module = common_module(self.modules)


@dataclass(slots=True)
class Operation:
    """An ATen operator that is no mere view, or one pass of an ORT region."""

    name: str
    module: str
    reads: tuple[int, ...] = ()  # buffers
    made: tuple[int, ...] = ()
    flops: int = 0  # 0 unless it is a matrix product, a convolution or attention
    region: RehearsedRun | None = None  # in a rehearsal, the run of a region that it is a pass of
    is_view: bool = False  # of a real step, whose views are listed since a checkpoint keeps what they read
    node: int | None = None  # the number of autograd's next node or, in backward, of the one that is running
    may_accumulate: bool = False  # it adds a tensor to another of the same shape, which is no view


@dataclass(frozen=True, slots=True)
class TapeSizes:
    """All that differs between two tapes of one step at different batches or lengths."""

    nbytes: np.ndarray  # of each buffer
    flops: np.ndarray  # of each operation
    symbols: dict[int, tuple[int, ...]]  # of each run of a region, by the index of its forward operation


@dataclass(eq=False)
class Tape:
    """One step. The recorder and a rehearsal's regions write it, and then it does not change. It holds no tensor."""

    device: torch.device  # tensors elsewhere take none of its memory
    dtype: torch.dtype = torch.float32  # of most of its products
    classes: Mapping[str, str] = field(default_factory=dict)  # path -> class name, of each module that can be called
    buffers: list[Buffer] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)  # in the order in which they began
    forward_end: int = NEVER  # the first operation of backward
    has_loss: bool = False
    skips_rows: bool = False  # whether a wrapper left out rows, such as padding, in forward
    assumptions: dict[tuple[str, str], None] = field(default_factory=dict)  # a module, and what in it depends on data

    def __post_init__(self) -> None:
        self._indices = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._ends: list[weakref.ref[torch.UntypedStorage]] = []
        self._work = Counter[torch.dtype]()

    @property
    def now(self) -> int:
        return len(self.operations)

    def sizes(self) -> TapeSizes:
        return TapeSizes(
            np.array([each.nbytes for each in self.buffers], dtype=float),
            np.array([each.flops for each in self.operations], dtype=float),
            {at: each.region.sizes for at, each in enumerate(self.operations) if each.region and each.region.at == at},
        )

    def index_of(self, tensor: torch.Tensor, kind: MemoryPart = "weights", born: int = -1) -> int:
        """A tensor that no operation made, and that was not given as an input, is a constant of the model."""
        if tensor.layout != torch.strided:
            return self.add_buffer(Buffer((0,), 1, kind, born))
        storage = tensor.untyped_storage()
        if (index := self._indices.get(storage)) is None:
            is_dense = storage.nbytes() == tensor.numel() * tensor.itemsize
            shape = tuple(tensor.shape) if is_dense else (storage.nbytes() // tensor.itemsize,)
            itemsize = tensor.itemsize if fakes.device_of(tensor).type == self.device.type else 0
            index = self._indices[storage] = self.add_buffer(Buffer(shape, itemsize, kind, born))
            self._ends.append(weakref.ref(storage, functools.partial(self._note_death, index)))
        return index

    def add_buffer(self, buffer: Buffer) -> int:
        if not all(buffer.shape):
            buffer.died = buffer.born + 1
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def _note_death(self, index: int, _: object) -> None:
        self.buffers[index].died = self.now

    def add_operation(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], operation: Operation
    ) -> None:
        """Fills in what it read and made."""
        operation.reads = tuple(map(self.index_of, operands))
        first_new = len(self.buffers)
        operation.made = tuple(at for each in results if (at := self.index_of(each, "scratch", self.now)) >= first_new)
        if operation.flops:
            self._work[results[0].dtype] += operation.flops
            self.dtype = max(self._work, key=self._work.__getitem__)
        if self.now < self.forward_end:
            operation.node = autograd.next_node_number()
            for index in operation.reads:
                self.buffers[index].last_read = self.now
        else:
            operation.node = autograd.running_node_number()
            operation.module = operation.module if operation.region else self._module_that_made(operation.node)
        self.operations.append(operation)

    def _module_that_made(self, node: int | None) -> str:
        maker = bisect.bisect_right(self.operations, node or 0, hi=self.forward_end, key=lambda each: each.node or 0)
        return self.operations[maker].module if node is not None and maker < self.forward_end else ""

    def saving(self, copy_of: Callable[[torch.Tensor], torch.Tensor]) -> saved_tensors_hooks:
        """Autograd gets a copy of what it saves, so that its hold on a buffer can be told from Python's.

        The same log then serves every recompute choice.
        """
        return saved_tensors_hooks(functools.partial(_SavedCopy, self, copy_of), _SavedCopy.unpack)

    def close(self) -> None:
        """What is alive now lives to the end of the step."""
        self._ends.clear()

    def accumulate_in_place(self) -> None:
        """Autograd adds to an earlier node's gradient in place if nothing else holds it, but not under a recorder."""
        for at in reversed(range(self.forward_end, self.now)):
            if (operation := self.operations[at]).may_accumulate:
                old, new = self.buffers[operation.reads[0]], self.buffers[operation.made[0]]
                maker = self.operations[old.born].node if old.born >= self.forward_end else None
                if maker not in (None, operation.node) and old.died == at + 1:
                    old.died = new.died
                    old.kind = new.kind
                    new.itemsize = 0


class _SavedCopy:
    """What autograd holds in place of a saved tensor."""

    @frames.untraced_with_callees
    def __init__(self, tape: Tape, copy_of: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> None:
        self._tape = tape
        self._save = Save(tape.index_of(tensor), tape.now)
        tape.saves.append(self._save)
        with fakes.out_of_rehearsal():
            self._copy = copy_of(tensor) if tensor.layout == torch.strided else tensor.detach()
        if tensor.layout == torch.strided:
            tape._indices[self._copy.untyped_storage()] = self._save.buffer

    def unpack(self) -> torch.Tensor:
        self._save.used = min(self._save.used, self._tape.now)
        return self._copy

    def __del__(self) -> None:
        self._save.released = min(self._save.released, self._tape.now)
