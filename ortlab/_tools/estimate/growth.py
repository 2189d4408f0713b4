"""Makes the sizes on a tape symbolic, from two more rehearsals: one at another batch and one at another length.

Each axis of each buffer is followed by itself. It is either a power of the size that changed, or a straight line in it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ortlab._engine.tape import Operation, Tape, TapeSizes

_MOST_AXES = 8
_LOOP = 0.25  # of a change of size; operations that multiply by more than this are in a loop over it


class Probe(NamedTuple):
    """A rehearsal in which one size differs from that of the base."""

    tape: Tape
    base_size: int
    size: int


class _Trend:
    """How each of many numbers changes with one size."""

    def __init__(self, before: np.ndarray, after: np.ndarray, probe: Probe) -> None:
        self._base_size = probe.base_size
        ratios = np.divide(after, before, out=np.ones_like(before), where=before > 0)
        step = probe.size / probe.base_size
        self._squares = np.isclose(ratios, step**2, rtol=1e-9)
        self._slopes = (ratios - 1) / (step - 1)

    def factors(self, size: int) -> np.ndarray:
        step = size / self._base_size
        return np.where(self._squares, step**2, np.maximum(1 + self._slopes * (step - 1), 0))


class Growth:
    """The sizes of one tape as functions of batch and length."""

    def __init__(self, tape: Tape, probes: Sequence[Probe | None]) -> None:
        """There is a probe for the batch and one for the length, or None where that cannot change."""
        self.tape = tape
        self.has_loop = False  # whether the number of operations grows, as in a Python loop over the length
        self._runs = {at: len(symbols) for at, symbols in tape.sizes().symbols.items()}
        self._itemsizes = np.array([each.itemsize for each in tape.buffers], dtype=float)
        self._base = _numbers(tape, tape, 1)
        self._probes = probes
        self._trends = [probe and self._trend(probe) for probe in probes]

    def _trend(self, probe: Probe) -> _Trend:
        step = probe.size / probe.base_size
        count = len(self.tape.buffers)
        after = _numbers(self.tape, probe.tape, step)
        self.has_loop |= bool((after[: count * _MOST_AXES].reshape(count, -1)[:, 0] != 1).any())
        return _Trend(self._base, after, probe)

    def operations(self, batch: int, length: int) -> float:
        """How many a step of these sizes has."""
        count = estimate = float(len(self.tape.operations))
        for probe, size in zip(self._probes, (batch, length), strict=True):
            if probe:
                estimate *= _Trend(np.array([count]), np.array([len(probe.tape.operations)]), probe).factors(size)[0]
        return estimate

    def sizes(self, batch: int, length: int) -> TapeSizes:
        numbers = self._base
        for trend, size in zip(self._trends, (batch, length), strict=True):
            numbers = numbers * trend.factors(size) if trend else numbers
        ends = np.cumsum([len(self.tape.buffers) * _MOST_AXES, len(self.tape.operations), *self._runs.values()])
        axes, flops, *symbols = np.split(numbers, ends[:-1])
        rounded = (tuple(max(1, round(size)) for size in each) for each in symbols)
        nbytes = axes.reshape(-1, _MOST_AXES).prod(1) * self._itemsizes
        return TapeSizes(nbytes, flops, dict(zip(self._runs, rounded, strict=True)))


def _kinds(tape: Tape) -> list[Hashable]:
    """The weights that an operation reads tell the products of a recurrent layer's loop from those before it."""
    given = itertools.takewhile(lambda each: each.born < 0 and each.kind == "weights", tape.buffers)
    weights = set(range(len(list(given))))
    return [
        (each.module, each.name, at < tape.forward_end, frozenset(each.reads) & weights)
        for at, each in enumerate(tape.operations)
    ]


def _numbered(kinds: Sequence[Hashable]) -> list[Hashable]:
    """Each with how many of its kind came before it."""
    seen = Counter[Hashable]()
    keys = list[Hashable]()
    for kind in kinds:
        keys.append((kind, seen[kind]))
        seen[kind] += 1
    return keys


def _numbers(base: Tape, other: Tape, step: float) -> np.ndarray:
    """The other tape's sizes, in the order of the base's: the axes of each buffer, FLOPs, and the regions' symbols."""
    kinds, other_kinds = _kinds(base), _kinds(other)
    places = {key: at for at, key in enumerate(_numbered(other_kinds))}
    matches = [other.operations[places[key]] if key in places else None for key in _numbered(kinds)]
    repeats = _repeats(kinds, other_kinds, step)
    axes = np.ones((len(base.buffers), _MOST_AXES))
    for at, (buffer, shape) in enumerate(zip(base.buffers, _shapes(base, other, matches), strict=True)):
        # A buffer's first number is no axis: it says how many times as often the other tape makes such a buffer.
        axes[at, 0] = repeats[buffer.born] if 0 <= buffer.born < base.forward_end else 1
        if len(shape) >= _MOST_AXES:
            shape = *shape[: _MOST_AXES - 2], math.prod(shape[_MOST_AXES - 2 :])
        axes[at, 1 : 1 + len(shape)] = shape
    flops = []
    symbols = list[int]()
    for at, (operation, match) in enumerate(zip(base.operations, matches, strict=True)):
        flops.append((match or operation).flops * repeats[at])
        if (run := operation.region) and run.at == at:
            other_run = match.region if match else None
            symbols += other_run.sizes if other_run and len(other_run.sizes) == len(run.sizes) else run.sizes
    return np.concatenate([axes.ravel(), flops, symbols])


def _repeats(kinds: Sequence[Hashable], other_kinds: Sequence[Hashable], step: float) -> list[float]:
    """For each operation in a loop over the size that changed, how many times as often it runs; 1 for any other."""
    counts, other_counts = Counter(kinds), Counter(other_kinds)
    ratios = (other_counts[kind] / counts[kind] for kind in kinds)
    return [ratio if step != 1 and (ratio - 1) / (step - 1) > _LOOP else 1 for ratio in ratios]


def _shapes(base: Tape, other: Tape, matches: Sequence[Operation | None]) -> Iterator[tuple[int, ...]]:
    """Of each of the base's buffers, on the other tape. One that is not found there goes as others of its shape."""
    given = ([at for at, each in enumerate(tape.buffers) if each.born < 0] for tape in (base, other))
    pairs = list(zip(*given, strict=False))
    for operation, match in zip(base.operations, matches, strict=True):
        pairs += zip(operation.made, match.made if match else (), strict=False)
    found = {own: other.buffers[theirs].shape for own, theirs in pairs}
    by_shape = {base.buffers[own].shape: shape for own, shape in found.items() if base.buffers[own].born >= 0}
    for at, buffer in enumerate(base.buffers):
        shape = found.get(at) or by_shape.get(buffer.shape, buffer.shape)
        yield shape if buffer.kind != "weights" and len(shape) == len(buffer.shape) else buffer.shape
