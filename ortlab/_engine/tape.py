"""A log as the solvers and the forecast read it: a row of operations, with the buffers that each made and read."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from ortlab._base.flops import is_heavy
from ortlab._step.blocks import common_module

from .call_log import CallLog, EagerCall
from .fallback import Fallback
from .memory_log import NEVER, Buffer, BufferUse, ModuleCall, Save
from .origins import Scope
from .partition.regions import Site
from .run.variant import Variant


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
class RegionPass(EagerCall):
    """The event of a rehearsal's log that stands for the forward or backward pass of a region."""

    run: RehearsedRun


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


def tape_of(call_log: CallLog, classes: Mapping[str, str], dtype: torch.dtype) -> Tape:
    """Of a log that followed memory. `dtype` serves if it has no product."""
    memory = call_log.memory
    assert memory is not None
    events = [(each, use) for each in call_log.events if isinstance(each, EagerCall) and (use := each.log.buffers)]
    forward_nodes = [use.node or 0 for _, use in events[: memory.forward_end]]
    operations: list[Operation] = []
    work = Counter[torch.dtype]()
    for at, (event, use) in enumerate(events):
        run = event.run if isinstance(event, RegionPass) else None
        flops = event.log.flops if is_heavy(event.name) else 0
        operations.append(Operation(event.name, event.module, use.reads, use.made, flops, run))
        if flops:
            work[getattr(torch, event.log.shapes[0].dtype)] += flops
        if at >= memory.forward_end and use.node is not None and not run:
            maker = bisect.bisect_right(forward_nodes, use.node)  # the operation that made the running node
            operations[-1].module = operations[maker].module if maker < len(forward_nodes) else ""
    _accumulate_in_place(memory.buffers, [use for _, use in events], memory.forward_end)
    dtype = max(work, key=work.__getitem__, default=dtype)
    parts = memory.buffers, operations, memory.saves, memory.calls
    return Tape(memory.device, dtype, dict(classes), *parts, memory.forward_end)


def _accumulate_in_place(buffers: list[Buffer], uses: list[BufferUse], forward_end: int) -> None:
    """Autograd adds to an earlier node's gradient in place if nothing else holds it, but not under a recorder."""
    for at in reversed(range(forward_end, len(uses))):
        if uses[at].may_accumulate:
            old, new = buffers[uses[at].reads[0]], buffers[uses[at].made[0]]
            if old.born >= forward_end and uses[old.born].node not in (None, uses[at].node) and old.died == at + 1:
                old.died = new.died
                old.kind = new.kind
                new.itemsize = 0
