"""What one node of a Dynamo graph does in ATen, found by running it on fake tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._lower import pure
from .._lower.dims import Dim, broadcast, tidy
from .._lower.fragment import Call, Meta, Slot, leaves, substitute
from .._lower.lowering import refusal
from .._torch_internals import tracing
from .flops import count_flops
from .masks import draw_mask

aten = torch.ops.aten
_LARGEST_LITERAL = 4096
_SPLITS = {"split", "split_with_sizes", "chunk", "unbind", "tensor_split"}


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tensor.dtype, tuple(tidy(tracing.to_dim(size)) for size in tensor.shape))


def order_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the largest stride to the smallest, or None if they are in sequence."""
    wide = [axis for axis, size in enumerate(tensor.shape) if tracing.example_size(size) != 1]
    ranked = sorted(wide, key=lambda axis: -tracing.example_size(tensor.stride(axis)))
    moved = iter(ranked)
    return None if ranked == wide else tuple(next(moved) if axis in wide else axis for axis in range(tensor.dim()))


def obstacle_of(tensor: torch.Tensor) -> str:
    if tensor.device.type != "cpu":
        return f"its tensors are on {tensor.device.type}, and ortlab runs ORT on the CPU"
    return "" if tracing.is_plain_fake(tensor) else "it takes a sparse, nested or subclassed tensor"


@dataclass(frozen=True, slots=True)
class Step:
    call: Call
    name: str
    order: tuple[int, ...] | None
    view_of: int | None
    refusal: str
    flops: Dim
    updates: tuple[int, ...]  # running statistics, which ORT may update


@dataclass
class Template:
    """Slots count the node's distinct tensors first, then the result of each step."""

    steps: list[Step] = field(default_factory=list)
    result: Any = None  # nested Slots
    written: set[int] = field(default_factory=set)
    whole: str = ""  # why the node can only run as it was written
    flops: Dim = 0
    can_be_pure: bool = True


class _Recorder:
    def __init__(self, tensors: Sequence[torch.Tensor], make_pure: bool) -> None:
        self.tensors, self.make_pure = list(tensors), make_pure
        self.input_count, self.grad_enabled = len(tensors), torch.is_grad_enabled()
        self.slots = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.template = Template()

    def keep_whole(self, reason: str) -> None:
        self.template.whole = self.template.whole or reason

    def slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self.slots:
            self.keep_whole("it makes a tensor in a way that ortlab cannot follow")
        return Slot(self.slots.get(id(tensor), 0))

    def record(self, target: Any, args: Sequence[Any], result: Any, name: str = "") -> Any:
        name = name or tracing.operator_name(target)
        operands = leaves(args, torch.Tensor)
        shared = [each for each in operands if isinstance(result, torch.Tensor) and _same_storage(each, result)]
        flops = 0 if shared else count_flops(name, args, result)
        self.template.flops += flops
        if not isinstance(result, torch.Tensor):
            self.keep_whole("it is not among the operators that ortlab has checked in ORT")
            return result
        if shared and shared[0] is result:
            return result
        plain = substitute(tuple(args), torch.SymInt, lambda size: tidy(tracing.to_dim(size)))
        call = Call(target, substitute(plain, torch.Tensor, self.slot), meta_of(result))
        if leaves(args, torch.SymFloat | torch.SymBool):
            self.keep_whole("it takes a Python number that changes between calls")
        obstacle = next(filter(None, map(obstacle_of, [*operands, result])), "") or self.template.whole
        reason = obstacle or refusal(call, [meta_of(tensor) for tensor in self.tensors])
        tracked = target is aten.batch_norm.default and args[5]
        updates = tuple(self.slot(each).index for each in args[3:5] if each is not None) if tracked else ()
        view_of = self.slot(shared[0]).index if shared else None
        self.template.steps.append(Step(call, name, order_of(result), view_of, reason, flops, updates))
        self.slots[id(result)] = len(self.tensors)
        self.tensors.append(result)
        return result

    def handle(self, target: Any, args: list[Any]) -> Any:
        if torch.is_grad_enabled() != self.grad_enabled:
            self.keep_whole("it switches gradients on or off")
        written = leaves([args[at] for at in tracing.written_arguments(target)], torch.Tensor)
        if written:
            return self.overwrite(target, args, written)
        if target is aten.lift_fresh.default:
            return self.literal(args[0])
        result, name = tracing.call_in_schema_order(target, args), tracing.operator_name(target)
        if name in _SPLITS and len(leaves(args, torch.Tensor)) == 1:
            return self.slices(args[0], args[-1], result, name)
        if target in (aten.dropout.default, aten.feature_dropout.default):
            return self.dropout(target, args, result)
        if target is aten.scaled_dot_product_attention.default:
            return self.attention(args, result)
        if target in (aten.max.dim, aten.min.dim):
            self.record(pure.max_values if name == "max" else pure.min_values, args, result[0], name)
            self.record(getattr(aten, f"arg{name}").default, args, result[1])
            return result
        return self.record(target, args, result)

    def overwrite(self, target: Any, args: list[Any], written: list[torch.Tensor]) -> Any:
        functional = tracing.out_of_place(target)
        if functional in (None, target) or len(written) > 1 or self.slot(written[0]).index != 0:
            self.template.can_be_pure = False
        if self.make_pure and self.template.can_be_pure:
            result = self.handle(functional, args)
            if meta_of(result) != meta_of(written[0]):
                self.keep_whole("it changes a tensor in place")
            self.slots[id(written[0])] = self.slot(result).index
            return written[0]
        inputs = self.tensors[: self.input_count]
        self.template.written |= {at for at, own in enumerate(inputs) for each in written if _same_storage(own, each)}
        self.template.flops += count_flops("", args, written[0])
        self.keep_whole("it changes a tensor in place that other code can see")
        return tracing.call_in_schema_order(target, args)

    def literal(self, real: torch.Tensor) -> torch.Tensor:
        fake = aten.lift_fresh.default(real)
        if tracing.is_plain_fake(real) or real.numel() > _LARGEST_LITERAL:
            self.keep_whole("it makes a tensor from Python data")
            return fake
        with tracing.without_modes():
            values = real.flatten().tolist()
        return self.record(pure.literal, [values, list(real.shape), real.dtype], fake, "tensor")

    def slices(self, x: torch.Tensor, dim: int, parts: Sequence[torch.Tensor], name: str) -> Sequence[torch.Tensor]:
        """ORT's gradient of Split reads out of bounds when a part is unused."""
        start = 0
        for index, part in enumerate(parts):
            if name == "unbind":
                self.record(aten.select.int, [x, dim, index], part, name)
            else:
                self.record(aten.slice.Tensor, [x, dim, start, start + part.shape[dim], 1], part, name)
                start = start + part.shape[dim]
        if name == "tensor_split" and tracing.to_dim(start) != tracing.to_dim(x.shape[dim]):
            self.keep_whole("its parts overlap")
        return parts

    def mask(self, like: torch.Tensor, p: float) -> torch.Tensor:
        keep = torch.empty_like(like, dtype=torch.uint8)
        return self.record(draw_mask, [list(keep.shape), list(order_of(keep) or range(keep.dim())), p], keep)

    def dropout(self, target: Any, args: list[Any], result: torch.Tensor) -> torch.Tensor:
        x, p, training = args
        if not training or (isinstance(p, int | float) and p == 0):
            return x
        if not _is_rate(p):
            return self.record(target, args, result)
        like = x if target is aten.dropout.default else x.new_empty([*x.shape[:2], *[1] * (x.dim() - 2)])
        return self.record_random(pure.dropout, lambda: [x, self.mask(like, p), p], result, "dropout")

    def attention(self, args: list[Any], result: torch.Tensor) -> torch.Tensor:
        query, key, value, mask, p, *options = args
        if not (isinstance(p, int | float) and p == 0) and not _is_rate(p):
            return self.record(aten.scaled_dot_product_attention.default, args, result)

        def arguments() -> list[Any]:
            batch = query.shape[:-2] if options[-1] else broadcast(query.shape[:-2], key.shape[:-2])
            keep = self.mask(query.new_empty([*batch, query.shape[-2], key.shape[-2]]), p) if p else None
            return [query, key, value, mask, keep, p, *options]

        return self.record_random(pure.attention, arguments, result, "scaled_dot_product_attention")

    def record_random(self, target: Any, arguments: Callable[[], list[Any]], result: Any, name: str) -> Any:
        """A stand-in is only for ORT: where that refuses it, PyTorch's own operator runs."""
        self.record(target, arguments(), result, name)
        if self.template.steps[-1].refusal:
            self.keep_whole(self.template.steps[-1].refusal)
        return result


def _is_rate(p: Any) -> bool:
    return isinstance(p, float) and 0 < p < 1


def _same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return tracing.storage_id(a) == tracing.storage_id(b)


def trace_call(run: Callable[[], Any], tensors: Sequence[torch.Tensor], fake_mode: Any, make_pure: bool) -> Template:
    """With `make_pure`, a write to the first tensor becomes a new value."""
    recorder = _Recorder(tensors, make_pure)
    with tracing.intercept_aten(fake_mode, recorder.handle):
        result = run()
    recorder.template.result = substitute(result, torch.Tensor, recorder.slot)
    return recorder.template
