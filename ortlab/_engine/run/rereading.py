"""Guards the inputs that a region's backward reads where PyTorch's reads something computed from them.

Autograd refuses a plain write to a stashed tensor, but does not see one through `.data` or NumPy. Small inputs are
copied, so that either is harmless. The others get a checksum, and backward raises if that has changed.
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from ortlab._base.readable import is_readable
from ortlab._engine.recompute.stash import Halves, Rebuilt

from .saving import saved_inputs
from .variant import Sized, Variant

_SMALL_BUFFER = 1 << 16  # elements
_SMALL_INPUT = 1 << 12  # unlike a buffer, it may be shared with other regions, and each would count it once
_READ_WHOLE = 1 << 14  # elements, past which a checksum samples
_SAMPLES = 1 << 10
_STRIDE = 251  # at most; odd, so that whole rows and whole columns both meet a sample
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHANGED = (
    "a tensor that this backward pass needs as it was in forward has been changed since, through .data or NumPy: "
    "{dtype} of shape {shape}. {cure}"
)


class Rereading:
    """For one runner: the places in its stash that hold such inputs."""

    def __init__(self, variant: Variant, halves: Halves, rebuilt: Rebuilt) -> None:
        flow, self._variant = variant.flow, variant
        saved = saved_inputs(variant.fragment, variant.joint.differentiable)
        repeated = {name for node in flow.walk(rebuilt)[1] for name in flow.sources(node.inputs)}
        self._cure = "Change it after backward()" + (', or set recompute="off".' if repeated else ", or pass a clone.")
        reads = {
            (node.place.call, flow.inputs.index(name))
            for node in flow.graph.nodes
            if node.place.backward
            for name in flow.sources(node.inputs)
            if name in flow.inputs
        }
        exposed = repeated | {flow.inputs[slot] for _, slot in reads - saved}
        shared = {*variant.wanted, *(slot for _, slot in saved)}  # autograd needs these themselves
        self._places = [
            (place, slot, slot not in shared, name in exposed)
            for place, name in enumerate(halves.stash)
            if name in flow.inputs and ((slot := flow.inputs.index(name)) not in shared or name in exposed)
        ]

    def protect(self, stash: list[torch.Tensor], sized: Sized, may_watch: bool) -> dict[int, int]:
        """Puts copies into the stash, and returns the checksums of the other places."""
        checksums = {}
        for place, slot, may_copy, is_read in self._places:
            limit = _SMALL_BUFFER if self._variant.resident[slot] else _SMALL_INPUT
            if may_copy and math.prod(sized.input_shapes[slot]) <= limit:
                stash[place] = stash[place].clone()
            elif may_watch and is_read:
                checksums[place] = _checksum(stash[place])
        return checksums

    def verify(self, stash: Sequence[torch.Tensor], checksums: dict[int, int]) -> None:
        for place, checksum in checksums.items():
            if is_readable(tensor := stash[place]) and _checksum(tensor) != checksum:
                raise RuntimeError(_CHANGED.format(dtype=tensor.dtype, shape=list(tensor.shape), cure=self._cure))


def _checksum(tensor: torch.Tensor) -> int:
    """Of the bits, so it is exact. NumPy wakes none of PyTorch's threads."""
    # `.numpy()` would mark the memory as not resizable, and FSDP2 frees a weight by resizing it.
    words = np.from_dlpack(tensor.detach().resolve_neg().view(_WORDS[tensor.itemsize]))
    if words.size > _READ_WHOLE:
        words = words.ravel("K")[:: min(words.size // _SAMPLES | 1, _STRIDE)]
    return zlib.crc32(words.tobytes())
