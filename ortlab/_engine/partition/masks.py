"""Dropout masks, one byte an element, from PyTorch's generator."""

import math
from collections.abc import Sequence

import numpy as np
import torch

_LEVELS = 1 << 16


def draw_mask(shape: Sequence[int], order: Sequence[int], p: float) -> torch.Tensor:
    """The very mask that PyTorch's dropout would draw for a tensor of this layout."""
    return torch.empty_permuted(shape, list(order), dtype=torch.uint8, device="cpu").bernoulli_(1 - p)


def draw_cheap_mask(shape: Sequence[int], order: Sequence[int], p: float) -> torch.Tensor:
    """Takes only a seed from PyTorch's generator, and 16 random bits an element from a quicker one."""
    if not 0.01 <= p <= 0.99:  # 16 bits would round the rate by more than a thousandth of itself
        return draw_mask(shape, order, p)
    seed, count = int(torch.empty((), dtype=torch.int64, device="cpu").random_()), math.prod(shape)
    bits = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy((bits >= round(p * _LEVELS)).view(np.uint8).reshape(shape))
