"""What a call gives on fake tensors, corrected where that is not what the real kernel gives."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_impls import register_op_impl

from ortlab._base.nested import leaves, substitute, tensors_in

from .tracing import call_in_schema_order, example_size, is_plain_fake, operator_name, without_modes

# For a permuted input, fake tensors give these other strides than their kernels do.
_OTHER_STRIDES = re.compile(
    r"batch_norm|instance_norm|binary_cross_entropy|logical_(and|or|xor)"
    r"|pad|(reflection|replication)_pad.d|interpolate|upsample\w*|roll|channel_shuffle"
    r"|max_pool1d|max_unpool.d|log_?sigmoid|rrelu|normal|floor_?div(ide)?|copysign|ldexp|logaddexp|heaviside|xlogy|isin"
)


def fake_result(target: Any, args: Sequence[Any]) -> Any:
    """Of an ATen operator, with every argument in the schema's order."""
    name = operator_name(target)
    if name not in ("cross_entropy_loss", "nll_loss", "nll_loss_nd"):
        result = call_in_schema_order(target, args)
        return with_real_strides(result, name, lambda *real: call_in_schema_order(target, real), args, {})
    # Below autograd and with symbolic sizes, nll_loss would reach a substitute that misreads its reduction.
    with torch.no_grad(), torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):
        return call_in_schema_order(target, args)


def with_real_strides(result: Any, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Strides decide whether `view` works and where dropout's draws land, so the kernel is asked, on zeros."""
    floors = name == "div" and "floor" in leaves((args, kwargs), str)
    if not (floors or _OTHER_STRIDES.fullmatch(name)) or not isinstance(result, torch.Tensor):
        return result
    operands = tensors_in((args, kwargs))
    if name == "max_pool1d" and torch.is_grad_enabled() and operands[0].requires_grad:
        return result  # that takes another kernel, about which fake tensors are right
    if not all(is_plain_fake(each) and each.is_cpu for each in operands) or not any(map(order_of, operands)):
        return result
    with without_modes(), no_python_dispatcher(), warnings.catch_warnings(action="ignore"):
        kinds = torch.Tensor, torch.SymInt, torch.SymFloat
        args, kwargs = substitute((args, kwargs), kinds, _real_example)
        try:
            order = None if name in ("rrelu", "normal") else order_of(call(*args, **kwargs))  # these would draw
        except (RuntimeError, ValueError):  # the call will raise this itself when it runs
            return result
    if order == order_of(result):
        return result
    layout = order or range(result.dim())
    return torch.empty_permuted(result.shape, list(layout), dtype=result.dtype, device=result.device).copy_(result)


def order_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the largest stride to the smallest, or None if they are in sequence."""
    wide = [axis for axis, size in enumerate(tensor.shape) if example_size(size) != 1]
    ranked = sorted(wide, key=lambda axis: -example_size(tensor.stride(axis)))
    moved = iter(ranked)
    return None if ranked == wide else tuple(next(moved) if axis in wide else axis for axis in range(tensor.dim()))


def _real_example(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        return fake.node.hint
    sizes, strides = ([example_size(each) for each in group] for group in (fake.shape, fake.stride()))
    zeros = torch.empty_strided(sizes, strides, dtype=fake.dtype, device=fake.device)
    zeros.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return zeros


@register_op_impl(lambda target: target is torch.ops.aten._grouped_mm.default)
def _grouped_product_in_any_float(mode: Any, target: Any, x: torch.Tensor, weights: Any, *args: Any, **kw: Any) -> Any:
    """Fake tensors take only bfloat16, where the real kernel takes float32 and float16 too."""
    is_other_float = x.dtype == weights.dtype and x.dtype in (torch.float32, torch.float16)
    if x.device.type != "cpu" or not is_other_float or len(args) > 1 or kw.keys() - {"offs"}:
        return NotImplemented
    with mode:
        return target(x.bfloat16(), weights.bfloat16(), *args, **kw).to(x.dtype)
