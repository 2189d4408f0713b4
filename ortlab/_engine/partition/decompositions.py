"""Runs one node on fake tensors, and breaks its ATen calls down into those that the rules can write.

A call is decomposed if it has several results, draws random numbers, writes in place, or has no rule of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals import tracing
from ortlab._base.torch_internals.fake_results import fake_result
from ortlab._engine import providers
from ortlab._engine.lower import pure
from ortlab._engine.lower.lowering import refusal
from ortlab._engine.lower.table import RULES, overload, why_unlisted
from ortlab._engine.providers import draw_mask
from ortlab._ir.dims import broadcast, tidy
from ortlab._ir.fragment import Call, Slot
from ortlab._ir.precision import FLOATS

from .nodes import meta_of, obstacle_of, order_of, same_storage
from .templates import CHANGING_NUMBER, RuleFault, Template, TemplateStep, count_flops, has_known_cost, own_fault

aten = torch.ops.aten
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # unrolled, they would be several times slower
_LARGEST_LITERAL = 4096
_UPDATE_STATISTICS = {"batch_norm", "native_batch_norm", "instance_norm"}  # which their schemas do not say
SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


class Decomposer:
    """Writes one node's template. Each of its ATen calls is recorded as it is, or as other calls."""

    def __init__(self, tensors: Sequence[Tensor], owns_first: bool, device_type: str, autocasts: bool) -> None:
        self.template = Template()
        self.inputs = list(tensors)
        self.tensors = list(tensors)  # by slot
        self.slots = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.owns_first = owns_first  # a write to the first tensor is made pure
        self.device_type = device_type  # whose autocast counts
        self.autocasts = autocasts  # it is on, and the program does not itself ask for another dtype
        self.grad_enabled = torch.is_grad_enabled()

    def trace(self, run: Callable[[], Any], fake_mode: Any, expected: Any) -> Template:
        """Records the ATen calls that `run` makes on fake tensors. `expected` is Dynamo's own example of the result."""
        with tracing.intercept_aten(fake_mode, self.handle):
            result = run()
        if expected is not None and _outline(result) != _outline(expected):
            self.keep_whole("the shape or dtype of its result is uncertain")
        self.template.result = substitute(result, Tensor, self.slot)
        self.template.first = self.slot(self.inputs[0]).index if self.inputs else 0
        return self.template

    def handle(self, target: Any, args: list[Any]) -> Any:
        name = tracing.operator_name(target)
        if torch.is_grad_enabled() != self.grad_enabled:
            self.keep_whole("it switches gradients on or off")
        if written := leaves([args[at] for at in tracing.written_arguments(target)], Tensor):
            return self.overwrite(target, args, written)
        result = fake_result(target, args)
        is_conversion = target is aten.to.dtype and args[0].dtype != result.dtype
        if self.autocasts and is_conversion and {args[0].dtype, result.dtype} <= FLOATS:
            return self.record(pure.autocast, [args[0], result.dtype], result)
        if name in _DECOMPOSITIONS and (found := _DECOMPOSITIONS[name](self, target, args, result)) is not None:
            return found
        if target not in RULES and name not in _RECURRENT and leaves(result, Tensor):
            definition = _DEFINITIONS.get(target) or tracing.definition_of(target)
            if definition and (found := self.expand(name, lambda: definition(*args))) is not None:
                return found
        return self.record(target, args, result)

    def keep_whole(self, reason: str) -> None:
        self.template.whole = self.template.whole or reason

    def slot(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self.slots:
            self.keep_whole("it makes a tensor in a way that ortlab cannot follow")
        return Slot(self.slots.get(id(tensor), 0))

    def record(self, target: Any, args: Sequence[Any], result: Any, name: str = "") -> Any:
        name = name or tracing.operator_name(target)
        operands = leaves(args, Tensor)
        shared = [each for each in operands if isinstance(result, Tensor) and same_storage(each, result)]
        flops = 0 if shared else count_flops(name, args, result)
        self.template.flops += flops
        self.template.is_counted &= has_known_cost(target)
        tracked = name in _UPDATE_STATISTICS and args[5]
        updates = tuple(self.slot(each).index for each in leaves(args[3:5], Tensor)) if tracked else ()
        if not isinstance(result, Tensor):
            self.template.written |= set(updates)
            self.keep_whole(why_unlisted(target))
            return result
        if shared and shared[0] is result:
            return result
        plain = substitute(tuple(args), torch.SymInt, lambda size: tidy(tracing.to_dim(size)))
        call = Call(target, substitute(plain, Tensor, self.slot), meta_of(result))
        if leaves(args, torch.SymFloat | torch.SymBool):
            self.keep_whole(CHANGING_NUMBER)
        obstacle = next(filter(None, map(obstacle_of, [*operands, result])), "") or self.template.whole
        metas = [meta_of(tensor) for tensor in self.tensors]
        try:
            reason = obstacle or refusal(call, metas, providers.for_device(call.meta.device))
        except Exception as error:
            raise RuleFault from error
        view_of = self.slot(shared[0]).index if shared else None
        self.template.steps.append(TemplateStep(call, name, order_of(result), view_of, reason, flops, updates))
        self.slots[id(result)] = len(self.tensors)
        self.tensors.append(result)
        return result

    def expand(self, name: str, run: Callable[[], Any]) -> Any:
        """Keeps what `run` records, under one name, only if ORT can run all of it. Otherwise returns None."""
        template = self.template
        slots = self.slots
        count = len(self.tensors)
        self.template = replace(template, steps=list(template.steps))
        self.slots = dict(slots)
        try:
            with tracing.Interceptor(self.handle), tracing.autocast_reached(self.device_type, self.autocasts):
                result = run()
        except Exception as error:  # a definition may need sizes or values that fake tensors lack
            if own_fault(error):
                raise
            result = None
        steps = self.template.steps
        start = len(template.steps)
        is_followed = all(id(each) in self.slots for each in leaves(result, Tensor))
        is_refused = any(step.refusal and step.call.target is not draw_mask for step in steps[start:])
        if result is None or not is_followed or is_refused or self.template.whole:
            self.template = template
            self.slots = slots
            self.tensors = self.tensors[:count]
            return None
        steps[start:] = [replace(step, name=name) for step in steps[start:]]
        return result

    def overwrite(self, target: Any, args: list[Any], written: list[Tensor]) -> Any:
        name = tracing.operator_name(target)
        is_refused = name in providers.for_device(written[0].device).refused_operators
        is_first = len(written) == 1 and written[0] is args[0]
        if is_first and not is_refused and self.expand(name, lambda: self.without_writing(target, args)) is not None:
            return args[0]
        seen = {at for at, own in enumerate(self.inputs) for each in written if same_storage(own, each)}
        self.template.written |= seen
        self.template.flops += count_flops("", args, written[0])
        is_visible = seen - {0} if self.owns_first else seen
        self.keep_whole("it changes a tensor in place that other code can see" if is_visible else why_unlisted(target))
        return tracing.call_in_schema_order(target, args)

    def without_writing(self, target: Any, args: list[Any]) -> Tensor | None:
        """Records a write to the first argument as a new value of it, and of what it is a part of, if it can."""
        tensor = part = args[0]
        wholes = []  # each tensor that it was cut from within this node, innermost first, with the call that cut it
        steps = dict(enumerate(self.template.steps, len(self.inputs)))  # by slot
        while (step := steps.get(self.slot(part).index)) and step.call.target in SCATTERS and step.view_of is not None:
            part = self.tensors[step.view_of]
            wholes.append((part, step.call))
        changed = [tensor, *(whole for whole, _ in wholes)]
        others = [each for each in self.tensors if all(each is not own for own in changed)]
        if any(same_storage(each, tensor) for each in others + self.inputs[self.owns_first :]):
            return None
        if (name := tracing.operator_name(target)) in ("copy_", "fill_", "zero_"):
            new = self.record(pure.overwritten, [tensor, 0 if name == "zero_" else args[1]], _like(tensor))
        else:
            new = (functional := tracing.out_of_place(target)) and tracing.call_in_schema_order(functional, args)
        if new is None or meta_of(new) != meta_of(tensor):
            return None
        self.slots[id(tensor)] = self.slot(new).index
        for whole, view in wholes:
            new = self.record(SCATTERS[view.target], [whole, new, *view.args[1:]], _like(whole))
            self.slots[id(whole)] = self.slot(new).index
        return tensor


def _like(tensor: Tensor) -> Tensor:
    with tracing.unintercepted():
        return torch.empty_like(tensor)


def _outline(result: Any) -> list[tuple[Any, ...]]:
    return [(each.dtype, *map(tracing.example_size, each.shape)) for each in leaves(result, Tensor)]


def _literal(writer: Decomposer, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    varies = leaves(args, torch.SymInt | torch.SymFloat) or any(map(tracing.is_plain_fake, leaves(args, Tensor)))
    if varies or result.numel() > _LARGEST_LITERAL or providers.device_refusal(result.device):
        if target is aten.lift_fresh.default:
            writer.keep_whole("it makes a tensor from Python data")
        return None
    with tracing.without_modes():
        values = tracing.call_in_schema_order(target, args).flatten().tolist()
    return writer.record(pure.literal, [values, list(result.shape), result.dtype, result.device], result, "tensor")


def _slices(writer: Decomposer, target: Any, args: list[Any], parts: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """ORT's gradient of Split reads out of bounds when a part is unused."""
    x, dim = args[0], args[-1]
    name = tracing.operator_name(target)
    start = 0
    if len(leaves(args, Tensor)) > 1:
        return None
    for index, part in enumerate(parts):
        if name == "unbind":
            writer.record(aten.select.int, [x, dim, index], part, name)
        else:
            writer.record(aten.slice.Tensor, [x, dim, start, start + part.shape[dim], 1], part, name)
            start = start + part.shape[dim]
    if name == "tensor_split" and tracing.to_dim(start) != tracing.to_dim(x.shape[dim]):
        writer.keep_whole("its parts overlap")
    return parts


def _extreme_and_position(writer: Decomposer, target: Any, args: list[Any], result: Any) -> Any:
    if target not in (aten.max.dim, aten.min.dim):
        return None
    name = tracing.operator_name(target)
    writer.record(pure.max_values if name == "max" else pure.min_values, args, result[0], name)
    writer.record(getattr(aten, f"arg{name}").default, args, result[1])
    return result


def _without_empty_parts(writer: Decomposer, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    """A cache of keys and values starts as an empty tensor."""
    parts = [part for part in args[0] if part.requires_grad or 0 not in map(tracing.to_dim, part.shape)]
    if len(parts) in (0, len(args[0])) or any(part.dtype != result.dtype for part in args[0]):
        return None
    return writer.record(target, [parts, args[1]], result)


def _is_rate(p: Any) -> bool:
    return isinstance(p, float) and 0 < p < 1


def _is_zero(p: Any) -> bool:
    return isinstance(p, int | float) and p == 0


def _mask(writer: Decomposer, like: Tensor, p: float, is_fused: bool = False) -> Tensor:
    keep = torch.empty_like(like, dtype=torch.uint8)
    args = [list(keep.shape), list(order_of(keep) or range(keep.dim())), p, keep.device]
    layouts = [list(map(tracing.example_size, (each.storage_offset(), *each.stride()))) for each in (like, keep)]
    if is_fused and layouts[0] != layouts[1]:
        writer.keep_whole("its mask depends on where in memory its input lies")
    return writer.record(draw_mask, [*args, like.dtype] if is_fused else args, keep)


def _only_for_ort(writer: Decomposer, target: Any, args: list[Any], result: Tensor, name: str) -> Tensor:
    """Where ORT refuses the decomposition, PyTorch's own operator runs."""
    writer.record(target, args, result, name)
    writer.keep_whole(writer.template.steps[-1].refusal)
    return result


def _dropout(writer: Decomposer, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    x, p, training = args
    if not training or _is_zero(p):
        return x
    if not _is_rate(p):
        return writer.record(target, args, result)
    like = x if target is aten.dropout.default else x.new_empty([*x.shape[:2], *[1] * (x.dim() - 2)])
    is_fused = like is x and providers.for_device(x.device).fuses_dropout
    return _only_for_ort(writer, pure.dropout, [x, _mask(writer, like, p, is_fused), p], result, "dropout")


def _attention(writer: Decomposer, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    query, key, value, mask, p, *options = args
    if not _is_zero(p) and not _is_rate(p):
        return writer.record(target, args, result)
    is_grouped = options[-1]
    batch = broadcast(query.shape[:-2], (*key.shape[:-3], 1) if is_grouped else key.shape[:-2])
    keep = _mask(writer, query.new_empty([*batch, query.shape[-2], key.shape[-2]]), p) if p else None
    arguments = [query, key, value, [] if mask is None else [mask], pure.MaskFormula(), keep, p, *options]
    return _only_for_ort(writer, pure.attention, arguments, result, tracing.operator_name(target))


def _grouped_product(writer: Decomposer, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    x, weights, ends, *options = args
    if target.namespace not in ("aten", "transformers") or ends is None or any(each is not None for each in options):
        return None
    if (x.dim(), weights.dim()) != (2, 3) or x.dtype != weights.dtype:
        return None
    return _only_for_ort(writer, pure.grouped_product, [x, weights, ends], result, "grouped_mm")


def _with_mean(spread: Any) -> Callable[..., tuple[Tensor, Tensor]]:
    return lambda x, dims, correction, keep: (spread(x, dims, correction=correction, keepdim=keep), x.mean(dims, keep))


def _global_max_pool(x: Tensor, size: list[int]) -> tuple[Tensor, ...] | None:
    if any(each != 1 for each in size):
        return None
    planes = x.flatten(-len(size))
    largest, position = planes.max(-1)
    last_nan = planes.shape[-1] - 1 - planes.isnan().float().flip(-1).argmax(-1)  # `max` gives the first
    position = last_nan.where(largest.isnan(), position)
    return tuple(each.reshape(*each.shape, *size) for each in (largest, position))


def _fill_by_mask(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool) -> Tensor | None:
    *skipped, mask = indices
    if accumulate or value.dim() or mask is None or mask.dtype != torch.bool or leaves(skipped, Tensor):
        return None
    return x.masked_fill(mask.reshape([*mask.shape, *[1] * (x.dim() - len(skipped) - mask.dim())]), value)


def _weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor | None:
    axes = [axis for axis in range(direction.dim()) if axis != dim]  # for -1, all of them
    return direction * (length / torch.linalg.vector_norm(direction, 2, axes, keepdim=dim != -1)) if axes else None


# Each records other calls and returns the fake result, or returns None to decline.
_DECOMPOSITIONS: dict[str, Callable[[Decomposer, Any, list[Any], Any], Any]] = {
    **dict.fromkeys(("lift_fresh", "eye", "linspace", "logspace"), _literal),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "unbind", "tensor_split"), _slices),
    **dict.fromkeys(("max", "min"), _extreme_and_position),
    **dict.fromkeys(("dropout", "feature_dropout"), _dropout),
    **dict.fromkeys(("_grouped_mm", "grouped_mm_fallback"), _grouped_product),  # PyTorch's, and that of transformers
    "cat": _without_empty_parts,
    "scaled_dot_product_attention": _attention,
}
# Definitions in terms of other operators, where PyTorch has a kernel. Each returns None for a case that it lacks.
_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten.var_mean.correction: _with_mean(torch.var),
    aten.std_mean.correction: _with_mean(torch.std),
    aten.adaptive_max_pool2d.default: _global_max_pool,
    aten.adaptive_max_pool3d.default: _global_max_pool,
    aten.index_put.default: _fill_by_mask,
    overload("_weight_norm"): _weight_norm,
}
