"""Makes the sizes on a tape symbolic, from two more rehearsals: one at another batch and one at another length.

Each axis of each buffer is followed by itself. It is either a power of the size that changed, or a straight line in it.
"""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from ortlab._engine.tape import Operation, Tape, TapeSizes

_MOST_AXES = 8
_LOOP = 0.25  # of a change of size; operations that multiply by more than this are in a loop over it


class Growth:
    """The sizes of one tape as functions of batch and length."""

    def __init__(self, rehearse: Callable[[int, int], Tape], base: tuple[int, int], other: tuple[int, int]) -> None:
        """Both pairs are a batch and a length. A size that cannot change is the same in both."""
        self.rehearse = rehearse
        self.tape = rehearse(*base)
        self.verified = [base, (other[0], base[1]), (base[0], other[1])]  # it is known to hold up to these sizes
        self.has_loop = False  # whether the number of operations grows, as in a Python loop over the length
        self._runs = {at: len(symbols) for at, symbols in self.tape.sizes().symbols.items()}
        self._itemsizes = np.array([each.itemsize for each in self.tape.buffers], dtype=float)
        self._numbers = before = _numbers(self.tape, self.tape, 1)
        self._trends = {}  # for the batch and the length: which numbers grow with its square, and the slopes of all
        for axis, sizes in enumerate(self.verified[1:]):
            if (step := sizes[axis] / base[axis]) != 1:
                after = _numbers(self.tape, rehearse(*sizes), step)
                ratios = np.divide(after, before, out=np.ones_like(before), where=before > 0)
                self._trends[axis] = np.isclose(ratios, step**2, rtol=1e-9), (ratios - 1) / (step - 1)
                self.has_loop |= bool((after[: len(self._itemsizes) * _MOST_AXES : _MOST_AXES] != 1).any())

    def _grown(self, *sizes: int) -> np.ndarray:
        numbers = self._numbers
        for axis, (are_squares, slopes) in self._trends.items():
            step = sizes[axis] / self.verified[0][axis]
            numbers = numbers * np.where(are_squares, step**2, np.maximum(1 + slopes * (step - 1), 0))
        return numbers

    def operations(self, batch: int, length: int) -> float:
        """How many a step of these sizes has."""
        return self._grown(batch, length)[-1]

    def sizes(self, batch: int, length: int) -> TapeSizes:
        ends = np.cumsum([len(self.tape.buffers) * _MOST_AXES, len(self.tape.operations), *self._runs.values()])
        axes, flops, *symbols, _ = np.split(self._grown(batch, length), ends)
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


def _numbers(base: Tape, other: Tape, step: float) -> np.ndarray:
    """The other tape's sizes, in the order of the base's: each buffer's axes, FLOPs, symbols, and its own length."""
    by_kind = defaultdict[Hashable, deque[Operation]](deque)
    for kind, operation in zip(_kinds(other), other.operations, strict=True):
        by_kind[kind].append(operation)
    counts = Counter(kinds := _kinds(base))
    ratios = [len(by_kind[kind]) / counts[kind] for kind in kinds]
    matches = [by_kind[kind].popleft() if by_kind[kind] else None for kind in kinds]
    # For each operation in a loop over the size that changed, how many times as often it runs; 1 for any other.
    repeats = [ratio if step != 1 and (ratio - 1) / (step - 1) > _LOOP else 1 for ratio in ratios]
    axes = np.ones((len(base.buffers), _MOST_AXES))
    for at, (buffer, shape) in enumerate(zip(base.buffers, _shapes(base, other, matches), strict=True)):
        # A buffer's first number is no axis: it says how many times as often the other tape makes such a buffer.
        axes[at, 0] = repeats[buffer.born] if 0 <= buffer.born < base.forward_end else 1
        if len(shape) >= _MOST_AXES:
            shape = *shape[: _MOST_AXES - 2], math.prod(shape[_MOST_AXES - 2 :])
        axes[at, 1 : 1 + len(shape)] = shape
    flops = [(match or own).flops * times for own, match, times in zip(base.operations, matches, repeats, strict=True)]
    symbols = list[int]()
    for at, match in enumerate(matches):
        if (run := base.operations[at].region) and run.at == at:
            other_run = match.region if match else None
            symbols += other_run.sizes if other_run and len(other_run.sizes) == len(run.sizes) else run.sizes
    return np.concatenate([axes.ravel(), flops, symbols, [len(other.operations)]])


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
