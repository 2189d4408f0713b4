"""Reads a Dynamo graph as a pure function, cuts it into the regions of training, and refuses what no rule can write.

A write makes a new value, and `no_grad` detaches. Training leaves both to PyTorch, since other code can see them.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals import tracing
from ortlab._engine.lower.lowering import refusal
from ortlab._engine.lower.table import RULES
from ortlab._engine.partition.decompositions import SCATTERS
from ortlab._engine.partition.mask_formulas import fold_masks
from ortlab._engine.partition.nodes import (
    as_tensor,
    example_of,
    name_of,
    origin_of,
    pass_floats_as_tensors,
    same_storage,
)
from ortlab._engine.partition.ops import Kind, Op, Storage, Trace, Value
from ortlab._engine.partition.reading import Reader
from ortlab._engine.partition.regions import Site, partition, site_of
from ortlab._engine.partition.templates import Template
from ortlab._engine.providers.file import FILE
from ortlab._ir.dims import is_static, numel
from ortlab._ir.fragment import ALLOCATIONS

from .randomness import Draw
from .tracing import WholeCall

aten = torch.ops.aten
_WITHOUT_EFFECT = {"_assert_async", "_assert", "_check", "_check_with", "retain_grad"}
_ASSIGNMENTS = {operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv}
_OWN_INVERSES = {"transpose", "t", "mT", "numpy_T"}


class _FunctionalReader(Reader):
    """A reader that follows views, so that it can turn any write into new values."""

    def __init__(self, call: WholeCall) -> None:
        super().__init__(call.graph, call.operands)
        self.refusal = call.refusal
        self.tracks_gradients = True
        self.views: dict[Value, Op] = {}

    def call(self, node: fx.Node) -> Any:
        if node.target is tracing.SET_GRAD_ENABLED:
            self.tracks_gradients = bool(node.args[0])
            return None
        if name_of(node) in _WITHOUT_EFFECT:
            return None
        if node.target is torch.Size:
            return tuple(self.resolve(node.args[0]))
        if node.target is as_tensor and isinstance(number := example_of(node.all_input_nodes[0]), torch.SymFloat):
            return self.add(node, as_tensor, (number.node.expr,), self.describe(example_of(node), (Storage(),)))
        if name_of(node) == "bernoulli_" and (drawn := self.drawn_in_place(node)):
            return drawn
        result = super().call(node)
        self.epoch = 0  # no write keeps operators from joining one region, since none is left
        return result

    def drawn_in_place(self, node: fx.Node) -> Value | None:
        """`x.new_empty(shape).bernoulli_(p)`, as stochastic depth is written. None if the tensor has views."""
        old: Value = self.resolve(node.args[0])
        chance = node.args[1] if len(node.args) > 1 else node.kwargs.get("p", 0.5)
        holders = self.holders[old.storages[0]]
        if not isinstance(chance, float) or any(self.values[each] is not old for each in holders):
            return None
        new = self.add(node, aten.bernoulli.p, (old, chance, None), old)
        self.values.update(dict.fromkeys(holders, new))
        self.holders[new.storages[0]] = list(holders)
        return new

    def add(self, node: fx.Node, target: Any, args: tuple[Any, ...], like: Value, is_view: bool = False) -> Value:
        """Appends a call whose result has the type of `like`."""
        result = Value(like.meta, args[0].storages if is_view else (Storage(),))
        name = tracing.operator_name(target)
        op = Op(Kind.ORT, name, target, args, None, result, origin_of(node), epoch=0, is_view=is_view)
        self.trace.ops.append(op)
        if is_view:
            self.views[result] = op
        return result

    def inline(self, node: fx.Node, template: Template, operands: list[fx.Node]) -> list[Value]:
        start = len(self.trace.ops)
        slots = super().inline(node, template, operands)
        ops = self.trace.ops[start:]
        # A factory such as torch.zeros ends by detaching a tensor that nothing else holds, so its result is the owner.
        unheld = {op.result for op in ops if not op.is_view}
        self.views |= {op.result: op for op in ops if op.is_view and (op.name != "detach" or op.args[0] not in unheld)}
        if not self.tracks_gradients:
            made = slots[len(operands) :]
            slots[len(operands) :] = [self.add(node, aten.detach.default, (each,), each, True) for each in made]
        return slots

    def as_written(self, node: fx.Node, template: Template | None, operands: list[fx.Node], reason: str) -> Any:
        """Training leaves this call to PyTorch. Here its operators are judged later, if the file needs them."""
        if template and not template.whole and not self.obstacle(node):
            return template.result_in(self.inline(node, template, operands))
        return super().as_written(node, template, operands, reason)

    def is_private(self, node: fx.Node, operand: fx.Node) -> bool:
        """No other code can see any tensor of a file."""
        return True

    def replace_written(self, node: fx.Node, template: Template, operands: list[fx.Node]) -> Any:
        """The write goes back through the views that lead to the tensor, and all other views are taken anew."""
        old = self.values[operands[0]]
        slots = self.inline(node, template, operands)
        holders = [each for storage in old.storages for each in self.holders.get(storage, ())]
        views = []  # between the tensor and the one that owns its memory, innermost first
        while old in self.views:
            views.append(self.views[old])
            old = views[-1].operands[0]
        is_unseen = not self.tracks_gradients or any(op.name == "detach" for op in views)
        if is_unseen and any(each.requires_grad for each in leaves(list(map(example_of, holders)), torch.Tensor)):
            reason = "it changes a tensor that needs gradients in place, out of autograd's sight"
            raise self.refusal(name_of(node), origin_of(node), reason)
        new = slots[template.first]
        for view in views:
            new = self.put_back(node, view, new)
        if new in self.views:  # from here on it is the tensor itself
            new = self.add(node, aten.clone.default, (new, None), new)
        renewed = {old: new}

        def renew(value: Value) -> Value:
            view = self.views.get(value)
            if value not in renewed and view and value.storages == old.storages:
                args = substitute(view.args, Value, renew)
                renewed[value] = self.add(node, view.target, args, value, is_view=True)
            return renewed.get(value, value)

        for holder in holders:
            self.values[holder] = substitute(self.values[holder], Value, renew)
        self.holders.setdefault(new.storages[0], []).extend(holders)
        slots[template.first] = self.values[operands[0]]
        return template.result_in(slots)

    def put_back(self, node: fx.Node, view: Op, part: Value) -> Value:
        """What the view's base holds once the view holds `part`."""
        base = view.operands[0]
        name = tracing.operator_name(view.target)
        if view.target in SCATTERS:
            return self.add(node, SCATTERS[view.target], (base, part, *view.args[1:]), base)
        if name == "narrow":
            return self.add(node, aten.slice_scatter.default, (base, part, *view.args[1:3], None, 1), base)
        if name in _OWN_INVERSES:
            return self.add(node, view.target, (part, *view.args[1:]), base)
        if name == "permute":
            order = [axis % len(base.shape) for axis in view.args[1]]
            return self.add(node, view.target, (part, list(map(order.index, range(len(order))))), base)
        if view.reason or numel(base.shape) != numel(view.result.shape):
            raise self.refusal(name_of(node), origin_of(node), f"it changes a tensor in place through {name}")
        return self.add(node, aten.reshape.default, (part, list(base.shape)), base)


def _copy_overlapping_sources(graph: fx.Graph) -> None:
    """A write may read the memory that it changes, as `x[:, 0] += 1` does when it assigns a view of x to x."""
    for node in list(graph.nodes):
        if node.target in _ASSIGNMENTS or (node.op == "call_method" and name_of(node).endswith("_")):
            tensors = [each for each in node.all_input_nodes if isinstance(example_of(each), torch.Tensor)]
            for source in (each for each in tensors[1:] if same_storage(example_of(each), example_of(tensors[0]))):
                with graph.inserting_before(node):
                    copy = graph.call_method("clone", (source,))
                copy.meta = node.meta | {"example_value": example_of(source).clone()}
                node.replace_input_with(source, copy)


class PureCall:
    """A traced call without writes, as steps, and the value in them of each tensor that has a name."""

    def __init__(self, call: WholeCall) -> None:
        pass_floats_as_tensors(call.graph.graph)
        _copy_overlapping_sources(call.graph.graph)
        reader = _FunctionalReader(call)
        trace = reader.read()
        if trace.faults:  # in training PyTorch would cover for a fault of ours
            raise next(iter(trace.faults.values()))
        fold_masks(trace)
        values: list[Any] = [*trace.inputs, *trace.outputs]
        self.traced = call
        self.batch: dict[str, Value] = {name: values[at] for name, at in call.batch.items()}
        self.state: dict[str, Value] = {key: values[at] for key, at in call.state.items()}
        self.results: dict[str, Value] = {name: values[at] for name, at in call.results.items()}

        placeholders = call.graph.graph.find_nodes(op="placeholder")
        last = {values[at]: reader.values[node] for at, node in enumerate(placeholders)}
        written = {storage for op in trace.ops for storage in op.writes}  # running statistics keep their values
        changed = {old for old, new in last.items() if old.storages and (new is not old or written & set(old.storages))}
        self.writes_elsewhere = any(values[at] in changed for at in call.unnamed)
        # What the model's tensors hold once the call has ended, for those that it changes.
        self.final: dict[str, Value] = {key: last[value] for key, value in self.state.items() if value in changed}
        self.final |= {key: values[at] for key, at in call.replaced.items()}

        self.steps = _steps(call, trace, [*self.results.values(), *self.final.values()])
        self.metas = {meta for each in self.steps if isinstance(each, Site) for meta in each.fragment.metas}
        read = {value for each in self.steps for value in each.operands}.union(self.results.values())
        self.constants = {values[at]: call.operands[at] for at in call.unnamed if values[at] in read}


def _steps(call: WholeCall, trace: Trace, results: list[Value]) -> list[Site | Op]:
    """What a file computes, in order. An Op among them is a random draw, or a number that follows from sizes.

    Only what the results need is judged, so a metric that the model computes on the side does no harm.
    """
    draws = 0
    for op in trace.ops:
        if op.kwargs is None and (draw := Draw.of(draws, op.target, op.args)):
            op.target, op.operands = draw, []
            draws += 1
        elif op.kwargs is None and op.name in ALLOCATIONS:  # ONNX has no memory without values
            op.target, op.args, op.operands = aten.zeros.default, (list(op.result.shape),), []
    ops = _needed(trace.ops, results)
    for op in ops:
        op.result.order = None  # strides mean nothing in a file
        if op.result.meta and op.result.dtype == torch.int32:  # rules have only one type of integer
            op.result.meta = replace(op.result.meta, dtype=torch.int64)
        op.kind = Kind.ORT if _needs_rule(op) else Kind.GLUE
        if op.kind is Kind.ORT:
            _require_rule(call, op)
    steps = partition(replace(trace, ops=ops, outputs=results))
    # A view that training would leave to PyTorch becomes a region of one call.
    return [site_of([each]) if isinstance(each, Op) and _needs_rule(each) else each for each in steps]


def _needs_rule(op: Op) -> bool:
    return not isinstance(op.target, Draw) and op.target is not as_tensor


def _needed(ops: Sequence[Op], results: Sequence[Value]) -> list[Op]:
    """The operators that the results follow from, and those that write to an input or to memory that is needed."""
    kept = []
    values = set(results)
    storages = {storage for value in results for storage in value.storages}
    for op in reversed(ops):
        if op.result in values or any(storage.is_input or storage in storages for storage in op.writes):
            kept.append(op)
            values.update(op.operands)
            storages.update(storage for value in op.operands for storage in value.storages)
    return kept[::-1]


def _require_rule(call: WholeCall, op: Op) -> None:
    reason = op.reason
    if op.kwargs is not None:  # it is a call as the user wrote it, not one of ATen
        reason = reason or "ortlab cannot see which operators it runs"
    elif reason:  # it is asked again, since it may have been refused only for its int32
        fragment = site_of([op]).fragment
        reason = refusal(fragment.calls[0], fragment.inputs, FILE)
    if reason:
        takes_number = any(value.meta is None for value in op.operands)
        is_about_sizes = takes_number or (op.target in RULES and not all(is_static(x.shape) for x in op.operands))
        raise call.refusal(op.name, op.origin, reason, is_about_sizes)
