"""The allowlist: for each operator a rule that writes its ONNX nodes, or a reason why it stays in PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ortlab._base.torch_internals.tracing import is_random, operator_name
from ortlab._ir.dims import Dim, is_static
from ortlab._ir.precision import dtype_name

_REASONS = {
    "ORT orders NaNs and ties differently": "sort argsort msort topk kthvalue median nanmedian mode quantile",
    "ORT's recurrent kernels are several times slower": "lstm gru rnn_tanh rnn_relu",
    "ORT's scatter races when an index repeats": "index_put index_copy put scatter_reduce index_reduce masked_scatter",
    "ORT has no gradient for it": "grid_sampler grid_sampler_2d grid_sampler_3d embedding_bag ctc_loss prod cumprod "
    "im2col col2im unfold cdist",
    "its windows are uneven": "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
    "its rate is 1, or changes between calls": "dropout feature_dropout scaled_dot_product_attention",
}
_BY_NAME = {name: reason for reason, names in _REASONS.items() for name in names.split()}


class Unsupported(Exception):
    """The message completes "left in PyTorch because ..."."""


@dataclass(frozen=True, slots=True)
class IndexRange:
    """The values that an index tensor may hold. It is checked before every run, since ORT would read out of bounds."""

    index: Any  # the argument that holds the indices
    low: Dim
    high: Dim  # exclusive
    ignored: int | None = None


RULES: dict[Any, Callable[..., Any]] = {}  # each takes a Builder and every argument in the schema's order
RANGES: dict[Any, Callable[..., Sequence[IndexRange]]] = {}  # each takes the arguments, a tensor having a `.shape`
Function = TypeVar("Function", bound=Callable[..., Any])


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def rule(*targets: Any, ranges: Callable[..., Sequence[IndexRange]] | None = None) -> Callable[[Function], Function]:
    """Registers a rule for ATen operators, named like "add.Tensor", or for functions of `pure`."""

    def register(lower: Function) -> Function:
        keys = [overload(target) if isinstance(target, str) else target for target in targets]
        RULES.update(dict.fromkeys(keys, lower))
        RANGES.update(dict.fromkeys(keys, ranges) if ranges else {})
        return lower

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def per_axis(option: Sequence[int], rank: int) -> list[int]:
    """An option such as a stride, given once or for each axis."""
    require(is_static(option), "its window depends on the size of the input")
    return list(option) * rank if len(option) == 1 else list(option)


def why_unlisted(target: Any) -> str:
    name = operator_name(target).removesuffix("_")
    if name in _BY_NAME:
        return _BY_NAME[name]
    if is_random(target):
        return "only PyTorch's generator draws the same random numbers"
    if name.startswith(("linalg_", "fft_")):
        return "ORT has no training kernels for matrix decompositions and Fourier transforms"
    return "it is not among the operators that ortlab has checked in ORT"


def wrong_dtype(dtype: torch.dtype) -> str:
    return f"ORT lacks trustworthy training kernels for {dtype_name(dtype)}"
