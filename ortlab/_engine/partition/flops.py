"""The arithmetic in one forward call of an operator."""

import re
from collections.abc import Sequence
from typing import Any

import torch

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


def _size(sizes: Sequence[Any]) -> Dim:
    return numel(map(to_dim, sizes))


def has_known_cost(target: Any) -> bool:
    """False for a library's own operator, and for those of PyTorch that hide products which are not counted here."""
    return not is_aten(target) or (target.namespace == "aten" and not _UNCOUNTED.fullmatch(operator_name(target)))


def count_flops(name: str, args: Sequence[Any], result: Any) -> Dim:
    """Two for each multiply-add of a product or convolution, and otherwise one for each element written."""
    first = result[0] if isinstance(result, list | tuple) and result else result
    if not isinstance(first, torch.Tensor):
        return 0
    written = _size(first.shape)
    if name in _LEFT_FACTOR:
        return tidy(2 * written * _size(args[_LEFT_FACTOR[name]].shape[-1:]))
    if name in CONVOLUTIONS:
        return tidy(2 * (_size(args[0].shape) if "transpose" in name else written) * _size(args[1].shape[1:]))
    if name in ("attention", "scaled_dot_product_attention"):
        query, key, value = args[:3]
        return tidy(2 * _size(query.shape[:-1]) * to_dim(key.shape[-2]) * to_dim(query.shape[-1] + value.shape[-1]))
    return written
