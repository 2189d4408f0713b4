"""The arithmetic in one forward call of an operator."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from ortlab._base.flops import heavy_flops, is_heavy
from ortlab._base.torch_internals.tracing import is_aten, operator_name, to_dim
from ortlab._ir.dims import Dim, numel, tidy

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
    if not is_heavy(name):
        return numel(_shape(first))
    shapes = [_shape(each) if isinstance(each, torch.Tensor) else each for each in args]
    return tidy(heavy_flops(name, shapes, _shape(first)))
