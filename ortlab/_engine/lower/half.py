"""Where values in half precision are rounded.

Rules compute in float32. A call's result is then rounded, as in PyTorch, so that all its readers see one value: in
forward, in the stash and when it is rebuilt. Only a rounding that would sit within one product and its sum is left out.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ortlab._base.nested import substitute
from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import CONVOLUTIONS, MATRIX_PRODUCTS, VIEWS, Call, Fragment, Meta, Slot
from ortlab._ir.precision import HALF, computed_in

from . import pure
from .table import require

_PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS
_KEEP_VALUES = VIEWS | {
    *("clone", "contiguous", "to", "_to_copy", "type_as", "cat", "stack", "repeat", "neg", "abs", "relu"),
    *("embedding", "index", "index_select", "gather", "pack_rows", "unpack_rows"),
}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_SUMS = {"add", "sub", "rsub"}  # PyTorch converts both operands to the result's dtype first


def rounding_of(fragment: Fragment, rounds_factors: bool = False) -> tuple[set[int], set[int]]:
    """The half slots that are rounded, and those that are exact: inputs, and what only moves rounded values."""
    count, metas = len(fragment.inputs), fragment.metas
    numbered = list(enumerate(fragment.calls, count))
    readers: dict[int, list[str]] = defaultdict(list, {len(metas) - 1: ["the caller"]})  # behind any views
    for index, call in reversed(numbered):
        for slot in call.slots:
            readers[slot.index] += readers[index] if call.name in VIEWS else [call.name]

    rounded = set()
    exact = {index for index in range(count) if metas[index].dtype in HALF}
    given = set(range(count))  # inputs and their views
    for index, call in numbered:
        floats = [slot.index for slot in call.slots if metas[slot.index].dtype.is_floating_point]
        if call.name in VIEWS and call.slots[0].index in given:
            given.add(index)
        if call.meta.dtype not in HALF:
            continue
        source = call.slots[0].index if call.slots else None
        if call.name in _KEEP_VALUES and source in floats and is_all_half(call, metas):
            exact.update([index] if source in exact or source in rounded else [])
            continue
        is_factor = call.target is pure.autocast and source in given and _PRODUCTS.issuperset(readers[index])
        is_addend = call.name in _PRODUCTS | {"dropout"} and readers[index] in (["add"], ["dropout"])
        if not ((is_factor and not rounds_factors) or is_addend):
            rounded.add(index)
    return rounded, exact


def is_all_half(call: Call, metas: Sequence[Meta]) -> bool:
    """Whether its result and all its floats have one half dtype, and so their gradients too."""
    floats = {metas[slot.index].dtype for slot in call.slots if metas[slot.index].dtype.is_floating_point}
    return call.meta.dtype in HALF and floats == {call.meta.dtype}


def operands_of(call: Call, terms: Any, metas: Sequence[Meta]) -> Sequence[Any]:
    """The arguments for the call's rule. `terms` and `metas` are indexed by slot."""
    args = call.args
    dtype = call.meta.dtype
    dtypes = {metas[slot.index].dtype for slot in call.slots}
    if halves := dtypes & HALF:
        require(call.name != "nan_to_num", "its defaults depend on the dtype")
    if halves and call.name in _COMPARISONS:
        require(len(dtypes) == 1, "it compares tensors of two dtypes, one of them half")
        (dtype,) = halves

    def converted(operand: Any) -> Any:
        if not isinstance(operand, Slot):
            return float(torch.from_numpy(np.array(operand, np.float64)).to(dtype))
        term = terms[operand.index]
        return term if metas[operand.index].dtype == dtype else term.cast(computed_in(dtype)).rounded(dtype)

    if dtype in HALF and call.name in _COMPARISONS | _SUMS:
        args = *substitute(args[:2], Slot | int | float, converted), *args[2:]
    return substitute(args, Slot, lambda slot: terms[slot.index])


def widened_input(g: Builder, name: str, meta: Meta) -> Term:
    return g.input(name, meta.dtype, meta.shape).cast(computed_in(meta.dtype))
