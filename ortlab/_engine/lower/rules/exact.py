"""Forms of ORT's kernels that keep PyTorch's ranges and exact values. They have no gradients of their own."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ortlab._ir.builder import Term

_BELOW_ONE = 1 - 2**-24
_TANH_SATURATES = 13 * math.log(2)  # from here on, the float nearest to tanh is 1


def clip(x: Term, low: Any, high: Any) -> Term:
    """A bound may be None."""
    g = x.g
    if x.dtype.is_floating_point:  # an absent bound would default to the largest finite number
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        return g.op("Clip", x, g.lift(low, x.dtype), g.lift(high, x.dtype))
    # In some releases, Clip orders int64 values wrongly from 2**31 on.
    x = x if low is None else g.op("Where", x < low, g.lift(low, x.dtype), x)
    return x if high is None else g.op("Where", x > high, g.lift(high, x.dtype), x)


def sqrt(x: Term) -> Term:
    """The float32 kernel of the training build is an estimate, which also fails on denormals and infinity."""
    with x.g.standing_for("Sqrt"):
        if not x.g.regime.provider.has_float64:  # the power alone would give infinity for -inf
            return x.g.op("Pow", x, x.g.lift(0.5, x.dtype)) + clip(x, None, 0).apply("Sqrt")
        return x.cast(torch.float64).apply("Sqrt").cast(x.dtype)


def log(x: Term, base: float | None = None) -> Term:
    """In float32, the powers of a base miss their whole numbers, and denormals count as the smallest normal number."""
    with x.g.standing_for("Log"):
        if not x.g.regime.provider.has_float64:
            return _log_in_float32(x, base)
        natural = x.cast(torch.float64).apply("Log")
        return (natural / math.log(base) if base else natural).cast(x.dtype)


def _log_in_float32(x: Term, base: float | None) -> Term:
    g = x.g
    is_denormal = (x < torch.finfo(x.dtype).tiny).cast(x.dtype)
    normal = x * (is_denormal * (2**24 - 1) + 1)
    natural = normal.apply("Log") - is_denormal * math.log(2**24)
    if not base:
        return natural
    y = natural / math.log(base)
    whole = y.apply("Round")
    return g.op("Where", g.op("Pow", g.lift(base, x.dtype), whole).equals(normal), whole, y)


def running_sum(x: Term, axis: int, reverse: int) -> Term:
    """PyTorch accumulates in double. A file adds up coarse parts, which is exact, and apart from them what is left."""
    g = x.g

    def running(y: Term) -> Term:
        return g.op("CumSum", y, g.lift(axis, torch.int64), reverse=reverse)

    if not x.dtype.is_floating_point:
        return running(x)
    if g.regime.provider.has_float64:
        return running(x.cast(torch.float64)).cast(x.dtype)
    bound = x.apply("Abs").reduce("ReduceSum", [axis]) * 4
    coarse = g.op("Where", bound < 2.0**126, x + bound - bound, g.lift(0, x.dtype))
    return running(coarse) + running(x - coarse)


def sigmoid(x: Term) -> Term:
    """ORT's kernel has no correct digit below -15, where a logarithm of it still matters."""
    return ((-x).apply("Exp") + 1).apply("Reciprocal")


def tanh(x: Term) -> Term:
    """ORT's kernel reaches 1 too early, and then exceeds it.

    So it is held one step below 1, and a slope is added that is lost in rounding until tanh saturates.
    """
    with x.g.standing_for("Tanh"):
        held = clip(x.apply("Tanh"), -_BELOW_ONE, _BELOW_ONE)
        return clip(held + x * (2**-25 / _TANH_SATURATES), -1, 1)


def integer_sum(x: Term, axes: Sequence[int]) -> Term:
    """Current releases of ReduceSum add integers as doubles. Keeps the axes, with size 1."""
    for axis in axes:
        if x.shape[axis] != 1:
            x = x.g.op("CumSum", x, x.g.lift(axis, torch.int64)).narrow(axis, x.shape[axis] - 1, 1)
    return x
