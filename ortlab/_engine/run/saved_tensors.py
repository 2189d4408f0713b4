"""What PyTorch's own backward saves, and a guard on the inputs that only a region's backward reads.

Autograd refuses a plain write to a stashed tensor, but does not see one through `.data` or NumPy. Small inputs are
copied, so that either is harmless. The others are hashed whole, and backward raises if they have changed.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from ortlab._base.nested import leaves
from ortlab._base.ort_internals import is_readable
from ortlab._base.torch_internals.autograd import memory_of, running_checkpoint, running_pass
from ortlab._engine import providers
from ortlab._engine.recompute.stash import Dataflow, Halves
from ortlab._ir.fragment import PRODUCTS_AFTER_ADDEND, RESHAPING, VIEWS, Call, Fragment, Slot

SAVE_NOTHING = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack"),
    *("clone", "contiguous", "to", "autocast", "pad", "repeat"),
}
SAVE_RESULT = {"relu", "tanh", "sigmoid", "exp", "softmax", "log_softmax", "sqrt", "rsqrt", "reciprocal"}
BILINEAR = {"linear", "matmul", "mm", "bmm", "conv1d", "conv2d", "conv3d", "mul", "dropout"}  # in their first two
MOVE_ROWS = {"pack_rows", "unpack_rows"}  # they save their indices
# Of these, only indices, labels and masks are saved.
_SAVE_NO_FLOATS = {
    *MOVE_ROWS,
    *("embedding", "index", "index_select", "gather", "where", "masked_fill", "cross_entropy_loss"),
    *("sign", "floor", "ceil", "round", "cumsum", "flip", "roll", "triu", "tril", "to_copy", "type_as"),
}
# An operator that is in none of these sets may save only copies, or values that it derives.
_SAVE_OPERANDS = {
    *("gelu", "silu", "mish", "softplus", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "clamp", "abs"),
    *("log", "log1p", "sin", "cos", "erf", "pow", "div", "maximum", "minimum", "amax", "amin", "logsumexp"),
    *("layer_norm", "batch_norm", "group_norm", "mse_loss", "binary_cross_entropy", "grouped_product"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
SMALL_BUFFER = 1 << 16  # elements
_SMALL_INPUT = 1 << 12  # unlike a buffer, it may be shared with other regions, and each would count it once
_PASSES_THAT_WAIT = 2  # for a GPU, so that a loop which writes in every step is stopped before its first update
_CHANGED = (
    "a tensor that this backward pass needs as it was in forward has been changed since, through .data or NumPy: "
    "{dtype} of shape {shape}. Change it after backward(), or {cure}."
)


def saves_result(fragment: Fragment) -> bool:
    """Whether PyTorch's backward needs the fragment's result. A last permute only restores its strides."""
    names = [call.name for call in fragment.calls]
    return names[-2 if names[-1] == "permute" else -1].lstrip("_") in SAVE_RESULT


def _saved_operands(call: Call, fragment: Fragment, differentiable: Collection[int]) -> list[Slot]:
    name = call.name.lstrip("_")
    if name in VIEWS | SAVE_NOTHING | SAVE_RESULT:
        return []
    if name in _SAVE_NO_FLOATS:
        return [slot for slot in call.slots if not fragment.metas[slot.index].dtype.is_floating_point]
    if name in BILINEAR or name in PRODUCTS_AFTER_ADDEND:
        factors = call.args[1:3] if name in PRODUCTS_AFTER_ADDEND else call.args[:2]
        first, second = (leaves(factor, Slot) for factor in factors)
        shapes = [fragment.metas[slot.index].shape for slot in first + second]
        if name == "matmul" and len(shapes[1]) > 2 and shapes[0][:-2] != shapes[1][:-2]:
            return []  # it copies what it broadcasts
        pairs = (first, second), (second, first)
        return [slot for own, other in pairs if any(each.index in differentiable for each in other) for slot in own]
    if name == "attention":
        return leaves(call.args[5], Slot)  # the dropout mask, which no other code can see
    return call.slots if name in _SAVE_OPERANDS else []


def _saved_inputs(fragment: Fragment, differentiable: Collection[int]) -> set[tuple[int, int]]:
    """Each call with each input that its backward reads again in PyTorch, and so sees with any later write."""
    count = len(fragment.inputs)
    saved = set()
    base = {index: index for index in range(count)}
    strided: set[int] = set()
    for at, call in enumerate(fragment.calls):
        if call.name in VIEWS and (source := call.slots[0].index) in base:
            # A reshape may copy a strided view, and a product one of more than two axes.
            if source not in strided if call.name in RESHAPING else len(call.meta.shape) <= 2:
                base[count + at] = base[source]
            if call.name not in RESHAPING:
                strided.add(count + at)
        elif count + at in differentiable:
            operands = _saved_operands(call, fragment, differentiable)
            saved |= {(at, base[slot.index]) for slot in operands if slot.index in base}
    return saved


class Checksum(NamedTuple):
    """Which memory a tensor had in forward, and what that held."""

    memory: int
    digest: Any

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Checksum":
        return cls(memory_of(tensor)[0], providers.for_device(tensor.device).digest(tensor))

    def verify(self, tensor: torch.Tensor, is_recomputed: bool, may_wait: bool = True) -> torch.Tensor | None:
        """A saved-tensor hook may hand back a copy, with other bits, which no write can have reached."""
        if is_readable(tensor) and memory_of(tensor)[0] == self.memory:
            cure = 'set recompute="off"' if is_recomputed else "pass a clone"
            complaint = _CHANGED.format(dtype=tensor.dtype, shape=list(tensor.shape), cure=cure)
            provider = providers.for_device(tensor.device)
            return provider.expect_equal(provider.digest(tensor), self.digest, complaint, may_wait)
        return None


class InputGuard:
    """For one runner: the places in its stash that hold such inputs."""

    def __init__(
        self, fragment: Fragment, flow: Dataflow, halves: Halves, resident: Sequence[bool], needed: Collection[int]
    ) -> None:
        """Autograd needs the `needed` inputs themselves, so they are never copied."""
        self._resident = resident
        self._first_passes: set[int] = set()
        saved = _saved_inputs(fragment, flow.joint.differentiable)
        repeated = {name for node in flow.walk(halves.rebuilt)[1] for name in flow.sources(node.inputs)}
        self._recomputes = bool(repeated)
        reads = {
            (node.place.call, flow.inputs.index(name))
            for node in flow.graph.nodes
            if node.place.backward
            for name in flow.sources(node.inputs)
            if name in flow.inputs
        }
        exposed = repeated | {flow.inputs[slot] for _, slot in reads - saved}
        shared = {*needed, *(slot for _, slot in saved)}
        moves = (call for call in fragment.calls if call.name in MOVE_ROWS)
        rows = {slot.index for call in moves for slot in call.slots[1:]}  # no code of the user's sees these indices
        self._read_by_ort = len(halves.backward.inputs) - 1  # the rest of the stash is there only for a replay
        self._places = [
            (place, slot := flow.inputs.index(name), slot not in shared, name in exposed or name in flow.pinned)
            for place, name in enumerate(halves.stash)
            if name in flow.inputs and flow.inputs.index(name) not in rows
        ]

    def protect(self, stash: list[torch.Tensor], input_shapes: Sequence[Sequence[int]]) -> dict[int, Checksum]:
        """Puts copies into the stash, and returns a checksum for each other place that needs one."""
        checksums = {}
        is_kept = running_checkpoint() is None  # a checkpoint runs forward again, and stashes afresh
        for place, slot, may_copy, is_exposed in self._places:
            tensor = stash[place]
            is_resident = self._resident[slot]
            if may_copy and math.prod(input_shapes[slot]) <= (SMALL_BUFFER if is_resident else _SMALL_INPUT):
                stash[place] = tensor.clone()
            elif is_kept and (is_exposed or not (is_resident or tensor.is_contiguous())):  # PyTorch may save a copy
                checksums[place] = Checksum.of(tensor)
        return checksums

    def verify(
        self, stash: Sequence[torch.Tensor], checksums: dict[int, Checksum], is_replay: bool, grad: torch.Tensor
    ) -> torch.Tensor:
        """Gives back the gradient. A device that cannot raise without a wait makes it NaN if something has changed."""
        if checksums and len(self._first_passes) < _PASSES_THAT_WAIT:
            self._first_passes.add(running_pass())
        for place, checksum in checksums.items():
            if is_replay or place < self._read_by_ort:
                differs = checksum.verify(stash[place], self._recomputes, running_pass() in self._first_passes)
                grad = grad if differs is None else grad.masked_fill(differs, math.nan)
        return grad
