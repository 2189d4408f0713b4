"""Adds up lifetimes to the memory in use at each moment of a step."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

import numpy as np

from ortlab._engine import providers
from ortlab._engine.tape import Tape
from ortlab._step.memory import Footprint, MemoryPart, PeakMoment

from .lifetimes import Lifetime
from .optimizers import OptimizerCost

_KINDS: tuple[MemoryPart, ...] = get_args(MemoryPart)
_NEAR_TIE = 0.97  # of the peak


class Timeline:
    """The order of allocations under one recompute choice. Any sizes can be put in."""

    def __init__(self, tape: Tape, lifetimes: Sequence[Lifetime], optimizer: OptimizerCost) -> None:
        self._optimizer, self._forward_end = optimizer, tape.forward_end
        self._provider = providers.for_device(tape.device)
        starts, ends, sources, kinds, self._modules, in_arena = zip(*lifetimes, strict=True)
        self._times = np.unique([*starts, len(tape.operations) + 0.5])  # the last is the optimizer's
        # For each allocation: the first moment at which it is there, and the first at which it is gone.
        self._first = np.searchsorted(self._times, starts)
        self._past = np.maximum(self._first, np.searchsorted(self._times, ends))
        self._sources, self._in_arena = np.array(sources), np.array(in_arena)
        self._kinds = np.array([_KINDS.index(kind) for kind in kinds])
        self._arena_buffers = np.flatnonzero(self._in_arena & (self._first < self._past))
        self._arena_events = _events(self._first[self._arena_buffers], self._past[self._arena_buffers])
        self._running = dict(zip(self._first.tolist(), self._modules, strict=True))

    def _alive(self, sizes: np.ndarray) -> np.ndarray:
        """The sum, at each moment, of those that are there."""
        count = len(self._times) + 1
        return (np.bincount(self._first, sizes, count) - np.bincount(self._past, sizes, count)).cumsum()[:-1]

    def _in_use(self, nbytes: np.ndarray) -> np.ndarray:
        """ORT's arena keeps what it has freed, so in a running loop it always holds the most that it ever does."""
        sizes = nbytes[self._sources]
        arena = self._provider.arena_bytes(self._arena_events, sizes[self._arena_buffers].tolist())
        used = self._alive(sizes * ~self._in_arena) + arena + self._optimizer.state
        used[-1] += self._optimizer.scratch
        return used

    def peak(self, nbytes: np.ndarray) -> int:
        return round(self._in_use(nbytes).max())

    def footprint(self, nbytes: np.ndarray) -> Footprint:
        sizes, used = nbytes[self._sources], self._in_use(nbytes)
        parts = {kind: self._alive(sizes * (self._kinds == at)) for at, kind in enumerate(_KINDS)}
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
        gradients = parts["gradients"]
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
