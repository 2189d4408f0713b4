"""The one arena that all sessions allocate from. It keeps freed memory, which spares every step its page faults."""

import ctypes
import functools
import sys

import numpy as np

from ortlab._base import ort_internals as runtime
from ortlab._base.ort_internals import ort

# ORT takes one allocator for each type of memory, so the default type is left to the user.
MEMORY = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.CPU_OUTPUT)
_PAST_FIRST_CHUNK = 1 << 12  # floats
FIRST_CHUNK = 1 << 28
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_was_short = False


def configure(options: ort.SessionOptions, uses_arena: bool) -> None:
    if uses_arena and not _idle_session.cache_info().currsize:
        release()  # the arena never returns its first chunk, and takes large ones only after a release
    _set_allocator(options, uses_arena)


def _share_one_arena() -> None:
    # Free blocks merge only within one chunk of the arena, so chunks are large. Their pages cost nothing until they
    # are touched, but each has an index of a 32nd of its size. They double up to 1 GiB.
    sizes = {"initial_chunk_size_bytes": 1 << 10, "initial_growth_chunk_size_bytes": FIRST_CHUNK}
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
    options = runtime.session_options(threads=1)
    model = runtime.parse_model(f"(float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}")
    if not _idle_session.cache_info().currsize:
        _share_one_arena()
    _set_allocator(options, use_arena=True)
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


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
