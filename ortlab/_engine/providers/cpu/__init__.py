"""ORT's own kernels, on the processor."""

from collections.abc import Sequence
from typing import Any

import torch

from ortlab._engine.gradient.fusions import FUSIONS
from ortlab._engine.providers.base import Provider
from ortlab._engine.providers.session import Session
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Graph

from . import allocators, arena, attention, bfloat16, costs, masks, openmp
from .convolutions import speed_up_convolution
from .kernels import replace_slow_kernel
from .products import with_quick_products


class CpuSession(Session):
    """Allocates from the one arena, and takes turns with PyTorch's threads on the same cores."""

    def __init__(self, *args: Any, uses_arena: bool) -> None:
        self._uses_arena = uses_arena
        super().__init__(*args)

    def configure(self, options: Any) -> None:
        options.add_session_config_entry("session.force_spinning_stop", "1")  # hands the cores back after a run
        arena.configure(options, self._uses_arena)

    def create(self, model: bytes, options: Any) -> Any:
        with openmp.on_all_cores():
            return super().create(model, options)

    def before_run(self) -> None:
        if self.threads > 1:
            openmp.rest_before(self.last_seconds)

    def ran_out_of_memory(self) -> None:
        arena.note_shortage()


class CpuProvider(Provider):
    """Takes every operator that has a rule, and computes in float32."""

    name = device_type = "cpu"
    device_name = "the CPU"
    passes: Sequence[Any] = (*FUSIONS, replace_slow_kernel, speed_up_convolution)
    has_gradient_kernels = True
    one_thread_below = 1 << 15
    cache_bytes = 1 << 22
    uses_malloc = True

    long_attention = staticmethod(attention.handed_over)
    prepare = staticmethod(with_quick_products)
    draw_mask = staticmethod(masks.draw_mask)
    seconds = staticmethod(costs.seconds)
    workspaces = staticmethod(costs.workspaces)
    before_program = staticmethod(arena.release_after_shortage)
    release_memory = staticmethod(arena.release)
    empty_arena = staticmethod(arena.empty)
    trim_heap = staticmethod(arena.trim_heap)
    arena_bytes = staticmethod(allocators.arena_bytes)
    malloc_gaps = staticmethod(allocators.malloc_gaps)

    def handicap(self, fragment: Fragment) -> str:
        if bfloat16.is_multiplied_in_hardware(fragment):
            return "this processor multiplies bfloat16 for PyTorch, and ORT's own kernels would widen it to float32"
        return ""

    def open(self, graph: Graph, device: torch.device, threads: int, profile_prefix: str | None = None) -> Session:
        return CpuSession(graph, device, threads, profile_prefix, uses_arena=self.uses_arena)

    def wait(self, device: torch.device) -> None:
        """Its work is done when a call returns."""
