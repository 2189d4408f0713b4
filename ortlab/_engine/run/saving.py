"""What PyTorch's own backward keeps of each call in a fragment."""

from collections.abc import Collection

from ortlab._base.nested import leaves
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._ir.fragment import Call, Fragment, Slot
from ortlab._ir.operator_names import PLAIN_CONVOLUTIONS, PLAIN_PRODUCTS, PRODUCTS_AFTER_ADDEND
from ortlab._ir.operator_names import VIEWS as VIEWS

SAVE_NOTHING = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack"),
    *("clone", "contiguous", "to", "autocast", "pad", "repeat"),
}
SAVE_RESULT = {"relu", "tanh", "sigmoid", "exp", "softmax", "log_softmax", "sqrt", "rsqrt", "reciprocal"}
BILINEAR = PLAIN_PRODUCTS | PLAIN_CONVOLUTIONS | {"mul", "dropout"}
MOVE_ROWS = {"pack_rows", "unpack_rows"}  # they save their indices
# Of these, only indices, labels and masks are saved.
_SAVE_NO_FLOATS = {
    *MOVE_ROWS,
    *("embedding", "index", "index_select", "gather", "where", "masked_fill", "cross_entropy_loss"),
    *("sign", "floor", "ceil", "round", "cumsum", "flip", "roll", "triu", "tril", "to_copy", "type_as"),
}


def saves_result(fragment: Fragment) -> bool:
    """Whether PyTorch's backward needs the fragment's result. A last permute only restores its strides."""
    names = [operator_name(call.target) for call in fragment.calls]
    return names[-2 if names[-1] == "permute" else -1].lstrip("_") in SAVE_RESULT


def _saved_operands(call: Call, fragment: Fragment, differentiable: Collection[int]) -> list[Slot]:
    name = operator_name(call.target).lstrip("_")
    if name in VIEWS | SAVE_NOTHING | SAVE_RESULT:
        return []
    if name in _SAVE_NO_FLOATS:
        return [slot for slot in call.slots if not fragment.metas[slot.index].dtype.is_floating_point]
    if name in BILINEAR or name in PRODUCTS_AFTER_ADDEND:
        factors = call.args[1:3] if name in PRODUCTS_AFTER_ADDEND else call.args[:2]
        first, second = (leaves(factor, Slot) for factor in factors)
        pairs = (first, second), (second, first)
        return [slot for own, other in pairs if any(each.index in differentiable for each in other) for slot in own]
    return call.slots


def saved_inputs(fragment: Fragment, differentiable: Collection[int]) -> set[tuple[int, int]]:
    """Each call with each input that its backward reads again in PyTorch, and so sees with any later write."""
    count, saved = len(fragment.inputs), set()
    base = {index: index for index in range(count)}
    for at, call in enumerate(fragment.calls):
        if operator_name(call.target) in VIEWS and call.slots[0].index in base:
            base[count + at] = base[call.slots[0].index]
        elif count + at in differentiable:
            operands = _saved_operands(call, fragment, differentiable)
            saved |= {(at, base[slot.index]) for slot in operands if slot.index in base}
    return saved
