"""Plays allocations through a model of ORT's arena, to find how much of it they touch.

The arena takes the smallest free block that fits, and merges neighbours within one chunk. Its gaps count as memory,
since it returns no page that it has touched.
"""

import bisect
from collections.abc import Iterator, Sequence

_FIRST_CHUNK, _LARGEST_CHUNK = 1 << 28, 1 << 30
_INDEX_SHARE = 1 / 32
_ALIGNMENT = 256
_STRIDE = 1 << 60  # between the addresses of chunks, so that no blocks merge across them


def touched_bytes(events: Sequence[int], sizes: Sequence[float]) -> float:
    """An event is the index of a size to allocate, or its complement to free it. Each step frees all that it took."""
    free: list[tuple[int, int]] = []  # size and address, in order
    size_from: dict[int, int] = {}  # of each free block, by its start
    start_of: dict[int, int] = {}  # and by its end
    chunks: list[int] = []
    reach: list[int] = []  # how far each chunk has been touched
    addresses = [0] * len(sizes)
    rounded = [(int(size) // _ALIGNMENT + 1) * _ALIGNMENT for size in sizes]

    def add(start: int, size: int) -> None:
        size_from[start], start_of[start + size] = size, start
        bisect.insort(free, (size, start))

    def take(start: int) -> int:
        size = size_from.pop(start)
        del start_of[start + size], free[bisect.bisect_left(free, (size, start))]
        return size

    for event in _of_two_steps(events, chunks):
        if event >= 0:
            size = rounded[event]
            if not free or free[-1][0] < size:
                usual = min(2 * chunks[-1], _LARGEST_CHUNK) if chunks else _FIRST_CHUNK
                add(len(chunks) * _STRIDE, max(usual, 1 << (size - 1).bit_length()))
                chunks.append(size_from[len(chunks) * _STRIDE])
                reach.append(0)
            start = addresses[event] = free[bisect.bisect_left(free, (size, 0))][1]
            if rest := take(start) - size:
                add(start + size, rest)
            chunk, offset = divmod(start, _STRIDE)
            reach[chunk] = max(reach[chunk], offset + size)
        else:
            start, end = addresses[~event], addresses[~event] + rounded[~event]
            if end in size_from:
                end += take(end)
            if start in start_of:
                start -= take(start_of[start])
            add(start, end - start)
    return sum(reach) + _INDEX_SHARE * sum(chunks[1:])  # the first chunk's index is there before any step


def _of_two_steps(events: Sequence[int], chunks: list[int]) -> Iterator[int]:
    """A second step finds all the chunks there from its start, and so may place its blocks otherwise."""
    yield from events
    if len(chunks) > 1:
        yield from events
