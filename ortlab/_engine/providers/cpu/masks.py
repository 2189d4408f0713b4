"""Dropout masks, one byte an element, from PyTorch's generator."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ortlab._base.ort_internals import is_readable

_LEVELS = 1 << 16
_DOUBLE_LEVELS = 1 << 53
_DRAWS_AT_ONCE = 1 << 15  # they stay in the cache
_FEW_DRAWS = 1 << 13


def _from_integers(flat: torch.Tensor, rate: float, generator: torch.Generator | None = None) -> None:
    """`bernoulli_` makes a double of each 64-bit draw. Comparing the draws themselves takes two thirds of its time."""
    draws = torch.empty(min(len(flat), _DRAWS_AT_ONCE), dtype=torch.int64, device="cpu")
    kept, bits = flat.numpy().view(np.bool_), draws.numpy()
    for start in range(0, len(kept), _DRAWS_AT_ONCE):
        part = kept[start : start + _DRAWS_AT_ONCE]
        draws[: len(part)].random_(generator=generator)
        bits &= _DOUBLE_LEVELS - 1
        np.less(bits[: len(part)], math.ceil(rate * _DOUBLE_LEVELS), out=part)


@functools.cache
def _integers_give_same_masks() -> bool:
    """A build of PyTorch may draw its masks in another way, such as with MKL."""
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    own, plain = (torch.empty(_FEW_DRAWS, dtype=torch.uint8, device="cpu") for _ in range(2))
    _from_integers(own, 0.7, generators[0])
    plain.bernoulli_(0.7, generator=generators[1])
    return torch.equal(own, plain) and torch.equal(*(each.get_state() for each in generators))


def draw_mask(shape: Sequence[int], order: Sequence[int], p: float, device: torch.device, fast: bool) -> torch.Tensor:
    if fast and 0.01 <= p <= 0.99:  # beyond that, 16 bits would round the rate by more than a thousandth of itself
        return _cheap_mask(shape, p)
    mask = torch.empty_permuted(shape, list(order), dtype=torch.uint8, device=device)
    if not is_readable(mask) or mask.numel() < _FEW_DRAWS or not _integers_give_same_masks():
        return mask.bernoulli_(1 - p)
    _from_integers(mask.as_strided([mask.numel()], [1]), 1 - p)
    return mask


def _cheap_mask(shape: Sequence[int], p: float) -> torch.Tensor:
    """Takes only a seed from PyTorch's generator, and 16 random bits an element from a quicker one."""
    seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    count = math.prod(shape)
    bits = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy((bits >= round(p * _LEVELS)).view(np.uint8).reshape(shape))
