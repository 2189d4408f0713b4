"""Rewrites a trace so that its products run only on the rows that something visible depends on.

Those rows are packed into a matrix, whose height is one more symbolic size. Operators that work row by row take and
give packed values. Any other gets all rows again, with a copy of some live row in each place that does not matter.
"""

from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.lower import pure
from ortlab._engine.partition.ops import Kind, Op, Storage, Trace, Value
from ortlab._ir.dims import Dim, is_static, numel, tidy
from ortlab._ir.fragment import MATRIX_PRODUCTS, Meta

from .liveness import Liveness, LivenessAnalysis, is_pointwise, is_reshape, is_untouched, rows_argument

_LEAST_WORK = 1 << 11  # multiply-adds of the largest product for one row, below which packing costs more
_FEWEST_ROWS = 16


@dataclass(frozen=True, slots=True)
class PackedRows:
    """One set of live rows. `indices` and `places` are further inputs of the packed trace."""

    count: sympy.Symbol
    total: Dim
    indices: Value
    places: Value


def _has_rows_first(value: Value, live: Liveness) -> bool:
    rank = len(value.shape)
    return live.axis <= 1 and rank == live.axis + 2 and live.fits(value.shape) and value.order is None


def _operands_with_rows(op: Op, live: Liveness) -> list[Value] | None:
    """None unless the operator can run on packed rows."""
    if op.kind is not Kind.ORT or op.writes or not _has_rows_first(op.result, live):
        return None
    if not all(map(is_untouched, op.operands)) or (leaves(op.args, sympy.Expr) and not is_reshape(op)):
        return None
    if is_reshape(op):
        return [op.args[0]] if op.args[0].shape[-1:] == op.result.shape[-1:] and len(op.args[0].shape) <= 3 else None
    if rows := rows_argument(op):
        return [rows] if op.operands.count(rows) == 1 else None
    if not is_pointwise(op) or op.is_view:
        return None
    with_rows = [value for value in op.operands if len(value.shape) > 1]
    return with_rows if with_rows and all(each.shape[:-1] == op.result.shape[:-1] for each in with_rows) else None


class Packing:
    """Writes `trace`, the second form of a trace, for calls on which it saves work."""

    def __init__(self, trace: Trace, analysis: LivenessAnalysis) -> None:
        self.trace = Trace(list(trace.inputs), [], trace.outputs, trace.symbols)
        self.rows: dict[Liveness, PackedRows] = {}
        self._packed: dict[tuple[Value, PackedRows], Value] = {}
        self._only_packed: dict[Value, PackedRows] = {}
        for op in trace.ops:
            live = analysis.of.get(op.result)
            with_rows = _operands_with_rows(op, live) if live else None
            # Packing starts at a product, and goes on for as long as it can.
            if live and with_rows and (_is_product(op) or any(each in self._only_packed for each in with_rows)):
                self.on_packed_rows(op, self.rows_of(analysis.rows_for_block(live), op.result.device), with_rows)
            else:
                for value in op.operands:
                    self.unpack(value, op)
                self.trace.ops.append(replace(op))  # partitioning marks its operators
        self.spared_flops = tidy(trace.flops - self.trace.flops)  # in terms of the counts

    def add(self, user: Op, target: Any, args: tuple[Any, ...], result: Value | Meta) -> Value:
        value = result if isinstance(result, Value) else Value(result, (Storage(epoch=user.epoch, meta=result),))
        self.trace.ops.append(Op(Kind.ORT, operator_name(target), target, args, None, value, user.origin, user.epoch))
        return value

    def rows_of(self, live: Liveness, device: torch.device) -> PackedRows:
        if live not in self.rows:
            count = sympy.Symbol(f"rows_{len(self.rows)}", integer=True, positive=True)
            total = self.trace.row_totals[count] = numel([live.batch, live.length])
            inputs = [Value(Meta(torch.int64, (size,), device), (Storage(is_input=True),)) for size in (count, total)]
            self.trace.inputs += inputs
            self.rows[live] = PackedRows(count, total, *inputs)
        return self.rows[live]

    def unpack(self, value: Value, user: Op) -> None:
        if rows := self._only_packed.pop(value, None):
            args = self._packed[value, rows], rows.indices, rows.places, list(value.shape)
            self.add(user, pure.unpack_rows, args, value)

    def pack(self, value: Value, rows: PackedRows, user: Op) -> Value:
        if (value, rows) not in self._packed:
            self.unpack(value, user)
            meta = Meta(value.dtype, (rows.count, value.shape[-1]), value.device)
            self._packed[value, rows] = self.add(user, pure.pack_rows, (value, rows.indices, rows.places), meta)
        return self._packed[value, rows]

    def on_packed_rows(self, op: Op, rows: PackedRows, with_rows: list[Value]) -> None:
        packed = {value: self.pack(value, rows, op) for value in with_rows}
        for value in op.operands:
            if value not in packed:
                self.unpack(value, op)
        if is_reshape(op):
            result = packed[op.args[0]]
        else:
            args = substitute(op.args, Value, lambda value: packed.get(value, value))
            if operator_name(op.target) in ("mean", "sum"):
                args = (args[0], [-1], *args[2:])
            meta = Meta(op.result.dtype, (rows.count, op.result.shape[-1]), op.result.device)
            result = Value(meta, (Storage(epoch=op.epoch, meta=meta),))
            flops = tidy(sympy.cancel(op.flops * rows.count / rows.total))
            self.trace.ops.append(replace(op, args=args, result=result, flops=flops))
        self._packed[op.result, rows] = result
        self._only_packed[op.result] = rows


def _is_product(op: Op) -> bool:
    return operator_name(op.target) in MATRIX_PRODUCTS


def _is_worth_packing(op: Op, live: Liveness | None) -> bool:
    if not (live and _is_product(op) and (with_rows := _operands_with_rows(op, live))):
        return False
    work, rows = numel([with_rows[0].shape[-1], op.result.shape[-1]]), numel(op.result.shape[:-1])
    return not (is_static([work]) and work < _LEAST_WORK) and not (is_static([rows]) and rows < _FEWEST_ROWS)


def packing_of(trace: Trace) -> Packing | None:
    """The packed form of a trace, or None if every row of every product is always live."""
    analysis = LivenessAnalysis(trace)
    is_worthwhile = any(_is_worth_packing(op, analysis.of.get(op.result)) for op in trace.ops)
    return Packing(trace, analysis) if is_worthwhile else None
