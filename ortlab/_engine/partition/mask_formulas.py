"""Hands attention the formula of a large mask in place of the mask, which would be quadratic in length.

While it is traced, transformers writes out masks that it would otherwise leave to `is_causal`.
"""

from dataclasses import replace

import sympy
import torch

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals.tracing import is_aten
from ortlab._engine.lower import pure
from ortlab._ir.dims import numel
from ortlab._ir.fragment import Call, Meta, Slot

from .ops import Kind, Op, Trace, Value

_SMALL_MASK = 1 << 24  # elements, up to which it is quicker to make a mask once for all layers
_BROADCASTS = {"expand", "expand_as", "broadcast_to", "alias"}


def _is_square(value: Value) -> bool:
    return value.meta is not None and len(value.shape) >= 2 and 1 not in value.shape[-2:]


def _only_broadcasts(op: Op) -> bool:
    source = op.operands[0].shape
    adds_leading_axes = op.name == "unsqueeze" and op.result.shape[1:] == source
    return op.is_view and (op.name in _BROADCASTS or adds_leading_axes)


def _can_move(op: Op) -> bool:
    values = *op.operands, op.result
    return bool(op.operands) and all(not each.dtype.is_floating_point and each.is_intact for each in values)


def formula_of(mask: Value, makers: dict[Value, Op]) -> tuple[list[Value], pure.MaskFormula]:
    """The parts of a mask, and the elementwise calls on integers and booleans that combine them."""
    parts: dict[Value, None] = {}
    steps: dict[Value, Op] = {}

    def fold(value: Value) -> Value:
        """Returns the part or the step's result that stands for the value."""
        op = makers.get(value)
        if value in steps:
            return value
        if op and op.kind is Kind.ORT and _is_square(value) and _can_move(op):
            if _only_broadcasts(op):
                return fold(op.operands[0])
            if is_aten(op.target) and torch.Tag.pointwise in op.target.tags and not leaves(op.args, sympy.Expr):
                steps[value] = replace(op, args=substitute(op.args, Value, fold))
                return value
        parts[value] = None
        return value

    fold(mask)
    slots = {value: Slot(index) for index, value in enumerate([*parts, *steps])}
    calls = [
        Call(op.target, substitute(op.args, Value, slots.__getitem__), Meta(value.dtype, (), value.device))
        for value, op in steps.items()
    ]
    return list(parts), pure.MaskFormula(tuple(calls))


def fold_masks(trace: Trace) -> None:
    makers = trace.makers()
    for at, op in enumerate(trace.ops):
        if op.kind is Kind.ORT and op.target is pure.attention:
            query, key, value, masks, _, *options = op.args
            if masks and not (isinstance(size := numel(masks[0].shape[-2:]), int) and size <= _SMALL_MASK):
                trace.ops[at] = replace(op, args=(query, key, value, *formula_of(masks[0], makers), *options))
