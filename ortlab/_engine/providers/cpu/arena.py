"""The one arena that all sessions allocate from. It keeps freed memory, which spares every step its page faults."""

import bisect
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ortlab._base import ort_internals as runtime
from ortlab._base.ort_internals import ort
from ortlab._ir.builder import Builder
from ortlab._ir.serialize import to_model

# ORT takes one allocator for each type of memory, so the default type is left to the user.
MEMORY = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.CPU_OUTPUT)
_PAST_FIRST_CHUNK = 1 << 12  # floats
_FIRST_CHUNK, _LARGEST_CHUNK = 1 << 28, 1 << 30
_INDEX_SHARE = 1 / 32
_ALIGNMENT = 256
_STRIDE = 1 << 60  # between the addresses of chunks, so that no blocks merge across them
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_was_short = False


def configure(options: ort.SessionOptions, uses_arena: bool) -> None:
    if uses_arena and not _idle_session.cache_info().currsize:
        release()  # the arena never returns its first chunk, and takes large ones only after a release
    _set_allocator(options, uses_arena)


def _share_one_arena() -> None:
    # Free blocks merge only within one chunk of the arena, so chunks are large. Their pages cost nothing until they
    # are touched, but each has an index of a 32nd of its size. They double up to 1 GiB.
    sizes = {"initial_chunk_size_bytes": 1 << 10, "initial_growth_chunk_size_bytes": _FIRST_CHUNK}
    settings = {"arena_extend_strategy": 0, "max_dead_bytes_per_chunk": 1 << 10, **sizes}
    ort.create_and_register_allocator(MEMORY, ort.OrtArenaCfg(settings))
    # So that the process's first session has these options.
    runtime.open_session(runtime.SMALLEST_MODEL, runtime.session_options(threads=1))


def _set_allocator(options: ort.SessionOptions, use_arena: bool) -> None:
    # ORT's planner would hold each freed buffer for a later value of its shape, and so raise the peak.
    options.enable_mem_pattern = options.enable_mem_reuse = options.enable_cpu_mem_arena = False
    if use_arena:
        options.add_session_config_entry("session.use_env_allocators", "1")
        # A constant inside a chunk would keep all of it from being released.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")


@functools.cache
def _idle_session(size: int) -> ort.InferenceSession:
    g = Builder()
    options = runtime.session_options(threads=1)
    g.graph.outputs = [(-g.input("x", torch.float32, (size,))).name]
    if not _idle_session.cache_info().currsize:
        _share_one_arena()
    _set_allocator(options, use_arena=True)
    return ort.InferenceSession(to_model(g.graph).SerializeToString(), options, ["CPUExecutionProvider"])


def release() -> None:
    """Hands the arena's free blocks back to the system. ORT only does that at the end of a run."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    _idle_session(1).run(None, {"x": np.zeros(1, np.float32)}, options)


def note_shortage() -> None:
    global _was_short
    _was_short = True
    release()


def release_after_shortage() -> None:
    """The step that ran out of memory still held its stash when it failed."""
    global _was_short
    if _was_short:
        _was_short = False
        release()


def empty() -> None:
    """Leaves the arena with one untouched chunk, whose index is no part of any step."""
    release()
    _idle_session(_PAST_FIRST_CHUNK).run(None, {"x": np.zeros(_PAST_FIRST_CHUNK, np.float32)})


def trim_heap() -> None:
    """Returns what PyTorch has freed to the system. ORT's arena cannot reuse it, so it would add to the peak."""
    if _malloc_trim:
        _malloc_trim(0)


def touched_bytes(events: Sequence[int], sizes: Sequence[float]) -> float:
    """Plays one step's allocations through a model of the arena, to find how much of it they touch.

    The arena takes the smallest free block that fits, and merges neighbours within one chunk. Its gaps count as
    memory, since it returns no page that it has touched.
    """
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
