"""The memory in use at each moment of a step: how long each buffer of a tape lives under a recompute choice.

Operation `i` runs from `i + 0.5` to `i + 1`. What a checkpoint repeats just before it fills the half before that.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from ortlab._engine import providers
from ortlab._engine.memory_log import NEVER, ModuleCall
from ortlab._engine.recompute.checkpoint_solver import Savings
from ortlab._engine.tape import Tape
from ortlab._step.memory import Footprint, MemoryPart, PeakMoment
from ortlab._step.plans import Checkpoints

from .passes import RegionPasses, Stay

_KINDS: tuple[MemoryPart, ...] = get_args(MemoryPart)
_CUDA_GRANULE = 512  # bytes, of which PyTorch's allocator hands out whole multiples
_NEAR_TIE = 0.97  # of the peak
# How a step is run: as it is written, with plain checkpoints around its blocks, or by a wrapper.
Way = Literal["pytorch", "checkpoint", "traced"]


class OptimizerCost(NamedTuple):
    """In bytes. Neither depends on the batch."""

    state: int = 0
    scratch: int = 0  # the most that a step needs besides


class Buckets(NamedTuple):
    """DDP's own copy of the gradients."""

    nbytes: int = 0
    hold_gradients: bool = False  # each gradient is moved into its bucket as soon as it is made


NO_BUCKETS = Buckets()


class Lifetime(NamedTuple):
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
        self._others = list[Lifetime]()
        self._starts = [each.born + 0.5 for each in tape.buffers]
        self._python_ends = [float(min(each.died, len(tape.operations) + 1)) for each in tape.buffers]
        if way == "traced":
            self._free_after_last_use()
        self._ends = list(self._python_ends)
        self._kinds = [each.kind for each in tape.buffers]
        self._modules = [tape.operations[each.born].module if each.born >= 0 else "" for each in tape.buffers]
        self._in_arena: set[int] = set()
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

    def all(self) -> list[Lifetime]:
        columns = zip(self._starts, self._ends, self._kinds, self._modules, strict=True)
        own = (
            Lifetime(start, end, at, kind, module, at in self._in_arena)
            for at, (start, end, kind, module) in enumerate(columns)
        )
        return [*own, *self._others]

    def _hold(self, buffer: int, until: float) -> None:
        self._ends[buffer] = max(self._ends[buffer], until)
        if self._kinds[buffer] == "scratch":
            self._kinds[buffer] = "activations"

    def _free_after_last_use(self) -> None:
        """Python keeps a local variable until its function returns, and a traced graph does not."""
        for at, buffer in enumerate(self._tape.buffers):
            if buffer.born >= 0 and buffer.died < self._tape.forward_end:
                self._python_ends[at] = min(buffer.died, max(buffer.born, buffer.last_read) + 1)

    def _drop_cache(self, call: ModuleCall) -> None:
        """A checkpointed block must not fill a key-value cache, so what nothing outside it reads goes at its end."""
        for at in call.operations:
            for index in self._tape.operations[at].made:
                buffer = self._tape.buffers[index]
                if at < buffer.last_read < call.operations.stop and buffer.died <= self._tape.forward_end:
                    self._ends[index] = min(self._ends[index], call.operations.stop)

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
        if first_use == NEVER:  # no gradient comes back through it
            for buffer in kept:
                self._hold(buffer, last_release)
            return
        repeated = savings.repeated_in(call)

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
                    self._others.append(Lifetime(time_of(at), end, buffer, kind, operation.module))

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
        end_of_stash = self._ends[token] if back is None else back + 1

        def add(stay: Stay, now: int, buffer: int | None, end: float | None = None) -> None:
            assert stay.node is not None
            start = now + 0.5 + stay.start / 2
            module = run.modules[stay.node.place.call]
            if buffer is not None:
                self._starts[buffer] = start
                self._modules[buffer] = module
                if not stay.node.handover:
                    self._in_arena.add(buffer)
                return
            kind: MemoryPart = "activations" if end or stay.node.place.recomputed else "scratch"
            end = end or now + 0.5 + stay.end / 2
            self._others.append(Lifetime(start, end, first_source + stay.place, kind, module, not stay.node.handover))

        for name in itertools.compress(inputs, run.are_copied):
            reading = [at, back] if name in halves.backward.inputs and back else [at]
            self._others += [
                Lifetime(now + 0.5, now + 1, first_source + passes.forward[name].place, "scratch", run.module)
                for now in reading
            ]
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

    def __init__(self, tape: Tape, lifetimes: Sequence[Lifetime], optimizer: OptimizerCost, buckets: Buckets) -> None:
        if buckets.hold_gradients:
            lifetimes = [each._replace(end=each.start + 1) if each.kind == "gradients" else each for each in lifetimes]
        self._buckets = buckets.nbytes
        self._optimizer = optimizer
        self._forward_end = tape.forward_end
        self._granule = _CUDA_GRANULE if tape.device.type == "cuda" else 1
        self._provider = providers.for_device(tape.device)
        starts, ends, sources, kinds, self._modules, in_arena = zip(*lifetimes, strict=True)
        self._times = np.unique([*starts, len(tape.operations) + 0.5])  # the last is the optimizer's
        # For each allocation: the first moment at which it is there, and the first at which it is gone.
        self._first = np.searchsorted(self._times, starts)
        self._past = np.maximum(self._first, np.searchsorted(self._times, ends))
        self._sources = np.array(sources)
        self._in_arena = np.array(in_arena)
        self._kinds = np.array([_KINDS.index(kind) for kind in kinds])
        self._arena_buffers = np.flatnonzero(self._in_arena & (self._first < self._past))
        self._arena_events = _events(self._first[self._arena_buffers], self._past[self._arena_buffers])
        self._running = dict(zip(self._first.tolist(), self._modules, strict=True))

    def _allocated(self, nbytes: np.ndarray) -> np.ndarray:
        return np.ceil(nbytes[self._sources] / self._granule) * self._granule

    def _alive(self, sizes: np.ndarray) -> np.ndarray:
        """The sum, at each moment, of those that are there."""
        count = len(self._times) + 1
        return (np.bincount(self._first, sizes, count) - np.bincount(self._past, sizes, count)).cumsum()[:-1]

    def _in_use(self, nbytes: np.ndarray) -> np.ndarray:
        """ORT's arena keeps what it has freed, so in a running loop it always holds the most that it ever does."""
        sizes = self._allocated(nbytes)
        arena = self._provider.arena_bytes(self._arena_events, sizes[self._arena_buffers].tolist())
        used = self._alive(sizes * ~self._in_arena) + arena + self._optimizer.state + self._buckets
        used[-1] += self._optimizer.scratch
        return used

    def between_steps(self, nbytes: np.ndarray) -> float:
        return self._allocated(nbytes)[self._kinds == _KINDS.index("weights")].sum() + self._optimizer.state

    def peak(self, nbytes: np.ndarray) -> int:
        return round(self._in_use(nbytes).max())

    def footprint(self, nbytes: np.ndarray) -> Footprint:
        sizes = self._allocated(nbytes)
        used = self._in_use(nbytes)
        parts = {kind: self._alive(sizes * (self._kinds == at)) for at, kind in enumerate(_KINDS)}
        gradients = parts["gradients"].copy()
        parts["gradients"] += self._buckets
        parts["optimizer"] += self._optimizer.state
        parts["scratch"][-1] += self._optimizer.scratch
        # Where the arena's own peak sets the total, many moments tie. The fullest is the one to name.
        at = int(np.where(used >= _NEAR_TIE * used.max(), sum(parts.values()), 0).argmax())
        at_peak = {kind: round(part[at]) for kind, part in parts.items()}
        at_peak["scratch"] += round(used.max()) - sum(at_peak.values())
        holders: Counter[str] = Counter()
        is_passing = np.isin(self._kinds, [_KINDS.index("activations"), _KINDS.index("scratch")])
        for index in np.flatnonzero((self._first <= at) & (at < self._past) & is_passing):
            holders[self._modules[index]] += round(sizes[index])
        forward_end = int(np.searchsorted(self._times, self._forward_end))
        moment: PeakMoment = "forward" if at < forward_end else "backward"
        if at == len(used) - 1:
            moment = "update"
        return Footprint(
            parts=at_peak,
            moment=moment,
            module=self._running.get(at, ""),
            holders=dict(holders.most_common()),
            course={kind: part.tolist() for kind, part in parts.items()},
            peak_at=at,
            forward_end=forward_end,
            accumulating=round((used - gradients).max() + gradients[-1]),
        )


def _events(first: np.ndarray, past: np.ndarray) -> list[int]:
    """In the form that `arena_bytes` takes. At one moment, what is freed comes before what is allocated."""
    indices = np.arange(len(first))
    order = np.argsort(np.concatenate([past, first]), kind="stable")
    return np.concatenate([~indices, indices])[order].tolist()
