"""Sums, extremes, moments and norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import numel, replaced
from ortlab._ir.precision import COMPUTE

from .elementwise import clamp, divide, sqrt
from .exact import clip, integer_sum, running_sum


def _axes(x: Term, dims: Sequence[int] | int | None) -> list[int]:
    if isinstance(dims, int):
        dims = [dims]
    return [x.axis(dim) for dim in dims] if dims and x.rank else list(range(x.rank))


def _reduction(*whole: Any, along: Sequence[Any] = ()) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """Registers `reduce(x, axes)` for overloads that reduce everything, and for those that take the axes first."""

    def register(reduce: Callable[..., Term]) -> Callable[..., Term]:
        rule(*whole)(lambda g, x, *_: reduce(x, _axes(x, None)).reshape(*g.result.shape))
        rule(*along)(lambda g, x, dims, *_: reduce(x, _axes(x, dims)).reshape(*g.result.shape))
        return reduce

    return register


@_reduction("sum", along=["sum.dim_IntList"])
def total(x: Term, axes: list[int]) -> Term:
    require(x.g.result.dtype != torch.bool, "ORT has no arithmetic on booleans")
    can_be_vast = not x.g.result.dtype.is_floating_point and x.dtype != torch.bool
    x = x.cast(x.g.result.dtype)
    return integer_sum(x, axes) if can_be_vast else x.sum(axes)


@_reduction("mean", along=["mean.dim"])
def mean(x: Term, axes: list[int]) -> Term:
    return x.cast(COMPUTE).mean(axes)


@_reduction("any", along=["any.dim"])
def any_true(x: Term, axes: list[int]) -> Term:
    return x.cast(torch.bool).cast(COMPUTE).reduce("ReduceMax", axes) > 0


@_reduction("all", along=["all.dim"])
def all_true(x: Term, axes: list[int]) -> Term:
    return ~any_true(~x.cast(torch.bool), axes)


def _extreme(op: str, x: Term, axes: list[int]) -> Term:
    """ORT's kernels skip NaNs, and start from the largest finite number."""
    require(x.dtype == COMPUTE, "ORT's extremes of integers are inexact")
    g, infinity = x.g, -math.inf if op == "ReduceMax" else math.inf
    y = g.where(all_true(x.equals(infinity), axes), infinity, x.reduce(op, axes))
    y = g.where(any_true(x.apply("IsNaN"), axes), math.nan, y)

    def shared_among_ties(dy: Term) -> Term:
        ties = x.equals(y).cast(COMPUTE)
        return dy / ties.sum(axes) * ties

    return y.with_gradient((x, shared_among_ties))


def _position(op: str, x: Term, dim: int | None) -> tuple[Term, int, Term]:
    """The input as it is searched, the axis, and where its first extreme lies. A NaN wins, as in PyTorch."""
    require(x.dtype == COMPUTE, "ORT's extremes of integers are inexact")
    x, axis = (x.reshape(numel(x.shape)), 0) if dim is None or not x.rank else (x, x.axis(dim))
    best = x.equals(_extreme(op, x, [axis])) | x.apply("IsNaN")
    return x, axis, best.cast(COMPUTE).apply("ArgMax", axis=axis, dtype=torch.int64, shape=replaced(x.shape, axis, 1))


def _register_extremes(op: str, name: str, values: Any) -> None:
    _reduction(name, along=[f"a{name}"])(lambda x, axes: _extreme(op, x, axes))
    rule(f"arg{name}")(lambda g, x, dim, keep: _position(op, x, dim)[2].reshape(*g.result.shape))

    @rule(values)
    def first_extreme(g: Builder, x: Term, dim: int, keep: bool) -> Term:
        x, axis, position = _position(op, x, dim)
        return g.op("GatherElements", x, position, axis=axis, shape=position.shape).reshape(*g.result.shape)


_register_extremes("ReduceMax", "max", pure.max_values)
_register_extremes("ReduceMin", "min", pure.min_values)


@_reduction(along=["logsumexp"])
def logsumexp(x: Term, axes: list[int]) -> Term:
    x = x.cast(COMPUTE)
    top = x.reduce("ReduceMax", axes)
    shift = x.g.where(top.apply("Abs") < torch.finfo(COMPUTE).max, top, 0)
    y = (x - shift).apply("Exp").sum(axes).apply("Log") + shift
    return y.with_gradient((x, lambda dy: dy * (x - y).apply("Exp")))


def centred(x: Term, axes: Sequence[int]) -> Term:
    """The second pass removes what rounding left of a large mean."""
    roughly = x - x.mean(axes).detach()
    return roughly - roughly.mean(axes)


def _root(x: Term) -> Term:
    """A square root whose gradient at zero is zero, as in PyTorch's norms."""
    y = sqrt(x.g, x)
    return y.with_gradient((x, lambda dy: x.g.where(y.equals(0), 0, dy / (y * 2))))


def _freedom(x: Term, axes: list[int], correction: Any) -> Any:
    freedom = numel(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    require(freedom > 0 if isinstance(freedom, int | float) else correction in (None, 0, 1), "it has too few samples")
    return freedom


@rule("var.correction")
def variance(g: Builder, x: Term, dims: Any, correction: Any, keep: bool) -> Term:
    axes = _axes(x, dims)
    deviation = centred(x, axes)
    return ((deviation * deviation).sum(axes) / _freedom(x, axes, correction)).reshape(*g.result.shape)


@rule("std.correction")
def standard_deviation(g: Builder, x: Term, dims: Any, correction: Any, keep: bool) -> Term:
    """In double or scaled down, since the squares leave float32's range long before the result does."""
    axes = _axes(x, dims)
    freedom = _freedom(x, axes, correction)
    if not g.regime.provider.has_float64:
        exponent = clip(x.apply("Abs").reduce("ReduceMax", axes), 2.0**-126, 2.0**126).apply("Log") / math.log(2)
        scale = g.op("Pow", g.lift(2, COMPUTE), exponent.apply("Round"))  # dividing by a power of 2 loses no digit
        deviation = centred(x / scale, axes)
        y = sqrt(g, (deviation * deviation).sum(axes) / freedom) * scale
    else:
        wide = x.cast(torch.float64)
        deviation = wide - wide.reduce("ReduceSum", axes) / numel(x.shape[axis] for axis in axes)
        y = ((deviation * deviation).reduce("ReduceSum", axes) / freedom).apply("Sqrt").cast(COMPUTE)

    def gradient(dy: Term) -> Term:
        return g.where(y.equals(0), 0, dy / y / freedom) * centred(x, axes)

    return y.with_gradient((x, gradient)).reshape(*g.result.shape)


def _norm(x: Term, order: Any, axes: list[int]) -> Term:
    require(order in (1, 2), "only the 1-norm and the 2-norm are written in ONNX")
    return x.apply("Abs").sum(axes) if order == 1 else _root((x * x).sum(axes))


@rule("linalg_vector_norm", "norm.ScalarOpt_dim")
def vector_norm(g: Builder, x: Term, order: Any, dims: Any, *_: Any) -> Term:
    return _norm(x, order, _axes(x, dims)).reshape(*g.result.shape)


@rule("cosine_similarity")
def cosine_similarity(g: Builder, a: Term, b: Term, dim: int, eps: float) -> Term:
    require(a.shape == b.shape and a.dtype == b.dtype == COMPUTE, "its operands differ in shape or dtype")

    def unit(x: Term) -> Term:
        length = _norm(x, 2, _axes(x, dim))
        return divide(x, clamp(g, length, eps).with_gradient((length, lambda dy: dy)))

    return (unit(a) * unit(b)).sum(_axes(a, dim)).reshape(*g.result.shape)


@rule("cumsum")
def cumsum(g: Builder, x: Term, dim: int, dtype: Any) -> Term:
    require(x.rank and g.result.dtype != torch.bool, "its input is a scalar, or its result boolean")
    x, axis = x.cast(g.result.dtype), x.axis(dim)
    return running_sum(x, axis, 0).with_gradient((x, lambda dy: running_sum(dy, axis, 1)))
