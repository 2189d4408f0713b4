"""What the engine asks of a place where graphs run."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from ortlab._engine.lower.lowering import refusal
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import Fragment
from ortlab._ir.graph import Graph
from ortlab._ir.regime import GraphTarget

from .session import Session

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Provider(GraphTarget):
    """One place where graphs run. A subclass overrides what differs there, also of `GraphTarget`."""

    name = ""
    device_type = ""  # of the tensors that it reads and writes
    device_name = ""  # in a sentence, such as "the GPU"
    must_be_named = False  # by the user, or its device's tensors stay in PyTorch
    fuses_dropout = False  # PyTorch draws the mask inside dropout's kernel there, by the dtype and the layout
    by_choice: frozenset[str] = frozenset()  # its reasons to leave an operator to PyTorch that strict accepts
    computes = True  # False if its results are only shapes, from which no step can learn
    fuses_nodes = False  # by itself, so that a graph rounds differently once more of its values are read
    most_elements = 2**31 - 1  # that its kernels can index
    one_thread_below = 0  # elements, for which waking a second thread would take longer than the work
    cache_bytes = 1 << 26  # a tensor of this size shows the speed of the device's memory
    uses_malloc = False  # whether the device's tensors are part of this process's own memory
    uses_arena = True  # False while memory is being measured

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type)

    def problem(self) -> str:
        """Why it cannot run on this machine, though it is installed, or ""."""
        return ""

    def objection(self, fragment: Fragment, is_chosen: bool) -> str:
        """Why the device's general provider should run the fragment, or "". `is_chosen`: the user named this one."""
        return next(filter(None, (refusal(call, fragment.metas, self) for call in fragment.calls)), "")

    def handicap(self, fragment: Fragment) -> str:
        """Why PyTorch is known to be far quicker on the fragment, or ""."""
        return ""

    def has_half_products(self, fragment: Fragment) -> bool:
        """Whether it multiplies the fragment's half dtype as that, as PyTorch then does too."""
        return False

    def builds_for(self, fragment: Fragment) -> "Provider":
        """The provider whose graphs and sessions a region of this one has."""
        return self

    def prepare(self, graph: Graph, sizes: Bindings, live_rows: Bindings, threads: int) -> Graph:
        """Rewrites a forward or backward graph just before it is opened. The views show the graph as it was."""
        return graph

    def open(self, graph: Graph, device: torch.device, threads: int, profile_prefix: str | None = None) -> Session:
        return Session(graph, device, threads, profile_prefix)

    def run_region(self, region: Any, call: Any) -> Any:
        """Takes and gives what `Region.run` does."""
        return region.run(call)

    def wait(self, device: torch.device) -> None:
        """Returns once the device has done all that it was given."""
        torch.accelerator.synchronize(device)

    def draw_mask(
        self, shape: Sequence[int], order: Sequence[int], p: float, device: torch.device, fast: bool
    ) -> torch.Tensor:
        """The mask that PyTorch's dropout would draw, one byte an element. With `fast`, any mask of that rate."""
        return torch.empty_permuted(shape, list(order), dtype=torch.uint8, device=device).bernoulli_(1 - p)

    def digest(self, tensor: torch.Tensor) -> Any:
        """A 128-bit hash of every byte."""
        # `.numpy()` would mark the memory as not resizable, and FSDP2 frees a weight by resizing it.
        plain = tensor.detach().resolve_conj().resolve_neg()
        plain = torch.view_as_real(plain) if plain.is_complex() else plain
        return xxhash.xxh3_128_intdigest(np.from_dlpack(plain.view(_WORDS[plain.itemsize])).ravel("K").data)

    def expect_equal(self, digest: Any, earlier: Any, complaint: str, may_wait: bool) -> torch.Tensor | None:
        """Raises if they differ. Where that needs a wait, `before_program` raises, and this gives a flag for now."""
        if digest != earlier:
            raise RuntimeError(complaint)
        return None

    def before_program(self) -> None:
        """Called before each run of a traced graph."""

    def release_memory(self) -> None:
        """Hands back what its sessions have freed but kept."""

    def empty_arena(self) -> None:
        """Releases memory so that the next step can be measured."""
        self.release_memory()

    def trim_heap(self) -> None:
        """Hands back what PyTorch has freed and sessions cannot reuse, which would add to the peak."""

    def arena_bytes(self, events: Sequence[int], sizes: Sequence[float]) -> float:
        """What its sessions hold in a running loop. An event is the index of a size to allocate, or its complement."""
        return max(itertools.accumulate(sizes[at] if at >= 0 else -sizes[~at] for at in events), default=0)

    def malloc_gaps(self, events: Sequence[int], sizes: list[int], in_forward: list[bool], unused_heap: int) -> int:
        """Likewise, what glibc holds beyond PyTorch's live tensors."""
        return 0

    def workspaces(self, name: str, args: Sequence[Any], results: Sequence[torch.Tensor]) -> list[tuple[int, ...]]:
        """What one of PyTorch's kernels allocates for itself on this device, in the dtype of its first argument."""
        if not name.endswith(("flash_attention_backward", "efficient_attention_backward")):
            return []
        query, key = args[1:3]
        for_shared_heads = [tuple(query.shape)] * 2 if key.shape[1] != query.shape[1] else []
        return [(*query.shape, 4 // query.itemsize), *for_shared_heads]  # it sums the query's gradient in float32


class Placement(NamedTuple):
    """The provider of a region, and why it is that one."""

    provider: Provider
    reason: str  # completes "it runs on this provider because ..."
