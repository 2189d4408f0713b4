"""What PyTorch's own backward keeps of each call in a fragment."""

from collections.abc import Collection

from ortlab._base.nested import leaves
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._ir.fragment import (
    PLAIN_CONVOLUTIONS,
    PLAIN_PRODUCTS,
    PRODUCTS_AFTER_ADDEND,
    RESHAPING,
    Call,
    Fragment,
    Slot,
)
from ortlab._ir.fragment import VIEWS as VIEWS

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
# An operator that is in none of these sets may save only copies, or values that it derives.
_SAVE_OPERANDS = {
    *("gelu", "silu", "mish", "softplus", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid", "clamp", "abs"),
    *("log", "log1p", "sin", "cos", "erf", "pow", "div", "maximum", "minimum", "amax", "amin", "logsumexp"),
    *("layer_norm", "batch_norm", "group_norm", "mse_loss", "binary_cross_entropy", "grouped_product"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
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
        shapes = [fragment.metas[slot.index].shape for slot in first + second]
        if name == "matmul" and len(shapes[1]) > 2 and shapes[0][:-2] != shapes[1][:-2]:
            return []  # it copies what it broadcasts
        pairs = (first, second), (second, first)
        return [slot for own, other in pairs if any(each.index in differentiable for each in other) for slot in own]
    if name == "attention":
        return leaves(call.args[5], Slot)  # the dropout mask, which no other code can see
    return call.slots if name in _SAVE_OPERANDS else []


def saved_inputs(fragment: Fragment, differentiable: Collection[int]) -> set[tuple[int, int]]:
    """Each call with each input that its backward reads again in PyTorch, and so sees with any later write."""
    count, saved = len(fragment.inputs), set()
    base = {index: index for index in range(count)}
    strided: set[int] = set()
    for at, call in enumerate(fragment.calls):
        name = operator_name(call.target)
        if name in VIEWS and (source := call.slots[0].index) in base:
            # A reshape may copy a strided view, and a product one of more than two axes.
            if source not in strided if name in RESHAPING else len(call.meta.shape) <= 2:
                base[count + at] = base[source]
            if name not in RESHAPING:
                strided.add(count + at)
        elif count + at in differentiable:
            operands = _saved_operands(call, fragment, differentiable)
            saved |= {(at, base[slot.index]) for slot in operands if slot.index in base}
    return saved
