"""Why an operator has no rule. Each reason completes "left in PyTorch because ..."."""

from typing import Any

import torch

from ortlab._base.torch_internals.tracing import is_random, operator_name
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
