"""The arithmetic in one forward call of an operator."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from ortlab._base.flops import attention_flops, convolution_flops, product_flops
from ortlab._base.torch_internals.tracing import is_aten, operator_name, to_dim
from ortlab._ir.dims import Dim, numel, tidy
from ortlab._ir.operator_names import CONVOLUTIONS, PLAIN_PRODUCTS, PRODUCTS_AFTER_ADDEND

# Which argument of a product has the contracted axis last.
_LEFT_FACTOR = dict.fromkeys(PLAIN_PRODUCTS | {"mv", "dot", "grouped_mm"}, 0) | dict.fromkeys(PRODUCTS_AFTER_ADDEND, 1)
_UNCOUNTED = re.compile(
    r"_?(linalg_(?!vector_norm).*|fft_.*|i?stft|.*_mm|addbmm|addmv|.*convolution.*|einsum|tensordot|inner|[bt]r?ilinear"
    r"|[cp]dist.*|(lstm|gru|rnn).*|.*_attention_.*|native_multi_head_attention|transformer_.*|matrix_.*|inverse"
    r"|cholesky.*|svd|qr|ctc_loss|embedding_bag)"
)


def _shape(tensor: torch.Tensor) -> list[Dim]:
    return [to_dim(size) for size in tensor.shape]


def has_known_cost(target: Any) -> bool:
    """False for a library's own operator, and for those of PyTorch that hide products which are not counted here."""
    return not is_aten(target) or (target.namespace == "aten" and not _UNCOUNTED.fullmatch(operator_name(target)))


def count_flops(name: str, args: Sequence[Any], result: Any) -> Dim:
    """Two for each multiply-add of a product or convolution, and otherwise one for each element written."""
    first = result[0] if isinstance(result, list | tuple) and result else result
    if not isinstance(first, torch.Tensor):
        return 0
    written = _shape(first)
    if name in _LEFT_FACTOR:
        return tidy(product_flops(written, numel(_shape(args[_LEFT_FACTOR[name]])[-1:])))
    if name in CONVOLUTIONS:
        return tidy(convolution_flops(_shape(args[0]), _shape(args[1]), written, "transpose" in name))
    if name in ("attention", "scaled_dot_product_attention"):
        return tidy(attention_flops(*map(_shape, args[:3])))
    return numel(written)
