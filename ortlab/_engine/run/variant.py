"""A fragment built for one set of trainable inputs, and what follows from the sizes of a call."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from cachetools import FIFOCache, LRUCache

from ortlab._base.errors import report_own_fault
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.gradient.joint import Joint
from ortlab._engine.lower.lowering import index_checks
from ortlab._engine.providers.base import Provider
from ortlab._engine.recompute.stash import Dataflow, Halves, Rebuilt
from ortlab._engine.recompute.uses import NOTHING
from ortlab._engine.rows.backward import Skipping, skipping_rows
from ortlab._ir.dims import Bindings, Dim, evaluate, is_static, numel
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Graph
from ortlab._ir.regime import Regime

from .double_backward import plan_replay
from .tuning import Timing

MAX_SIZES = 256
MAX_RUNNERS = 8  # for one variant: recompute choices and thread counts
NO_MEMORY = Fallback(Cause.UNSUPPORTED, "one of its tensors has no memory that ORT can read")


@dataclass(slots=True)
class Sized:
    """What follows from the sizes of one call."""

    bindings: Bindings
    size_table: list[Dim]
    result_shape: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    ranges: tuple[tuple[int, int, int, int | None], ...]  # input, low, high, ignored
    elements: int  # of its values whose sizes are symbolic; at least 1
    fallback: Fallback | None  # if ORT cannot run at these sizes
    _values: dict[Dim, int] = field(default_factory=dict)
    _table: tuple[int, torch.Tensor] | None = None

    def value_of(self, dim: Dim) -> int:
        if dim not in self._values:
            self._values[dim] = evaluate(dim, self.bindings)
        return self._values[dim]

    @property
    def table(self) -> torch.Tensor:
        """The value of each entry of the graph's size table, to which a new runner may add."""
        if self._table is None or self._table[0] < len(self.size_table):
            values = list(map(self.value_of, self.size_table))
            self._table = len(values), torch.from_numpy(np.array(values, np.int64))
        return self._table[1]

    def holds_indices(self, inputs: Sequence[torch.Tensor]) -> bool:
        for at, low, high, ignored in self.ranges:
            indices = inputs[at].numpy().ravel()
            # The extremes are found without NumPy's reductions, which cost more than a small model's layer.
            if indices[indices.argmin()] < low or indices[indices.argmax()] >= high:
                outside = indices[(indices < low) | (indices >= high)]
                if ignored is None or (outside != ignored).any():
                    return False
        return True


class Variant:
    """The joint graph of a fragment for one set of trainable inputs and one regime of sizes. Its region keeps it."""

    def __init__(
        self, fragment: Fragment, resident: tuple[bool, ...], wanted: tuple[int, ...], source: str, regime: Regime
    ) -> None:
        assert isinstance(regime.provider, Provider)
        self.provider = regime.provider
        self.fragment = fragment
        self.resident = resident
        self.wanted = wanted
        self._source = source
        self.joint = Joint(fragment, wanted, source, regime)
        self.flow = Dataflow(self.joint)
        replay = plan_replay(fragment, self.flow, list(map(self.flow.stored, self.flow.walk(NOTHING)[0])), resident)
        self.flow.pinned = [self.flow.inputs[at] for at in replay.kept]
        self._skippings = LRUCache[Rebuilt, Skipping | None](MAX_RUNNERS)
        self._building = threading.Lock()
        self.timing: Timing | None = None  # measured with fast=True
        sizes = [numel(meta.shape) for meta in fragment.metas]
        self._is_small = all(isinstance(size, int) and size < self.provider.one_thread_below for size in sizes)
        graph = self.joint.graph
        self._counts = {
            numel(graph.types[name].shape) for node in graph.nodes for name in (*node.inputs, *node.outputs) if name
        }
        self._sized = FIFOCache[tuple[int, ...], Sized](MAX_SIZES)
        self._ranges = [each for _, each in index_checks(fragment)]

    @property
    def threads(self) -> int:
        return 1 if self._is_small else torch.get_num_threads()

    def skipping(self, halves: Halves) -> Skipping | None:
        """The backward graph of these halves that skips rows. It is kept, so that a profile has the same nodes."""
        with self._building:
            if halves.rebuilt not in self._skippings:
                self._skippings[halves.rebuilt] = None
                try:
                    self._skippings[halves.rebuilt] = skipping_rows(self.joint.builder, halves.backward)
                except Exception as error:  # the pass over all rows gives the same gradients
                    report_own_fault(error, "looking for rows to skip in backward")
            return self._skippings[halves.rebuilt]

    def releasable(self, halves: Halves) -> list[str]:
        """The part of the stash that nothing outside the region holds."""
        shared = {*self.flow.inputs, halves.forward.outputs[0]}
        return [name for name in halves.backward.inputs[:-1] if name not in shared]

    def as_run(self, graph: Graph, bindings: Bindings, live_rows: Bindings) -> Graph:
        """One of its passes as sessions run it. The sizes only guide."""
        with self._building:
            return self.provider.prepare(self.joint.builder, graph, bindings, live_rows, self.threads)

    def all_in_ort(self, bindings: Bindings) -> "Variant":
        regime = Regime(self.provider, bindings, is_strict=True)
        return Variant(self.fragment, self.resident, self.wanted, self._source, regime)

    def sized(self, sizes: tuple[int, ...]) -> Sized:
        found = self._sized.get(sizes)
        if found is None:
            found = self._sized[sizes] = self._evaluate(self.fragment.bind(sizes))
        return found

    def _evaluate(self, bindings: Bindings) -> Sized:
        fragment = self.fragment
        dims = {dim for meta in fragment.metas for dim in meta.shape}
        values = {dim: evaluate(dim, bindings) for dim in dims}
        shapes = [tuple(values[dim] for dim in meta.shape) for meta in (*fragment.inputs, fragment.metas[-1])]
        ranges = [
            (each.index.slot, evaluate(each.low, bindings), evaluate(each.high, bindings), each.ignored)
            for each in self._ranges
        ]
        largest = max((evaluate(count, bindings) for count in self._counts), default=0)
        fallback = None
        if min(values.values(), default=1) < 1:
            fallback = NO_MEMORY
        elif largest > self.provider.most_elements:
            reason = f"one of its tensors has {largest:,} elements, more than ORT's kernels can index"
            fallback = Fallback(Cause.UNSUPPORTED, reason)
        changing = (meta.shape for meta in fragment.metas if not is_static(meta.shape))
        elements = max(1, sum(math.prod(values[dim] for dim in shape) for shape in changing))
        size_table = self.joint.graph.size_table
        return Sized(bindings, size_table, shapes[-1], tuple(shapes[:-1]), tuple(ranges), elements, fallback)
