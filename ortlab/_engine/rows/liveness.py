"""Liveness analysis: finds the positions of each value in a trace on which anything visible depends.

It walks the trace backwards. Positions become dead where a reader takes only some: a head that reads the first token,
attention under a mask, a masked mean, a loss that ignores labels. They stay dead through whatever keeps positions
apart. The analysis gives markers, which find the live positions on each call from that call's own values.
"""

import operator
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals.tracing import is_aten, operator_name
from ortlab._engine import providers
from ortlab._engine.lower import pure
from ortlab._engine.lower.pure import MaskFormula
from ortlab._engine.partition.mask_formulas import formula_of
from ortlab._engine.partition.ops import Kind, Op, Trace, Value
from ortlab._ir.dims import Dim, Shape, numel, swapped
from ortlab._ir.fragment import RESHAPING, exact_key

_LIKE_POINTWISE = {"to", "_to_copy", "autocast", "clone", "contiguous", "alias", "dropout", "expand", "silu", "gelu"}
_ALONG_ONE_AXIS = {"slice", "narrow", "softmax", "log_softmax"}  # their second argument
_QUERIES_AT_ONCE = 128


class Marker(NamedTuple):
    """One reason for positions to be live: `mark(live, *operands)` sets them in a boolean [batch, length]."""

    mark: Any
    operands: tuple[Any, ...]  # with Values in the place of tensors, until a call


class Liveness(NamedTuple):
    """The positions of a value that matter. Each call fills in a boolean [batch, length] for them, by the markers."""

    batch: Dim | None  # None while only a loss, which sees rows, has asked
    length: Dim
    markers: frozenset[Marker]
    axis: int = 1  # of the length. Axis 0 is the batch, and may be both.

    @property
    def rows(self) -> "Liveness":
        """The same for all values that have these positions, in whatever layout."""
        return Liveness(self.batch or 1, self.length, self.markers)

    def fits(self, shape: Shape) -> bool:
        if self.axis == 0:
            return shape[:1] == (numel([self.batch or 1, self.length]),)
        return self.axis < len(shape) and (shape[0], shape[self.axis]) == (self.batch, self.length)


def is_pointwise(op: Op) -> bool:
    return operator_name(op.target) in _LIKE_POINTWISE or (is_aten(op.target) and torch.Tag.pointwise in op.target.tags)


def rows_argument(op: Op) -> Value | None:
    """The operand, if the operator works along its last axis alone and takes only weights beside it."""
    name = operator_name(op.target)
    last = len(op.result.shape) - 1
    if name == "linear" and (op.args[2] is None or len(op.args[2].shape) <= 1):  # else a bias for each position
        return op.args[0]
    if name in ("layer_norm", "rms_norm") and len(op.args[1]) == 1:
        return op.args[0]
    if name == "addmm" and len(op.args[0].shape) == 1:
        return op.args[1]
    if name in ("matmul", "mm") and len(op.args[1].shape) == 2:
        return op.args[0]
    is_reduction = (
        name in ("mean", "sum") and len(op.args) == 4 and op.args[2] and list(op.args[1] or ()) in ([-1], [last])
    )
    return op.args[0] if is_reduction else None


def is_reshape(op: Op) -> bool:
    """Where sizes are symbolic, each colon of `x[:, 0]` is a slice that takes everything."""
    name = operator_name(op.target)
    return name in RESHAPING or (name == "slice" and op.args[0].shape == op.result.shape)


class LivenessAnalysis:
    """Finds the liveness of a trace's values. One that is missing from `of` is live at every position."""

    def __init__(self, trace: Trace, unread: Collection[Value] = ()) -> None:
        """`unread` are results of the trace on which nothing is taken to depend."""
        self.of: dict[Value, Liveness] = {}
        self.known_ahead = known_ahead(trace)
        self._makers = trace.makers()
        whole = set(leaves(trace.outputs, Value)).difference(unread)
        for op in reversed(trace.ops):
            if op.result in whole or not is_untouched(op.result):
                self.of.pop(op.result, None)
            known = op if op.kind is Kind.ORT else _as_if_in_ort(op)
            passed = self._passed_on(known) if known and not op.writes else {}
            for value in op.operands:
                live, other = passed.get(value), self.of.get(value)
                if live and live.fits(value.shape) and (not other or live._replace(markers=other.markers) == other):
                    self.of[value] = live._replace(markers=live.markers | (other or live).markers)
                else:
                    whole.add(value)
        self._all_rows = {live.rows for live in self.of.values()}

    def rows_for_block(self, live: Liveness) -> Liveness:
        """With the few positions that a head reads, so that a whole block works on one set of rows."""
        alike = (each for each in self._all_rows if each[:2] == live.rows[:2])
        few = {marker for each in alike for marker in each.markers if marker.mark in (at_position, at_indices)}
        return live.rows._replace(markers=live.markers | few)

    def _marker(self, mark: Any, *operands: Any) -> frozenset[Marker]:
        return frozenset([Marker(mark, substitute(operands, Value, self.known_ahead.__getitem__))])

    def _passed_on(self, op: Op) -> dict[Value, Liveness]:
        """An operand that is left out is live everywhere, as is one that fills two roles."""
        live = self.of.get(op.result)
        found = [*(self._through(op, live) if live else ()), *self._started_by(op, live)]
        return {value: each for value, each in found if found.count((value, each)) == op.operands.count(value)}

    def _through(self, op: Op, live: Liveness) -> Iterator[tuple[Value, Liveness]]:
        name = operator_name(op.target)
        shape = op.result.shape
        args = op.args
        if is_pointwise(op) or (name == "cat" and len(args[0]) == 1):  # as into an empty cache
            yield from ((value, live) for value in op.operands if len(value.shape) == len(shape))
        elif (rows := rows_argument(op)) and live.axis < len(shape) - 1:
            yield rows, live
        elif is_reshape(op):
            yield from ((args[0], each) for each in _reshaped(live, shape, args[0].shape))
        elif name in ("transpose", "permute"):
            order = [axis % len(shape) for axis in args[1]] if name == "permute" else swapped(len(shape), *args[1:])
            if order[0] == 0:
                yield args[0], live._replace(axis=order[live.axis])
        elif name in _ALONG_ONE_AXIS | {"cat"} and args[1] % len(shape) not in (0, live.axis):
            yield from ((value, live) for value in leaves(args[0], Value))
        elif op.target is pure.attention and live.axis == 2 and len(args[0].shape) == len(shape) == 4:
            yield args[0], live

    def _started_by(self, op: Op, live: Liveness | None) -> Iterator[tuple[Value, Liveness]]:
        name, args = operator_name(op.target), op.args
        if op.target is pure.attention:
            _, key, value, parts, formula, *_ = args
            is_boolean = parts and (formula.calls or parts[0].dtype == torch.bool)
            if is_boolean and not formula.calls:  # the formula can be tried on a few queries first
                parts, formula = formula_of(parts[0], self._makers)
            if is_boolean and len(op.result.shape) == 4 and all(each in self.known_ahead for each in parts):
                mark = seen_on_a_gpu if providers.is_accelerator(key.device) else seen_by_attention
                seen = Liveness(op.result.shape[0], key.shape[-2], self._marker(mark, formula, *parts), axis=2)
                yield from ((each, seen) for each in (key, value) if len(each.shape) == 4)
        elif name == "cross_entropy_loss" and len(args[0].shape) == 2 and args[1] in self.known_ahead:
            if args[1].dtype == torch.int64:
                yield args[0], Liveness(None, args[0].shape[0], self._marker(where_other_than, args[4], args[1]), 0)
        elif not (live and is_pointwise(op)):
            x = next((value for value in op.operands if len(value.shape) == 3 and value not in self.known_ahead), None)
            if x and (markers := self._read_in_part(x, name, args)):
                yield x, Liveness(x.shape[0], x.shape[1], markers)

    def _read_in_part(self, x: Value, name: str, args: tuple[Any, ...]) -> frozenset[Marker] | None:
        """The positions that an operator reads of a [batch, length, width] operand, if it reads only some."""

        def flags(value: object) -> bool:
            return isinstance(value, Value) and value in self.known_ahead and value.shape == (*x.shape[:2], 1)

        if name == "select" and args[1] % 3 == 1 and isinstance(args[2], int):
            return self._marker(at_position, args[2])
        if name == "index" and x is args[0] and len(args[1]) == 2 and all(each in self.known_ahead for each in args[1]):
            return self._marker(at_indices, *args[1])
        if name == "mul" and (mask := next(filter(flags, args), None)):
            return self._marker(where_other_than, 0, mask)
        if name == "masked_fill" and x is args[0] and flags(args[1]):
            return self._marker(where_other_than, 1, args[1])
        return None


def _as_if_in_ort(op: Op) -> Op | None:
    """Attention, a loss or a lookup that a provider leaves to PyTorch, with the arguments that the analysis reads."""
    if op.kwargs is None or not all(map(is_untouched, (op.result, *op.operands))):
        return None

    def argument(at: int, name: str, default: Any = None) -> Any:
        return op.args[at] if at < len(op.args) else (op.kwargs or {}).get(name, default)

    if op.target is functional.scaled_dot_product_attention:
        query, key, value, mask = map(argument, range(4), ("query", "key", "value", "attn_mask"))
        return replace(op, target=pure.attention, args=(query, key, value, [mask] if mask else [], MaskFormula()))
    if op.target is functional.cross_entropy:
        args = argument(0, "input"), argument(1, "target"), None, None, argument(4, "ignore_index", -100)
        return replace(op, target=torch.ops.aten.cross_entropy_loss.default, args=args)
    indices = op.args[1] if op.target is operator.getitem and isinstance(op.args[1], tuple) else [None]
    is_lookup = all(isinstance(each, Value) and each.dtype == torch.int64 for each in indices)
    return replace(op, target=torch.ops.aten.index.Tensor) if is_lookup else None


def _reshaped(live: Liveness, result: Shape, source: Shape) -> list[Liveness]:
    """The liveness of a reshape's source, if positions keep their place in memory."""
    inner = numel(result[live.axis + 1 :])
    for axis in range(len(source)):
        found = live._replace(axis=axis)
        if live.batch is None and axis == 1 and numel(source[:2]) == live.length:
            found = found._replace(batch=source[0], length=source[1])
        if (axis == 0 or found.batch) and found.fits(source) and numel(source[axis + 1 :]) == inner:
            return [found]
    return []


def is_untouched(value: Value) -> bool:
    return value.meta is not None and all(each.last_write < 0 and not each.exposed for each in value.storages)


def gradient_rows(trace: Trace) -> tuple[dict[Value, Liveness], list[Value]]:
    """The rows at which the gradient of a loss can reach each value, and the results that must get no other."""
    results = [each for each in leaves(trace.outputs, Value) if each.meta and each.dtype.is_floating_point]
    in_ort = {op.result for op in trace.ops if op.kind is Kind.ORT and not op.is_view}
    watched = [each for each in results if each.shape and each in in_ort and each.order is None]
    found = LivenessAnalysis(trace, watched).of if any(not each.shape for each in results) else {}
    rows = {}
    for value, live in found.items():
        in_memory = value.order or range(len(value.shape))
        if value in in_ort and list(in_memory[: 2 if live.axis else 1]) == sorted({0, live.axis}):
            rows[value] = live.rows
    return rows, watched


def known_ahead(trace: Trace) -> dict[Value, Value]:
    """Values that follow from integer and boolean inputs alone. They take no gradient, and can be computed first.

    Each maps to the first that equals it, so that layers which derive one mask each still share their markers.
    """
    inputs = (value for value in trace.inputs if is_untouched(value) and not value.dtype.is_floating_point)
    known = {value: value for value in inputs if not value.obstacle or providers.is_accelerator(value.device)}
    firsts: dict[Hashable, Value] = {}
    for op in trace.ops:
        is_pure = (op.kind is Kind.ORT or op.is_view or op.is_repeatable) and not op.writes
        if is_pure and is_untouched(op.result) and all(value in known for value in op.operands):
            key = op.target, exact_key(substitute([op.args, op.kwargs], Value, known.__getitem__))
            known[op.result] = firsts.setdefault(key, op.result)
    return known


def at_position(live: Tensor, position: int) -> None:
    live[:, position] = True


def seen_by_attention(live: Tensor, formula: MaskFormula, *parts: Tensor) -> None:
    parts = tuple(each.reshape((1,) * (4 - each.dim()) + each.shape) for each in parts)
    queries = max(each.shape[2] for each in parts)
    for end in range(queries, 0, -_QUERIES_AT_ONCE):  # under a causal mask, the last see most
        rows = slice(max(end - _QUERIES_AT_ONCE, 0), end)
        live |= formula.for_queries(parts, rows).view(torch.uint8).amax((1, 2)).bool()
        if live.all():
            return


def seen_on_a_gpu(live: Tensor, formula: MaskFormula, *parts: Tensor) -> None:
    """cuDNN's attention lets a query that may see no key see them all."""
    mask = formula(parts)
    mask = mask.reshape((1,) * (4 - mask.dim()) + mask.shape)
    live |= (mask | ~mask.any(3, keepdim=True)).any((1, 2))


def where_other_than(live: Tensor, value: int, flags: Tensor) -> None:
    """The flags have one entry for each position, as a mask or labels do."""
    live |= (flags != value).reshape(live.shape)


def at_indices(live: Tensor, samples: Tensor, positions: Tensor) -> None:
    """An index that is out of range is left for its own operator to refuse."""
    live[samples % live.shape[0], positions % live.shape[1]] = live.new_ones(())
