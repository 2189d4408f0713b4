"""A fragment as the check runs it in PyTorch: in a chosen precision, and in little memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ortlab._base.nested import substitute
from ortlab._ir.dims import Bindings, evaluate
from ortlab._ir.fragment import Fragment
from ortlab._ir.precision import FLOATS

from . import memory

_CROSS_ENTROPY = torch.ops.aten.cross_entropy_loss.default
_STRIP = 1 << 19  # elements
_SEGMENTS = 6
_LARGE = 1 << 20  # bytes; freed blocks of this size would pile up in the heap
_NONE, _MEAN = 0, 1


def reference_of(fragment: Fragment, dtype: torch.dtype | None) -> Fragment:
    """With a dtype, every float that the fragment names becomes that."""

    def widened(named: torch.dtype) -> torch.dtype:
        return dtype if dtype and named in FLOATS else named

    calls = [replace(call, args=substitute(call.args, torch.dtype, widened)) for call in fragment.calls]
    lean = [replace(call, target=_cross_entropy) if call.target is _CROSS_ENTROPY else call for call in calls]
    return Fragment(fragment.inputs, tuple(lean))


def in_segments(fragment: Fragment, inputs: Sequence[Tensor], bindings: Bindings) -> Tensor:
    """Runs the fragment as a few checkpoints, for a user who has too little memory for all of its activations."""
    count, calls = len(inputs), fragment.calls
    last_use = {slot.index: at for at, call in enumerate(calls) for slot in call.slots} | {
        count + len(calls) - 1: len(calls)
    }

    def run(start: int, end: int, values: dict[int, Tensor]) -> dict[int, Tensor]:
        values = dict(values)
        for at, call in enumerate(calls[start:end], start):
            values[count + at] = call.run(values, lambda size: evaluate(size, bindings))
            if values[count + at].nbytes > _LARGE:
                memory.trim_heap()
            values = {slot: value for slot, value in values.items() if last_use.get(slot, at) > at}
        return values

    values, length = dict(enumerate(inputs)), -(-len(calls) // _SEGMENTS)
    for start in range(0, len(calls), length):
        values = checkpoint(run, start, start + length, values, use_reentrant=False, preserve_rng_state=False)
    return values[count + len(calls) - 1].contiguous()


def _cross_entropy(
    logits: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    """PyTorch's own holds three more tensors as large as the logits, which would be the peak of a whole run."""
    if logits.dim() != 2 or labels.is_floating_point() or logits.numel() <= _STRIP:
        return _CROSS_ENTROPY(logits, labels, weight, reduction, ignored, smoothing)

    def of_strip(strip: Tensor, rows: slice) -> Tensor:
        return _CROSS_ENTROPY(strip, labels[rows], weight, _NONE, ignored, smoothing)

    losses = _ByStrips.apply(logits, of_strip)
    if reduction != _MEAN:
        return losses if reduction == _NONE else losses.sum()
    counted = labels[labels != ignored]
    return losses.sum() / (len(counted) if weight is None else weight[counted].sum())


def _strips(x: Tensor) -> list[slice]:
    rows = max(_STRIP // x.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(x), rows)]


class _ByStrips(torch.autograd.Function):
    """A function that gives one number a row, run and differentiated a few rows at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function = function
        result = x.new_empty(len(x))
        for rows in _strips(x):
            result[rows] = function(x[rows], rows)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        result = torch.empty_like(x)
        for rows in _strips(x):
            with torch.enable_grad():
                strip = x[rows].detach().requires_grad_()
                result[rows] = torch.autograd.grad(ctx.function(strip, rows), strip, grad[rows])[0]
        return result, None
