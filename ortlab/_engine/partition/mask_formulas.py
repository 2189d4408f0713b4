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
_MASKS, _FORMULA = 3, 4  # among the arguments of attention
_BROADCASTS = {"expand", "expand_as", "broadcast_to", "alias"}


def _is_square(value: Value) -> bool:
    return value.meta is not None and len(value.shape) >= 2 and 1 not in value.shape[-2:]


def _only_broadcasts(op: Op) -> bool:
    source = op.operands[0].shape
    adds_leading_axes = op.name == "unsqueeze" and op.result.shape[1:] == source
    return op.is_view and (op.name in _BROADCASTS or adds_leading_axes)


class _Folder:
    """Collects the elementwise calls on integers and booleans from which one mask is made."""

    def __init__(self, makers: dict[Value, Op]) -> None:
        self.makers = makers
        self.parts: dict[Value, None] = {}
        self.steps: dict[Value, Op] = {}

    def fold(self, value: Value) -> Value:
        """Returns the part or the step's result that stands for the value."""
        op = self.makers.get(value)
        if value in self.steps:
            return value
        if op and _is_square(value) and self.can_move(op):
            if _only_broadcasts(op):
                return self.fold(op.operands[0])
            if is_aten(op.target) and torch.Tag.pointwise in op.target.tags and not leaves(op.args, sympy.Expr):
                self.steps[value] = replace(op, args=substitute(op.args, Value, self.fold))
                return value
        self.parts[value] = None
        return value

    def can_move(self, op: Op) -> bool:
        return bool(op.operands) and all(
            not value.dtype.is_floating_point and all(storage.last_write < 0 for storage in value.storages)
            for value in (*op.operands, op.result)
        )

    def formula(self) -> pure.MaskFormula:
        slots = {value: Slot(index) for index, value in enumerate([*self.parts, *self.steps])}
        return pure.MaskFormula(
            tuple(
                Call(op.target, substitute(op.args, Value, slots.__getitem__), Meta(value.dtype, (), value.device))
                for value, op in self.steps.items()
            )
        )


def makers_in(trace: Trace) -> dict[Value, Op]:
    return {op.result: op for op in trace.ops if op.kind is Kind.ORT}


def formula_of(mask: Value, makers: dict[Value, Op]) -> tuple[list[Value], pure.MaskFormula]:
    """The parts of a mask, and how they combine."""
    folder = _Folder(makers)
    folder.fold(mask)
    return list(folder.parts), folder.formula()


def fold_masks(trace: Trace) -> None:
    makers = makers_in(trace)
    for at, op in enumerate(trace.ops):
        if op.kind is Kind.ORT and op.target is pure.attention and op.args[_MASKS]:
            (mask,) = op.args[_MASKS]
            size = numel(mask.shape[-2:])
            if not isinstance(size, int) or size > _SMALL_MASK:
                trace.ops[at] = replace(
                    op, args=(*op.args[:_MASKS], *formula_of(mask, makers), *op.args[_FORMULA + 1 :])
                )
