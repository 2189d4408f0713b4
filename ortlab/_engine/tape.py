"""Each operation of a step, and the buffers that it made, read and saved. A rehearsal or a call's log gives one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from ortlab._step.memory import MemoryPart

from .fallback import Fallback
from .origins import Scope
from .partition.regions import Site
from .recompute.uses import common_module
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


@dataclass(eq=False)
class RehearsedRun:
    """One run of a region on a tape. Its forward and its backward operation share it."""

    site: Site
    scope: Scope
    sizes: tuple[int, ...]
    variant_at: Callable[[tuple[int, ...]], Variant | Fallback]  # the graph that runs at any sizes, or why none does
    modules: tuple[str, ...]  # of each call of its fragment
    are_copied: tuple[bool, ...]  # for each input: ORT reads only contiguous memory
    at: int  # the index of its forward operation
    backward_at: int | None = None

    @property
    def module(self) -> str:
        return common_module(self.modules)


@dataclass(slots=True)
class Operation:
    """An ATen operator that is no mere view, or one pass of an ORT region."""

    name: str
    module: str
    reads: tuple[int, ...]  # buffers
    made: tuple[int, ...]
    flops: int = 0  # 0 unless it is a matrix product, a convolution or attention
    region: RehearsedRun | None = None  # in a rehearsal, the run of a region that it is a pass of
    is_view: bool = False  # of a real step, whose views are listed since a checkpoint keeps what they read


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
    parent: int | None  # an index into the calls
    operations: range
    saves: range


@dataclass(frozen=True, slots=True)
class TapeSizes:
    """All that differs between two tapes of one step at different batches or lengths."""

    nbytes: np.ndarray  # of each buffer
    flops: np.ndarray  # of each operation
    symbols: dict[int, tuple[int, ...]]  # of each run of a region, by the index of its forward operation


@dataclass(eq=False)
class Tape:
    """One step. It holds no tensor, and does not change once it is written."""

    device: torch.device
    dtype: torch.dtype  # of most of its products
    classes: dict[str, str]  # path -> class name, of each module that can be called
    buffers: list[Buffer] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)  # in the order in which they began
    forward_end: int = NEVER  # the first operation of backward
    has_loss: bool = False
    skips_rows: bool = False  # whether a wrapper left out rows, such as padding, in forward
    assumptions: list[tuple[str, str]] = field(default_factory=list)  # a module, and what in it depends on data

    def sizes(self) -> TapeSizes:
        return TapeSizes(
            np.array([math.prod(each.shape) * each.itemsize for each in self.buffers], dtype=float),
            np.array([each.flops for each in self.operations], dtype=float),
            {at: each.region.sizes for at, each in enumerate(self.operations) if each.region and each.region.at == at},
        )
