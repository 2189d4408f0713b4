"""Operators that are recorded as others: those with several results, with randomness, or with constant results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ortlab._base.nested import leaves
from ortlab._base.torch_internals import tracing
from ortlab._engine.lower import pure
from ortlab._engine.lower.table import overload
from ortlab._ir.dims import broadcast

from .examples import order_of
from .masks import draw_mask
from .templates import TemplateWriter

aten = torch.ops.aten
_LARGEST_LITERAL = 4096
StandIn = Callable[[TemplateWriter, Any, list[Any], Any], Any]  # given the fake result; returns it, or None to decline
STAND_INS: dict[str, StandIn] = {}


def _stands_in_for(*names: str) -> Callable[[StandIn], StandIn]:
    def register(stand_in: StandIn) -> StandIn:
        STAND_INS.update(dict.fromkeys(names, stand_in))
        return stand_in

    return register


@_stands_in_for("lift_fresh", "eye", "linspace", "logspace")
def _literal(recorder: TemplateWriter, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    varies = leaves(args, torch.SymInt | torch.SymFloat) or any(map(tracing.is_plain_fake, leaves(args, Tensor)))
    if varies or result.numel() > _LARGEST_LITERAL or result.device.type != "cpu":
        if target is aten.lift_fresh.default:
            recorder.keep_whole("it makes a tensor from Python data")
        return None
    with tracing.without_modes():
        values = tracing.call_in_schema_order(target, args).flatten().tolist()
    return recorder.record(pure.literal, [values, list(result.shape), result.dtype], result, "tensor")


@_stands_in_for("split", "split_with_sizes", "chunk", "unbind", "tensor_split")
def _slices(recorder: TemplateWriter, target: Any, args: list[Any], parts: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """ORT's gradient of Split reads out of bounds when a part is unused."""
    x, dim, name, start = args[0], args[-1], tracing.operator_name(target), 0
    if len(leaves(args, Tensor)) > 1:
        return None
    for index, part in enumerate(parts):
        if name == "unbind":
            recorder.record(aten.select.int, [x, dim, index], part, name)
        else:
            recorder.record(aten.slice.Tensor, [x, dim, start, start + part.shape[dim], 1], part, name)
            start = start + part.shape[dim]
    if name == "tensor_split" and tracing.to_dim(start) != tracing.to_dim(x.shape[dim]):
        recorder.keep_whole("its parts overlap")
    return parts


@_stands_in_for("max", "min")
def _extreme_and_position(recorder: TemplateWriter, target: Any, args: list[Any], result: Any) -> Any:
    if target not in (aten.max.dim, aten.min.dim):
        return None
    name = tracing.operator_name(target)
    recorder.record(pure.max_values if name == "max" else pure.min_values, args, result[0], name)
    recorder.record(getattr(aten, f"arg{name}").default, args, result[1])
    return result


@_stands_in_for("cat")
def _without_empty_parts(recorder: TemplateWriter, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    """A cache of keys and values starts as an empty tensor."""
    parts = [part for part in args[0] if part.requires_grad or 0 not in map(tracing.to_dim, part.shape)]
    if len(parts) in (0, len(args[0])) or any(part.dtype != result.dtype for part in args[0]):
        return None
    return recorder.record(target, [parts, args[1]], result)


def _is_rate(p: Any) -> bool:
    return isinstance(p, float) and 0 < p < 1


def _is_zero(p: Any) -> bool:
    return isinstance(p, int | float) and p == 0


def _mask(recorder: TemplateWriter, like: Tensor, p: float) -> Tensor:
    keep = torch.empty_like(like, dtype=torch.uint8)
    return recorder.record(draw_mask, [list(keep.shape), list(order_of(keep) or range(keep.dim())), p], keep)


def _only_for_ort(recorder: TemplateWriter, target: Any, args: list[Any], result: Tensor, name: str) -> Tensor:
    """Where ORT refuses the stand-in, PyTorch's own operator runs."""
    recorder.record(target, args, result, name)
    recorder.keep_whole(recorder.template.steps[-1].refusal)
    return result


@_stands_in_for("dropout", "feature_dropout")
def _dropout(recorder: TemplateWriter, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    x, p, training = args
    if not training or _is_zero(p):
        return x
    if not _is_rate(p):
        return recorder.record(target, args, result)
    like = x if target is aten.dropout.default else x.new_empty([*x.shape[:2], *[1] * (x.dim() - 2)])
    return _only_for_ort(recorder, pure.dropout, [x, _mask(recorder, like, p), p], result, "dropout")


@_stands_in_for("scaled_dot_product_attention")
def _attention(recorder: TemplateWriter, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    query, key, value, mask, p, *options = args
    if not _is_zero(p) and not _is_rate(p):
        return recorder.record(target, args, result)
    is_grouped = options[-1]
    batch = broadcast(query.shape[:-2], (*key.shape[:-3], 1) if is_grouped else key.shape[:-2])
    keep = _mask(recorder, query.new_empty([*batch, query.shape[-2], key.shape[-2]]), p) if p else None
    arguments = [query, key, value, [] if mask is None else [mask], pure.MaskFormula(), keep, p, *options]
    return _only_for_ort(recorder, pure.attention, arguments, result, tracing.operator_name(target))


@_stands_in_for("_grouped_mm", "grouped_mm_fallback")  # PyTorch's, and the one that transformers uses in its place
def _grouped_product(recorder: TemplateWriter, target: Any, args: list[Any], result: Tensor) -> Tensor | None:
    x, weights, ends, *options = args
    if target.namespace not in ("aten", "transformers") or ends is None or any(each is not None for each in options):
        return None
    if (x.dim(), weights.dim()) != (2, 3) or x.dtype != weights.dtype:
        return None
    return _only_for_ort(recorder, pure.grouped_product, [x, weights, ends], result, "grouped_mm")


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


# Definitions in terms of other operators, where PyTorch has a kernel. Each returns None for a case that it lacks.
REWRITES: dict[Any, Callable[..., Any]] = {
    aten.var_mean.correction: _with_mean(torch.var),
    aten.std_mean.correction: _with_mean(torch.std),
    aten.adaptive_max_pool2d.default: _global_max_pool,
    aten.adaptive_max_pool3d.default: _global_max_pool,
    aten.index_put.default: _fill_by_mask,
    overload("_weight_norm"): _weight_norm,
}
