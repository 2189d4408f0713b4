"""The part of a log that follows memory: when each buffer of a step is made, read, saved and freed.

Time is counted in operations. They are the events of the log, each with its `BufferUse`.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ortlab._base.torch_internals import autograd, fakes, frames
from ortlab._step.memory import MemoryPart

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


@dataclass(slots=True)
class BufferUse:
    """What one operation read and made."""

    reads: tuple[int, ...]
    made: tuple[int, ...]
    node: int | None  # the number of autograd's next node or, in backward, of the one that is running
    may_accumulate: bool = False  # it adds a tensor to another of the same shape, which is no view


class MemoryLog:
    """The recorder and a rehearsal's regions write it. It holds no tensor."""

    def __init__(self, device: torch.device) -> None:
        self.buffers: list[Buffer] = []
        self.saves: list[Save] = []
        self.calls: list[ModuleCall] = []  # in the order in which they began
        self.now = 0  # how many operations have run
        self.forward_end = NEVER
        self.device = device  # tensors elsewhere take none of its memory
        self._indices: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._ends: list[weakref.ref[torch.UntypedStorage]] = []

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

    def add_operation(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> BufferUse:
        reads = tuple(map(self.index_of, operands))
        first_new = len(self.buffers)
        made = tuple(index for each in results if (index := self.index_of(each, "scratch", self.now)) >= first_new)
        self.now += 1
        if self.now > self.forward_end:
            return BufferUse(reads, made, autograd.running_node_number())
        for index in reads:
            self.buffers[index].last_read = self.now - 1
        return BufferUse(reads, made, autograd.next_node_number())

    @frames.untraced_with_callees
    def save(self, copy_of: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> "SavedCopy":
        """Autograd gets a copy of what it saves, so that its hold on a buffer can be told from Python's.

        The same log then serves every recompute choice.
        """
        save = Save(self.index_of(tensor), self.now)
        self.saves.append(save)
        with fakes.out_of_rehearsal():
            if tensor.layout != torch.strided:
                return SavedCopy(self, save, tensor.detach())
            copy = copy_of(tensor)
        self._indices[copy.untyped_storage()] = save.buffer
        return SavedCopy(self, save, copy)

    def close(self) -> None:
        """What is alive now lives to the end of the step."""
        self._ends.clear()


class SavedCopy:
    """What autograd holds in place of a saved tensor."""

    def __init__(self, memory: MemoryLog, save: Save, copy: torch.Tensor) -> None:
        self._memory = memory
        self._save = save
        self._copy = copy

    def unpack(self) -> torch.Tensor:
        self._save.used = min(self._save.used, self._memory.now)
        return self._copy

    def __del__(self) -> None:
        self._save.released = min(self._save.released, self._memory.now)
