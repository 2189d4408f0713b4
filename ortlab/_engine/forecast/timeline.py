"""The memory in use at each moment of a step: how long each buffer of a tape lives under a recompute choice.

Operation `i` runs from `i + 0.5` to `i + 1`. What a checkpoint repeats just before it fills the half before that.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np

from ortlab._engine import providers
from ortlab._engine.recompute.checkpoint_solver import Savings
from ortlab._engine.tape import NEVER, ModuleCall, Tape
from ortlab._step.memory import Footprint, MemoryPart, PeakMoment
from ortlab._step.plans import Checkpoints

from .passes import RegionPasses, Stay

_CUDA_GRANULE = 512  # bytes, of which PyTorch's allocator hands out whole multiples
_NEAR_TIE = 0.97  # of the peak
# How a step is run: as it is written, with plain checkpoints around its blocks, or by a wrapper.
Way = Literal["pytorch", "checkpoint", "traced"]


class UpdateCost(NamedTuple):
    """The bytes that the optimizer and DDP need. None depends on the batch."""

    state: int = 0
    scratch: int = 0  # the most that the optimizer's step needs besides
    buckets: int = 0  # DDP's own copy of the gradients
    are_gradients_in_buckets: bool = False  # each is moved there as soon as it is made


@dataclass(slots=True)
class Lifetime:
    """One allocation."""

    start: float
    end: float
    source: int  # where its size is found: a buffer's index or, after those, the values of each region's run
    kind: MemoryPart
    module: str
    in_arena: bool = False


class Lifetimes:
    """Works them out for one choice. They hold at any batch and length at which the same graphs run."""

    def __init__(
        self, savings: Savings, checkpoints: Checkpoints, passes: Mapping[int, RegionPasses], way: Way
    ) -> None:
        tape = self._tape = savings.tape
        self._savings = savings
        self.all: list[Lifetime] = []  # those of the tape's buffers come first
        for at, buffer in enumerate(tape.buffers):
            end = min(buffer.died, len(tape.operations) + 1)
            # Python keeps a local variable until its function returns, and a traced graph does not.
            if way == "traced" and buffer.born >= 0 and buffer.died < tape.forward_end:
                end = min(buffer.died, max(buffer.born, buffer.last_read) + 1)
            module = tape.operations[buffer.born].module if buffer.born >= 0 else ""
            self.all.append(Lifetime(buffer.born + 0.5, end, at, buffer.kind, module))
        self._python_ends = [each.end for each in self.all]
        rebuilt = savings.calls_under(checkpoints)
        dropped = {at for call, _ in rebuilt for at in call.saves}
        if way == "checkpoint":
            for call, _ in rebuilt:
                self._drop_cache(call)
        for at, save in enumerate(tape.saves):
            if at not in dropped:
                self._hold(save.buffer, save.released)
        for call, keeps_products in rebuilt:
            self._rebuild(call, keeps_products)
        first_source = len(tape.buffers)
        for at, each in passes.items():
            self._run_region(at, each, first_source)
            first_source += len(each.forward) + len(each.backward)

    def _hold(self, buffer: int, until: float) -> None:
        lifetime = self.all[buffer]
        lifetime.end = max(lifetime.end, until)
        if lifetime.kind == "scratch":
            lifetime.kind = "activations"

    def _drop_cache(self, call: ModuleCall) -> None:
        """A checkpointed block must not fill a key-value cache, so what nothing outside it reads goes at its end."""
        for at in call.operations:
            for index in self._tape.operations[at].made:
                buffer = self._tape.buffers[index]
                if at < buffer.last_read < call.operations.stop and buffer.died <= self._tape.forward_end:
                    self.all[index].end = min(self.all[index].end, call.operations.stop)

    def _rebuild(self, call: ModuleCall, keeps_products: bool) -> None:
        tape = self._tape
        savings = self._savings
        saves = [tape.saves[at] for at in call.saves]
        released: dict[int, int] = {}
        for save in saves:
            released[save.buffer] = max(released.get(save.buffer, 0), save.released)
        first_use = min(save.used for save in saves)
        last_release = max(released.values())
        kept = savings.products_of(call) if keeps_products else []
        for buffer in savings.inputs_of(call):
            self._hold(buffer, last_release)
        repeated = range(0) if first_use == NEVER else savings.repeated_in(call)  # no gradient may come back through it

        def time_of(at: float) -> float:
            return first_use + 0.5 * (min(at, repeated.stop) - repeated.start) / (len(repeated) + 1)

        for at in call.operations:
            operation = tape.operations[at]
            for buffer in operation.made:
                end = released.get(buffer) or time_of(self._python_ends[buffer])
                if buffer in kept:
                    self._hold(buffer, end if at in repeated else last_release)
                elif at in repeated and not (keeps_products and operation.flops):
                    kind: MemoryPart = "activations" if buffer in released else "scratch"
                    self.all.append(Lifetime(time_of(at), end, buffer, kind, operation.module))

    def _run_region(self, at: int, passes: RegionPasses, first_source: int) -> None:
        tape = self._tape
        halves = passes.halves
        operation = tape.operations[at]
        run = operation.region
        (result, token) = operation.made
        assert run is not None
        inputs = dict(zip(passes.flow.inputs, operation.reads, strict=True))
        visible = inputs | {halves.forward.outputs[0]: result}
        back = run.backward_at
        end_of_stash = self.all[token].end if back is None else back + 1

        def add(stay: Stay, now: int, buffer: int | None, end: float | None = None) -> None:
            assert stay.node is not None
            start = now + 0.5 + stay.start / 2
            module = run.modules[stay.node.place.call]
            in_arena = not stay.node.handover
            if buffer is not None:
                self.all[buffer] = replace(self.all[buffer], start=start, module=module, in_arena=in_arena)
                return
            kind: MemoryPart = "activations" if end or stay.node.place.recomputed else "scratch"
            end = end or now + 0.5 + stay.end / 2
            self.all.append(Lifetime(start, end, first_source + stay.place, kind, module, in_arena))

        for name in itertools.compress(inputs, run.are_copied):
            source = first_source + passes.forward[name].place
            for now in [at, back] if name in halves.backward.inputs and back else [at]:
                self.all.append(Lifetime(now + 0.5, now + 1, source, "scratch", run.module))
        stash = halves.stash if passes.backward else ()
        for name in visible.keys() & stash:
            self._hold(visible[name], end_of_stash)
        for name, stay in passes.forward.items():
            spent = passes.backward.get(name)
            end = end_of_stash if back is None else back + 0.5 + (spent.end / 2 if spent else 0)
            if stay.node:
                add(stay, at, visible.get(name), end if name in stash else None)
        if back is not None:
            gradients = dict(zip(halves.backward.outputs, tape.operations[back].made, strict=False))
            for name, stay in passes.backward.items():
                if stay.node:
                    add(stay, back, gradients.get(name))


class Timeline:
    """The order of allocations under one recompute choice. Any sizes can be put in."""

    def __init__(self, tape: Tape, lifetimes: Sequence[Lifetime], update: UpdateCost) -> None:
        for each in lifetimes:
            if update.are_gradients_in_buckets and each.kind == "gradients":
                each.end = each.start + 1
        last = len(tape.operations) + 0.5  # the optimizer's moment
        self._constants = update.state, update.buckets, update.scratch  # their sources count from the end
        lasting = Lifetime(-0.5, NEVER, -3, "optimizer", ""), Lifetime(-0.5, NEVER, -2, "gradients", "")
        lifetimes = [*lifetimes, *lasting, Lifetime(last, NEVER, -1, "scratch", "")]
        self._granule = _CUDA_GRANULE if tape.device.type == "cuda" else 1
        self._provider = providers.for_device(tape.device)
        starts = [each.start for each in lifetimes]
        self._times = np.unique(starts)
        self._forward_end = int(np.searchsorted(self._times, tape.forward_end))
        # For each allocation: the first moment at which it is there, and the first at which it is gone.
        self._first = np.searchsorted(self._times, starts)
        self._past = np.maximum(self._first, np.searchsorted(self._times, [each.end for each in lifetimes]))
        self._sources = np.array([each.source for each in lifetimes])
        self._in_arena = np.array([each.in_arena for each in lifetimes])
        self._kinds = np.array([each.kind for each in lifetimes])
        self._modules = [each.module for each in lifetimes]
        self._running = dict(zip(self._first.tolist(), self._modules, strict=True))

    def _events(self, chosen: np.ndarray) -> list[int]:
        """Of these allocations, as a provider takes them. At one moment, what is freed comes before what is made."""
        indices = np.flatnonzero(chosen & (self._first < self._past))
        order = np.argsort(np.concatenate([self._past[indices], self._first[indices]]), kind="stable")
        return np.concatenate([~indices, indices])[order].tolist()

    def _allocated(self, nbytes: np.ndarray) -> np.ndarray:
        return np.ceil(np.append(nbytes, self._constants)[self._sources] / self._granule) * self._granule

    def _alive(self, sizes: np.ndarray) -> np.ndarray:
        """The sum, at each moment, of those that are there."""
        count = len(self._times) + 1
        return (np.bincount(self._first, sizes, count) - np.bincount(self._past, sizes, count)).cumsum()[:-1]

    def in_use(self, nbytes: np.ndarray) -> np.ndarray:
        """ORT's arena keeps what it has freed, so in a running loop it always holds the most that it ever does."""
        sizes = self._allocated(nbytes)
        arena = self._provider.arena_bytes(self._events(self._in_arena), sizes.tolist())
        return self._alive(sizes * ~self._in_arena) + arena

    def malloc_gaps(self, nbytes: np.ndarray, unused_heap: int) -> int:
        sizes = self._allocated(nbytes).astype(int)
        events = self._events(~self._in_arena & (self._first > 0) & (sizes > 0))
        in_forward = self._first < self._forward_end
        return self._provider.malloc_gaps(events, sizes.tolist(), in_forward.tolist(), unused_heap)

    def between_steps(self, nbytes: np.ndarray) -> float:
        return self._allocated(nbytes)[np.isin(self._kinds, ["weights", "optimizer"])].sum()

    def footprint(self, nbytes: np.ndarray) -> Footprint:
        sizes = self._allocated(nbytes)
        used = self.in_use(nbytes)
        parts = {kind: self._alive(sizes * (self._kinds == kind)) for kind in get_args(MemoryPart)}
        # Where the arena's own peak sets the total, many moments tie. The fullest is the one to name.
        at = int(np.where(used >= _NEAR_TIE * used.max(), sum(parts.values()), 0).argmax())
        at_peak = {kind: round(part[at]) for kind, part in parts.items()}
        at_peak["scratch"] += round(used.max()) - sum(at_peak.values())
        holders: Counter[str] = Counter()
        is_passing = np.isin(self._kinds, ["activations", "scratch"]) & (self._sources >= 0)
        for index in np.flatnonzero((self._first <= at) & (at < self._past) & is_passing):
            holders[self._modules[index]] += round(sizes[index])
        moment: PeakMoment = "forward" if at < self._forward_end else "backward"
        if at == len(used) - 1:
            moment = "update"
        return Footprint(
            parts=at_peak,
            moment=moment,
            module=self._running.get(at, ""),
            holders=dict(holders.most_common()),
            course={kind: part.tolist() for kind, part in parts.items()},
            peak_at=at,
            forward_end=self._forward_end,
            accumulating=round((used - parts["gradients"]).max() + parts["gradients"][-1]),
        )
