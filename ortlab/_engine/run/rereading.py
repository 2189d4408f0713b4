"""Guards the inputs that a region's backward reads where PyTorch's reads something computed from them.

Autograd refuses a plain write to a stashed tensor, but does not see one through `.data` or NumPy. Small inputs are
copied, so that either is harmless. The others are hashed whole, and backward raises if they have changed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from ortlab._base.readable import is_readable
from ortlab._base.torch_internals.autograd import memory_of
from ortlab._base.torch_internals.checkpoints import running_checkpoint
from ortlab._engine.recompute.stash import Halves, Rebuilt

from .saving import saved_inputs
from .variant import Sized, Variant

_SMALL_BUFFER = 1 << 16  # elements
_SMALL_INPUT = 1 << 12  # unlike a buffer, it may be shared with other regions, and each would count it once
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHANGED = (
    "a tensor that this backward pass needs as it was in forward has been changed since, through .data or NumPy: "
    "{dtype} of shape {shape}. Change it after backward(), or {cure}."
)


class Seal(NamedTuple):
    """Which memory a tensor had in forward, and what that held."""

    memory: int
    digest: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Seal":
        return cls(memory_of(tensor)[0], _digest(tensor))

    def verify(self, tensor: torch.Tensor, is_recomputed: bool) -> None:
        """A saved-tensor hook may hand back a copy, with other bits, which no write can have reached."""
        if is_readable(tensor) and memory_of(tensor)[0] == self.memory and _digest(tensor) != self.digest:
            cure = 'set recompute="off"' if is_recomputed else "pass a clone"
            raise RuntimeError(_CHANGED.format(dtype=tensor.dtype, shape=list(tensor.shape), cure=cure))


class Rereading:
    """For one runner: the places in its stash that hold such inputs."""

    def __init__(self, variant: Variant, halves: Halves, rebuilt: Rebuilt, linked: Sequence[int]) -> None:
        flow, self._variant = variant.flow, variant
        saved = saved_inputs(variant.fragment, variant.joint.differentiable)
        repeated = {name for node in flow.walk(rebuilt)[1] for name in flow.sources(node.inputs)}
        self._recomputes = bool(repeated)
        reads = {
            (node.place.call, flow.inputs.index(name))
            for node in flow.graph.nodes
            if node.place.backward
            for name in flow.sources(node.inputs)
            if name in flow.inputs
        }
        exposed = repeated | {flow.inputs[slot] for _, slot in reads - saved}
        shared = set(variant.wanted).difference(linked) | {slot for _, slot in saved}  # autograd needs these themselves
        self._read_by_ort = len(halves.backward.inputs) - 1  # the rest of the stash is there only for a replay
        self._places = [
            (place, slot := flow.inputs.index(name), slot not in shared, name in exposed or name in flow.pinned)
            for place, name in enumerate(halves.stash)
            if name in flow.inputs
        ]

    def protect(self, stash: list[torch.Tensor], sized: Sized) -> dict[int, Seal]:
        """Puts copies into the stash, and returns a seal for each other place that needs one."""
        seals, is_kept = {}, running_checkpoint() is None  # a checkpoint runs forward again, and stashes afresh
        for place, slot, may_copy, is_exposed in self._places:
            tensor, is_resident = stash[place], self._variant.resident[slot]
            if may_copy and math.prod(sized.input_shapes[slot]) <= (_SMALL_BUFFER if is_resident else _SMALL_INPUT):
                stash[place] = tensor.clone()
            elif is_kept and (is_exposed or not (is_resident or tensor.is_contiguous())):  # PyTorch may save a copy
                seals[place] = Seal.of(tensor)
        return seals

    def verify(self, stash: Sequence[torch.Tensor], seals: dict[int, Seal], is_replay: bool) -> None:
        for place, seal in seals.items():
            if is_replay or place < self._read_by_ort:
                seal.verify(stash[place], self._recomputes)


def _digest(tensor: torch.Tensor) -> int:
    """A 128-bit hash of every byte."""
    # `.numpy()` would mark the memory as not resizable, and FSDP2 frees a weight by resizing it.
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.is_complex() else plain
    words = np.from_dlpack(plain.view(_WORDS[plain.itemsize]))
    return xxhash.xxh3_128_intdigest(words.ravel("K").data)
