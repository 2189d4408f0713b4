"""Cuts a pure trace into the regions that training would run, and refuses what no rule can write."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ortlab._base.nested import substitute
from ortlab._engine.lower.lowering import refusal
from ortlab._engine.lower.table import RULES
from ortlab._engine.partition.nodes import as_tensor
from ortlab._engine.partition.ops import Kind, Op, Trace, Value
from ortlab._engine.partition.regions import ANY_STRIDES, Site, partition
from ortlab._engine.providers.file import FILE
from ortlab._ir.dims import is_static
from ortlab._ir.fragment import Call, Fragment, Meta, Slot

from .draws import Draw
from .pure_reading import Unwritable

_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}


@dataclass(frozen=True, slots=True)
class Agenda:
    """What a file computes, in order. An Op among them is a random draw, or a number that follows from sizes."""

    in_order: list[Site | Op]
    draws: dict[Op, Draw]


def plan_agenda(trace: Trace, results: Sequence[Value]) -> Agenda:
    """Only what the results need is judged, so a metric that the model computes on the side does no harm."""
    draws: dict[Op, Draw] = {}
    for op in trace.ops:
        if op.kwargs is None and (draw := Draw.of(len(draws), op.target, op.args)):
            draws[op], op.operands = draw, []
        elif op.kwargs is None and op.name in _ALLOCATIONS:  # ONNX has no memory without values
            op.target, op.args, op.operands = torch.ops.aten.zeros.default, (list(op.result.shape),), []
    ops = _needed(trace.ops, results)
    for op in ops:
        op.result.order = None  # strides mean nothing in a file
        if op.result.meta and op.result.dtype == torch.int32:  # rules have only one type of integer
            op.result.meta = replace(op.result.meta, dtype=torch.int64)
    for op in ops:
        op.kind = Kind.GLUE if op in draws or op.target is as_tensor else Kind.ORT
        if op.kind is Kind.ORT:
            _require_rule(op)
    in_order: list[Site | Op] = []
    for each in partition(replace(trace, ops=ops, outputs=list(results))):
        is_ready = isinstance(each, Site) or each in draws or each.target is as_tensor
        in_order.append(each if is_ready else _site_of(each))  # type: ignore[arg-type]
    return Agenda(in_order, draws)


def _needed(ops: Sequence[Op], results: Sequence[Value]) -> list[Op]:
    """The operators that the results follow from, and those that write to an input or to memory that is needed."""
    values, kept = set(results), []
    storages = {storage for value in results for storage in value.storages}
    for op in reversed(ops):
        if op.result in values or any(storage.is_input or storage in storages for storage in op.writes):
            kept.append(op)
            values.update(op.operands)
            storages.update(storage for value in op.operands for storage in value.storages)
    return kept[::-1]


def _require_rule(op: Op) -> None:
    reason = op.reason
    if op.kwargs is not None:  # it is a call as the user wrote it, not one of ATen
        reason = reason or "ortlab cannot see which operators it runs"
    elif reason:  # it is asked again, since it may have been refused only for its int32
        fragment = _site_of(op).fragment
        reason = refusal(fragment.calls[0], fragment.inputs, FILE)
    if reason:
        takes_number = any(value.meta is None for value in op.operands)
        is_about_sizes = takes_number or (op.target in RULES and not all(is_static(x.shape) for x in op.operands))
        raise Unwritable(op.name, op.origin, reason, is_about_sizes)


def _site_of(op: Op) -> Site:
    """A region of one call, for a view that training would leave to PyTorch."""
    slots = {value: Slot(index) for index, value in enumerate(dict.fromkeys(op.operands))}
    *inputs, result = (Meta(value.dtype, value.shape, value.device) for value in (*slots, op.result))
    call = Call(ANY_STRIDES.get(op.target, op.target), substitute(op.args, Value, slots.__getitem__), result)
    return Site(Fragment(tuple(inputs), (call,)), list(slots), op.result, (op.origin,), (0,), None, ())
