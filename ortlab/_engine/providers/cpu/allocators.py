"""Plays a step's allocations through models of ORT's arena and of glibc's malloc, to find what their gaps cost.

An event is the index of a size to allocate, or its complement to free it.
"""

import bisect
from collections.abc import Sequence

from .arena import FIRST_CHUNK

_LARGEST_CHUNK = 1 << 30
_INDEX_SHARE = 1 / 32
_ALIGNMENT = 256
_STRIDE = 1 << 60  # between the addresses of chunks, so that no blocks merge across them
_MAPPED_FROM = 1 << 25  # bytes, for which malloc would map memory rather than let its heap grow
_SLIVER = 96  # bytes, that malloc cuts off around an aligned block
_STRAYS = 3  # blocks of the largest size by which a heap grows in later steps, as measured


class _FreeBlocks:
    """Both allocators take the smallest free block that fits, and merge neighbours."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []  # with the start of each
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def find(self, size: int) -> int | None:
        at = bisect.bisect_left(self._by_size, (size, 0))
        return self._by_size[at][1] if at < len(self._by_size) else None

    def take(self, start: int, size: int) -> None:
        if start + size < (end := self._remove(start)):
            self.add(start + size, end)

    def add(self, start: int, end: int) -> None:
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        self._end_of[start] = end
        self._start_of[end] = start
        bisect.insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end


def arena_bytes(events: Sequence[int], sizes: Sequence[float]) -> float:
    """How much of the arena they touch. Its gaps count as memory, since it returns no page that it has touched."""
    free = _FreeBlocks()
    chunks: list[int] = []
    reach: list[int] = []  # how far each chunk has been touched
    starts = [0] * len(sizes)
    rounded = [(int(size) // _ALIGNMENT + 1) * _ALIGNMENT for size in sizes]
    for _ in range(2):  # a second step finds all the chunks there from its start, and so may place its blocks otherwise
        for event in events:
            if event < 0:
                free.add(starts[~event], starts[~event] + rounded[~event])
                continue
            size = rounded[event]
            if (start := free.find(size)) is None:
                start = len(chunks) * _STRIDE
                usual = min(2 * chunks[-1], _LARGEST_CHUNK) if chunks else FIRST_CHUNK
                chunks.append(max(usual, 1 << (size - 1).bit_length()))
                reach.append(0)
                free.add(start, start + chunks[-1])
            free.take(start, size)
            starts[event] = start
            chunk, offset = divmod(start, _STRIDE)
            reach[chunk] = max(reach[chunk], offset + size)
        if len(chunks) < 2:
            break
    return sum(reach) + _INDEX_SHARE * sum(chunks[1:])  # the first chunk's index is there before any step


def malloc_gaps(events: Sequence[int], sizes: Sequence[int], in_forward: Sequence[bool], unused_heap: int) -> int:
    """How much more than the live tensors malloc holds at its peak, with a heap that has so many bytes free.

    In forward, autograd's nodes move into the slivers beside each tensor. When that is freed, its gap can then merge
    with no other, and is too small for an equal tensor. So what a checkpoint frees stays in the process.
    """
    free = _FreeBlocks()
    free.add(0, _STRIDE)
    starts: dict[int, int] = {}  # of those in the heap
    top = mapped = live = most_held = most_live = largest = 0
    for event in events:
        if event >= 0:
            size = sizes[event]
            start = free.find(size + _SLIVER) or 0
            if size >= _MAPPED_FROM and start + size > max(top, unused_heap):
                mapped += size
            else:
                free.take(start, size + _SLIVER)
                starts[event] = start
                top = max(top, start + size)
                largest = max(largest, size if size < _MAPPED_FROM else 0)
            live += size
            most_live = max(most_live, live)
            most_held = max(most_held, top + mapped)
            continue
        live -= (size := sizes[~event])
        if ~event in starts:
            free.add(starts[~event], starts[~event] + size + (0 if in_forward[~event] else _SLIVER))
        else:
            mapped -= size
    return most_held - most_live + _STRAYS * largest
