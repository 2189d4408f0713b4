"""Has PyTorch take a CUDA GPU's paths for fake tensors, on a machine that need not have one.

Autograd cannot run on fakes of a missing device, so they stay on the host, and the operators that differ are replaced.
The replacements hang on the autocast key of a retired back end, which one thread can switch on for itself.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKeySet
from torch.nn import functional

from ortlab._base.attributes import replaced
from ortlab._base.nested import substitute

aten = torch.ops.aten
_KEY = "AutocastIPU"
_parse_dispatch_key = functools.cache(torch._C._dispatch_key_parse)
_HALVES = torch.float16, torch.bfloat16
# Of the operators in CUDA's autocast, these are narrowed or take their widest argument. All others run in float32.
_NARROWED = re.compile(r"_?conv.*|.*mm|.*mv|.*matmul|.*_cell|.*attention|linear|prelu|addr|einsum|linalg_.*dot")
_PROMOTED = re.compile("addc.*|atan2|bilinear|cross|v?dot|grid_sampler|index_put|tensordot|scatter_add")


@contextlib.contextmanager
def as_on_cuda(host: str) -> Iterator[None]:
    """Within it, the host's autocast follows CUDA's rules, and a block of `torch.autocast("cuda")` switches it."""
    _library(host)
    key = _parse_dispatch_key(_KEY)

    def device_of(block: torch.autocast) -> str:
        given = vars(block)["device"]
        return host if given == "cuda" and torch._C._dispatch_tls_is_dispatch_key_included(key) else given

    device = property(device_of, lambda block, given: vars(block).update(device=given))
    redirecting = replaced(torch.autocast, "device", device)
    with torch._C._IncludeDispatchKeyGuard(key), torch._C._SetExcludeDispatchKeyGuard(key, False), redirecting:
        yield


def cuda_autocast_dtype() -> torch.dtype | None:
    """Without a GPU, `torch.autocast("cuda")` switches itself off. All that it leaves is its nesting and its dtype."""
    torch.autocast_increment_nesting()
    is_switched_off = torch.autocast_decrement_nesting() > 0 and not torch._C._is_any_autocast_enabled()
    is_on = torch.is_autocast_enabled("cuda") or (is_switched_off and not torch.cuda.is_available())
    return torch.get_autocast_dtype("cuda") if is_on else None


@functools.cache
def _library(host: str) -> tuple[torch.library.Library, ...]:
    """The replacements last as long as the result does."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    of_cuda, of_host = (set(registered(f"Autocast{each.upper()}")) for each in ("cuda", host))
    others, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in of_cuda | of_host | _KERNELS.keys():
        namespace, _, overload = name.partition("::")
        is_narrowed_by_both = name in of_cuda & of_host and _NARROWED.fullmatch(overload.partition(".")[0])
        if namespace == "aten" and (name in _KERNELS or not is_narrowed_by_both):  # the host's has the cache of casts
            packet, _, variant = overload.partition(".")
            operator = getattr(getattr(aten, packet), variant or "default")
            kernel = functools.partial(_run, operator, host, name in of_cuda)
            library.impl(overload, kernel, _KEY, with_keyset=True)
    return others, library


def _run(operator: Any, host: str, is_cast: bool, keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
    host_key = _parse_dispatch_key(f"Autocast{host.upper()}")
    is_cast = is_cast and torch.is_autocast_enabled(host)
    if is_cast:
        args, kwargs = _autocast(operator, torch.get_autocast_dtype(host), args, kwargs)
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(host_key)) if is_cast else contextlib.nullcontext():
        if (kernel := _KERNELS.get(operator.name())) and (result := kernel(*args, **kwargs)) is not None:
            return result
        return operator.redispatch(keys.remove(host_key).remove(_parse_dispatch_key(_KEY)), *args, **kwargs)


def _autocast(operator: Any, narrow: torch.dtype, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    parameters = [each.name for each in operator._schema.arguments]
    dtype = narrow if _NARROWED.fullmatch(name) else torch.float32
    if _PROMOTED.fullmatch(name) and all(getattr(each, "dtype", None) != torch.float32 for each in args):
        return args, kwargs
    if "dtype" in parameters:  # such as sum and softmax, which widen only their result
        is_open = len(args) <= parameters.index("dtype") and not kwargs.get("dtype") and args[0].dtype in _HALVES
        return args, kwargs | {"dtype": dtype} if is_open else kwargs
    castable = (*_HALVES, torch.float32)
    return substitute((args, kwargs), torch.Tensor, lambda each: each.to(dtype) if each.dtype in castable else each)


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor | None:
    """It keeps a byte for each element."""
    return torch.native_dropout(x, p, train)[0] if train and 0 < p < 1 else None


def _rms_norm(x: torch.Tensor, shape: Any, weight: torch.Tensor | None = None, eps: Any = None) -> torch.Tensor | None:
    """The fused kernel keeps its input and a number for each row, as a layer norm does."""
    return functional.layer_norm(x, shape, weight) if weight is None or weight.dtype == x.dtype else None


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor | None:
    """Flash attention, the memory-efficient kernel or plain products: the first that an Ampere card would accept."""
    operands = query, key, value
    widths = {each.shape[-1] for each in operands}
    if mask is not None and mask.dtype == torch.bool:  # each layer makes its own additive mask, and keeps it
        mask = torch.empty_like(mask, dtype=query.dtype)
    if all(each.dim() == 4 and len(each) == len(query) and each.stride(-1) == 1 for each in operands):
        is_square = query.shape[2] == key.shape[2]
        is_flash = query.dtype in _HALVES and mask is None and len(widths) == 1 and max(widths) <= 256
        if is_flash and (is_square or not is_causal):
            return aten._scaled_dot_product_flash_attention(*operands, dropout, is_causal)[0]
        is_aligned = query.dtype != torch.float64 and not any(each * query.itemsize % 16 for each in widths)
        if is_aligned and query.shape[1] == key.shape[1]:
            mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
            return aten._scaled_dot_product_efficient_attention(*operands, mask, True, dropout, is_causal)[0]
    return aten._scaled_dot_product_attention_math(*operands, mask, dropout, is_causal, **options)[0]


# One that returns None leaves the call to the host.
_KERNELS: dict[str, Callable[..., torch.Tensor | None]] = {
    "aten::dropout": _dropout,
    "aten::rms_norm": _rms_norm,
    "aten::scaled_dot_product_attention": _attention,
}
