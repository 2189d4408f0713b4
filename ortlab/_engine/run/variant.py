"""A fragment built for one set of trainable inputs, and what follows from the sizes of a call."""

import functools
import math
import threading
from collections.abc import Sequence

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
from ortlab._ir.dims import Bindings, evaluate, is_static, numel
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Graph
from ortlab._ir.regime import Regime

from .double_backward import Replay
from .tuning import Timing

MAX_SIZES = 256
MAX_RUNNERS = 8  # for one variant: recompute choices and thread counts
NO_MEMORY = Fallback(Cause.UNSUPPORTED, "one of its tensors has no memory that ORT can read")


class Sized:
    """What follows for a variant from the sizes of one call."""

    def __init__(self, variant: "Variant", sizes: tuple[int, ...]) -> None:
        self.bindings = variant.fragment.bind(sizes)
        self.value_of = value_of = functools.cache(functools.partial(evaluate, bindings=self.bindings))
        metas = variant.fragment.metas
        shapes = [tuple(map(value_of, meta.shape)) for meta in metas]
        self.input_shapes = shapes[: len(variant.fragment.inputs)]
        self.result_shape = shapes[-1]
        changing = (shape for shape, meta in zip(shapes, metas, strict=True) if not is_static(meta.shape))
        self.elements = max(1, sum(map(math.prod, changing)))  # of its values whose sizes are symbolic
        self.fallback = None  # if ORT cannot run at these sizes
        if any(size < 1 for shape in shapes for size in shape):
            self.fallback = NO_MEMORY
        elif (largest := max(map(value_of, variant.counts), default=0)) > variant.provider.most_elements:
            reason = f"one of its tensors has {largest:,} elements, more than ORT's kernels can index"
            self.fallback = Fallback(Cause.UNSUPPORTED, reason)
        self._ranges = [
            (each.index.slot, value_of(each.low), value_of(each.high), each.ignored) for _, each in variant.ranges
        ]
        self._size_table = variant.joint.graph.size_table
        self._table: tuple[int, torch.Tensor] | None = None

    @property
    def table(self) -> torch.Tensor:
        """The value of each entry of the graph's size table, to which a new runner may add."""
        if self._table is None or self._table[0] < len(self._size_table):
            values = list(map(self.value_of, self._size_table))
            self._table = len(values), torch.from_numpy(np.array(values, np.int64))
        return self._table[1]

    def holds_indices(self, inputs: Sequence[torch.Tensor]) -> bool:
        for at, low, high, ignored in self._ranges:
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
        self.source = source
        self.joint = Joint(fragment, wanted, source, regime)
        self.conditions = regime.conditions  # under which it is the right graph
        self.flow = Dataflow(self.joint)
        replay = Replay(fragment, self.flow, list(map(self.flow.stored, self.flow.walk(NOTHING)[0])), resident)
        self.flow.pinned = [self.flow.inputs[at] for at in replay.kept]
        self._skippings = LRUCache[Rebuilt, Skipping | None](MAX_RUNNERS)
        self._building = threading.Lock()
        self.timing: Timing | None = None  # measured with fast=True
        sizes = [numel(meta.shape) for meta in fragment.metas]
        self._is_small = all(isinstance(size, int) and size < self.provider.one_thread_below for size in sizes)
        names = (name for node in self.joint.graph.nodes for name in (*node.inputs, *node.outputs) if name)
        self.counts = {numel(self.joint.graph.types[name].shape) for name in names}  # of the elements of its values
        self._sized = FIFOCache[tuple[int, ...], Sized](MAX_SIZES)
        self.ranges = list(index_checks(fragment))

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

    def as_run(self, graph: Graph, bindings: Bindings, live_rows: Bindings) -> Graph:
        """One of its passes as sessions run it. The sizes only guide."""
        with self._building:
            return self.provider.prepare(graph, bindings, live_rows, self.threads)

    def all_in_ort(self, bindings: Bindings) -> "Variant":
        regime = Regime(self.provider, bindings, is_strict=True)
        return Variant(self.fragment, self.resident, self.wanted, self.source, regime)

    def sized(self, sizes: tuple[int, ...]) -> Sized:
        found = self._sized.get(sizes)
        if found is None:
            found = self._sized[sizes] = Sized(self, sizes)
        return found
