"""A fragment built for one set of trainable inputs, and what follows from the sizes of a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .._gradient.derive import derive
from .._ir.dims import Bindings, evaluate, numel
from .._ir.fragment import Fragment, Slot, substitute
from .._lower.lowering import index_ranges
from .._model.units import format_seconds
from .._recompute.stash import Dataflow, Rebuilt
from .._recompute.uses import NOTHING
from .replay import plan_replay

if TYPE_CHECKING:
    from .runner import Runner

MAX_SIZES = 256
_CLEARLY_QUICKER = 0.9
_ONE_THREAD_BELOW = 1 << 15  # elements; waking a second thread would take longer than the work


@dataclass(frozen=True, slots=True)
class Sized:
    """What follows from the sizes of one call."""

    bindings: Bindings
    table: torch.Tensor
    result_shape: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    ranges: tuple[tuple[int, int, int, int | None], ...]  # input, low, high, ignored
    has_empty: bool

    def holds_indices(self, inputs: Sequence[torch.Tensor]) -> bool:
        for at, low, high, ignored in self.ranges:
            indices = inputs[at].numpy().ravel()
            # The extremes are found without NumPy's reductions, which cost more than a small model's layer.
            if indices[indices.argmin()] < low or indices[indices.argmax()] >= high:
                outside = indices[(indices < low) | (indices >= high)]
                if ignored is None or (outside != ignored).any():
                    return False
        return True


@dataclass(frozen=True, slots=True)
class Timing:
    ort: float
    pytorch: float

    @property
    def favours_pytorch(self) -> bool:
        return self.pytorch < _CLEARLY_QUICKER * self.ort

    def __str__(self) -> str:
        return f"fast=True measured {format_seconds(self.pytorch)} in PyTorch against {format_seconds(self.ort)} in ORT"


@dataclass(frozen=True, slots=True)
class _Operand:
    slot: int
    shape: tuple
    dtype: torch.dtype


class Variant:
    def __init__(self, fragment: Fragment, resident: tuple[bool, ...], wanted: tuple[int, ...], source: str) -> None:
        self.fragment, self.resident, self.wanted = fragment, resident, wanted
        self.joint = derive(fragment, wanted, source)
        self.flow = Dataflow(self.joint)
        replay = plan_replay(fragment, self.flow, self.flow.walk(NOTHING)[0], resident)
        self.flow.pinned = [self.flow.inputs[at] for at in replay.kept]
        self.runners: dict[tuple[Rebuilt, int, bool], Runner] = {}
        self.is_checked = False
        self.timing: Timing | None = None  # measured with fast=True
        sizes = [numel(meta.shape) for meta in fragment.metas]
        self._is_small = all(isinstance(size, int) and size < _ONE_THREAD_BELOW for size in sizes)
        self._sized: dict[tuple[int, ...], Sized] = {}
        operands = [_Operand(slot, meta.shape, meta.dtype) for slot, meta in enumerate(fragment.metas)]
        self._ranges = [
            each
            for call in fragment.calls
            for each in index_ranges(call.target, substitute(call.args, Slot, lambda slot: operands[slot.index]))
        ]

    @property
    def threads(self) -> int:
        return 1 if self._is_small else torch.get_num_threads()

    def sized(self, sizes: tuple[int, ...]) -> Sized:
        found = self._sized.get(sizes)
        if found is None:
            if len(self._sized) >= MAX_SIZES:
                self._sized.clear()
            found = self._sized[sizes] = self._evaluate(self.fragment.bind(sizes))
        return found

    def _evaluate(self, bindings: Bindings) -> Sized:
        graph, fragment = self.joint.graph, self.fragment
        dims = {dim for meta in fragment.metas for dim in meta.shape}
        values = {dim: evaluate(dim, bindings) for dim in dims}
        shapes = [tuple(values[dim] for dim in meta.shape) for meta in (*fragment.inputs, fragment.metas[-1])]
        table = torch.tensor([evaluate(dim, bindings) for dim in graph.size_table], dtype=torch.int64, device="cpu")
        ranges = [
            (each.index.slot, evaluate(each.low, bindings), evaluate(each.high, bindings), each.ignored)
            for each in self._ranges
        ]
        return Sized(
            bindings, table, shapes[-1], tuple(shapes[:-1]), tuple(ranges), min(values.values(), default=1) < 1
        )
