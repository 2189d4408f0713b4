"""Groups the operators that ORT can run into regions with one result each.

With one result, an unused head gets no gradient and any visible value can be differentiated against, as in PyTorch.
"""

import math
from dataclasses import dataclass, field

import torch

from ortlab._base.nested import leaves, substitute
from ortlab._engine.lower.lowering import index_ranges
from ortlab._engine.lower.table import overload
from ortlab._engine.origins import Origin, Scope
from ortlab._ir.dims import Dim
from ortlab._ir.fragment import Call, Fragment, Meta, Slot
from ortlab._step.blocks import blocks_of

from .ops import Kind, Op, Storage, Trace, Value

MAX_REGION_OPERATORS = 400
aten = torch.ops.aten
ANY_STRIDES = {
    aten.view.default: aten.reshape.default,
    overload("_unsafe_view"): aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


@dataclass(eq=False)
class Site:
    """One place in a trace where a fragment runs."""

    fragment: Fragment
    operands: list[Value]
    result: Value
    origins: tuple[Origin, ...]  # one for each call of the fragment
    flops: tuple[Dim, ...]  # likewise; a view has none
    restore: tuple[int, ...] | None  # the permutation that gives the result PyTorch's strides
    copied: tuple[int, ...]  # operands that are overwritten later, so the stash needs its own

    @property
    def operators(self) -> int:
        return sum(flops != 0 for flops in self.flops)

    def modules(self, scope: Scope) -> tuple[str, ...]:
        """The path of the module of each call."""
        return tuple(map(scope.module_of, self.origins))


@dataclass(eq=False)
class _Group:
    """The operators of one future site, while partitioning collects them."""

    position: int
    block: str
    members: list[Op] = field(default_factory=list)  # last first


def _deadlines(ops: list[Op]) -> list[float]:
    """For each operator, the position of the next one that it cannot be moved past."""
    next_write: dict[object, float] = {}
    next_read: dict[object, float] = {}
    next_effect = math.inf  # a draw or a write, which must not happen if an earlier operator raises
    deadlines = []
    for position in reversed(range(len(ops))):
        op = ops[position]
        reads: list[object] = [storage for value in op.operands for storage in value.storages]
        # Two inputs that were apart when the graph was traced may share memory on another call.
        reads += [value.dtype for value in op.operands if value.meta and _is_activation_input(value.storages)]
        writes: list[object] = list(op.writes)
        if op.result.meta and _is_activation_input(op.writes):
            writes.append(op.result.dtype)
        conflicts = [next_write.get(key, math.inf) for key in reads] + [next_read.get(key, math.inf) for key in writes]
        deadlines.append(min([*conflicts, next_effect if _may_raise(op) else math.inf]))
        if op.kind is not Kind.ORT and (op.writes or op.draws):
            next_effect = position
        next_write.update(dict.fromkeys(writes, position))
        next_read.update(dict.fromkeys(reads, position))
    return deadlines[::-1]


def _may_raise(op: Op) -> bool:
    """Whether PyTorch refuses some of the values that its operands may hold."""
    is_checked = op.kind is Kind.ORT and bool(index_ranges(op.target, op.args))
    return is_checked or op.target is aten.binary_cross_entropy.default


def _is_activation_input(storages: tuple[Storage, ...]) -> bool:
    return any(storage.is_input and not storage.resident for storage in storages)


def partition(trace: Trace) -> list[Op | Site]:
    """What runs, in order. An operator joins the region of its users if they all share one."""
    ops = trace.ops
    blocks = blocks_of(op.origin.modules for op in ops)  # regions end at repeated blocks
    deadlines = _deadlines(ops)
    visible = set(leaves(trace.outputs, Value))  # these must exist as tensors in PyTorch
    users: dict[Value, dict[_Group, None]] = {}
    steps: list[Op | _Group] = []
    # PyTorch's attention lays its result out so that the usual transpose is free. ORT would copy it twice.
    attended = {op.result for op in ops if op.kind is Kind.TORCH and op.name == "scaled_dot_product_attention"}
    for position in reversed(range(len(ops))):
        op = ops[position]
        block = blocks[op.origin.modules]
        groups = list(users.get(op.result, ()))
        checked = [each.index for each in index_ranges(op.target, op.args)] if op.kind is Kind.ORT else []
        if op.kind is Kind.ORT and not (groups or op.result in visible or op.writes or checked):
            continue
        joins = (
            op.result not in visible
            and not _protects_input(op)
            and not (op.is_view and attended.intersection(op.operands))
            and all(
                ops[group.position].epoch == op.epoch
                and group.block == block
                and group.position < deadlines[position]
                and len(group.members) < MAX_REGION_OPERATORS
                for group in groups
            )
        )
        if op.kind is Kind.ORT and op.is_view and not (joins and op.result.is_intact):
            op.kind = Kind.GLUE  # a view that others can see must share its base's memory
        if op.kind is not Kind.ORT:
            steps.append(op)
            visible.update(op.operands)
            continue
        if not op.is_view and not (joins and len(groups) == 1):
            groups = [_Group(position, block)]
            steps.extend(groups)
        visible.update(checked, (value for value in op.operands if set(value.storages) & set(op.writes)))
        for group in groups:
            group.members.append(op)
            for value in op.operands:
                users.setdefault(value, {})[group] = None
    return [site_of(step.members[::-1], step.position) if isinstance(step, _Group) else step for step in steps[::-1]]


def _protects_input(op: Op) -> bool:
    """Inside a region the copy would be dropped, and the stash would hold what the user means to overwrite."""
    return op.target is aten.clone.default and any(storage.is_input for storage in op.operands[0].storages)


def site_of(members: list[Op], position: float = math.inf) -> Site:
    """The operators as one region, which runs at this position of their trace."""
    made = {op.result for op in members}
    operands = list(dict.fromkeys(value for op in members for value in op.operands if value not in made))
    slots = {value: Slot(index) for index, value in enumerate([*operands, *(op.result for op in members)])}
    calls = []
    for op in members:
        # An input need not have the strides that made a `view` possible, when PyTorch runs the fragment.
        target = ANY_STRIDES.get(op.target, op.target)
        calls.append(Call(target, substitute(op.args, Value, slots.__getitem__), op.result.tensor))
    origins = [op.origin for op in members]
    result = members[-1].result
    restore = None
    if result.order:
        in_memory = Meta(result.dtype, tuple(result.shape[axis] for axis in result.order), result.device)
        calls.append(Call(aten.permute.default, (slots[result], list(result.order)), in_memory))
        origins.append(origins[-1])
        restore = tuple(map(result.order.index, range(len(result.order))))
    updated = {storage for op in members for storage in op.writes}
    copied = tuple(
        index
        for index, value in enumerate(operands)
        if any(storage.last_write > position and storage not in updated for storage in value.storages)
    )
    flops = (*(op.flops for op in members), 0)[: len(calls)]
    fragment = Fragment(tuple(value.tensor for value in operands), tuple(calls))
    return Site(fragment, operands, result, tuple(origins), flops, restore, copied)
