"""Where values in half precision are rounded.

Rules see float32, and a region rounds only its result and what it stashes. That is closer to exact than PyTorch, which
rounds after every operator. The exceptions are here: calls in which the rounding is what the program asked for.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ortlab._base.nested import substitute
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._ir.builder import Builder, Term
from ortlab._ir.fragment import Call, Fragment, Meta, Slot
from ortlab._ir.operator_names import CONVOLUTIONS, MATRIX_PRODUCTS
from ortlab._ir.precision import HALF, computed_in

from . import pure
from .table import require, rule

_CONVERSIONS = {"to", "_to_copy", "type_as"}
_PRODUCTS = MATRIX_PRODUCTS | CONVOLUTIONS | {"attention", "grouped_product"}
# Their results jump, so they must see the very values that the program could see. So must any with integer results.
_DISCRETE = {"floor", "ceil", "round", "sign", "max", "min", "amax", "amin", "max_values", "min_values"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def operands_of(call: Call, terms: Any, metas: Sequence[Meta]) -> Sequence[Any]:
    """The arguments for the call's rule. `terms` and `metas` are indexed by slot."""
    name = operator_name(call.target)
    dtypes = [metas[slot.index].dtype for slot in call.slots]
    halves = [dtype for dtype in dtypes if dtype in HALF]
    require(not halves or name != "nan_to_num", "its defaults depend on the dtype")
    if not halves or (call.meta.dtype.is_floating_point and name not in _DISCRETE):
        return substitute(call.args, Slot, lambda slot: terms[slot.index])

    def rounded(slot: Slot) -> Term:
        term, dtype = terms[slot.index], metas[slot.index].dtype
        return term.rounded(dtype) if dtype in HALF and term.as_stored() is term else term

    args = call.args
    if name in _COMPARISONS:
        require(len(set(dtypes)) == 1, "it compares tensors of two dtypes, one of them half")
        args = substitute(args, int | float, lambda number: float(torch.tensor(number, dtype=halves[0], device="cpu")))
    return substitute(args, Slot, rounded)


def rounded_slots(fragment: Fragment) -> set[int]:
    """Half tensors made from numbers or integers, and conversions to half that the program widens again.

    A conversion that only feeds a product, as at the end of a norm, is made for the product's sake.
    """
    metas, rounded = fragment.metas, set()
    widened: set[int] = set()
    for index, call in reversed(list(enumerate(fragment.calls, len(fragment.inputs)))):
        name, dtypes = operator_name(call.target), [metas[slot.index].dtype for slot in call.slots]
        if call.meta.dtype not in HALF or (index in widened and name not in _PRODUCTS):
            widened.update(slot.index for slot in call.slots)
        is_converted = name in _CONVERSIONS and dtypes[0] != call.meta.dtype and index in widened
        is_made = name.endswith(("full", "full_like")) or not any(dtype.is_floating_point for dtype in dtypes)
        if call.meta.dtype in HALF and (is_converted or is_made):
            rounded.add(index)
    return rounded


def widened_input(g: Builder, name: str, meta: Meta) -> Term:
    term = g.input(name, meta.dtype, meta.shape)
    return term.cast(computed_in(meta.dtype))


@rule(pure.autocast)
def autocast(g: Builder, x: Term, dtype: torch.dtype) -> Term:
    return x
