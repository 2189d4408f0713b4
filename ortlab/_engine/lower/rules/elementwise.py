"""Elementwise operators: arithmetic, comparison, selection and functions such as `log`."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import sympy
import torch

from ortlab._base.torch_internals.tracing import private_autograd
from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.precision import COMPUTE

from . import exact
from .exact import clip


def require_floats(dtype: torch.dtype) -> None:
    require(dtype == COMPUTE, "ORT has no kernel for it on integers")


def _operands(g: Builder, *values: Any) -> list[Term]:
    require(g.result.dtype != torch.bool, "ORT has no arithmetic on booleans")
    return [g.lift(value, g.result.dtype) for value in values]


def _sum(op: str, g: Builder, x: Any, y: Any, alpha: Any) -> Term:
    a, b = _operands(g, x, y)
    return g.op(op, a, b if alpha == 1 else b * alpha)


rule("add.Tensor", "add.Scalar")(partial(_sum, "Add"))
rule("sub.Tensor", "sub.Scalar")(partial(_sum, "Sub"))
rule("rsub.Tensor", "rsub.Scalar")(lambda g, x, y, alpha: _sum("Sub", g, y, x, alpha))


@rule("mul.Tensor", "mul.Scalar")
def mul(g: Builder, x: Any, y: Any) -> Term:
    a, b = g.lift(x, g.result.dtype), g.lift(y, g.result.dtype)
    return a & b if g.result.dtype == torch.bool else a * b


def divide(a: Term, b: Term) -> Term:
    """ORT's rule squares the divisor, which overflows long before PyTorch's does."""
    if b.name in a.g.graph.constants:
        return a / b
    return (a / b).with_gradient(
        (a, lambda dy: (dy / b).sum_to(a.shape)), (b, lambda dy: -(dy * (a / b / b)).sum_to(b.shape))
    )


@rule("div.Tensor", "div.Scalar")
def div(g: Builder, x: Any, y: Any) -> Term:
    return divide(*_operands(g, x, y))


@rule("remainder.Scalar")
def remainder(g: Builder, x: Term, y: Any) -> Term:
    require(g.result.dtype == torch.int64 and isinstance(y, int) and y > 0, "ORT can crash in this kind of division")
    return g.op("Mod", *_operands(g, x, y))


@rule("floor_divide", "floor_divide.Scalar")
def floor_divide(g: Builder, x: Term, y: Any) -> Term:
    return (g.lift(x, g.result.dtype) - remainder(g, x, y)) / y


@rule("div.Tensor_mode", "div.Scalar_mode")
def div_with_mode(g: Builder, x: Term, y: Any, mode: str | None) -> Term:
    require(mode != "trunc", "ORT can crash in this kind of division")
    return floor_divide(g, x, y) if mode else div(g, x, y)


@rule("pow.Tensor_Scalar", "square")
def power(g: Builder, x: Term, exponent: Any = 2) -> Term:
    (x,) = _operands(g, x)
    require(isinstance(exponent, int | float) and exponent != 0, "ORT's gradient for this exponent can be NaN")
    if exponent == 1:
        return x
    if exponent == 2:
        return (x * x).with_gradient((x, lambda dy: dy * 2 * x))
    if exponent == 3:
        return x * x * x
    require(x.dtype == COMPUTE, "ORT's integer powers are inexact")
    if exponent in (0.5, -0.5):
        return sqrt(g, x) if exponent > 0 else rsqrt(g, x)
    return g.op("Pow", x, g.lift(exponent, COMPUTE))


@rule("pow.Scalar")
def exponential(g: Builder, base: Any, x: Term) -> Term:
    is_positive = isinstance(base, int | float) and base > 0
    require(g.result.dtype == COMPUTE and is_positive, "its base is not a positive number")
    y = g.op("Pow", g.lift(base, COMPUTE), x.cast(COMPUTE))
    return y.with_gradient((x, lambda dy: dy * (y * math.log(base))))


@rule("sqrt")
def sqrt(g: Builder, x: Term) -> Term:
    x = x.cast(COMPUTE)
    y = exact.sqrt(x)
    return y.with_gradient((x, lambda dy: dy / (y * 2)))


@rule("rsqrt")
def rsqrt(g: Builder, x: Term) -> Term:
    x = x.cast(COMPUTE)
    y = exact.sqrt(x).apply("Reciprocal")
    return y.with_gradient((x, lambda dy: dy * -0.5 * (y * y * y)))


def finite_log1p(x: Term) -> Term:
    """For finite x above -1: the second part restores what rounding 1 + x lost."""
    rounded = x + 1
    return rounded.apply("Log") - (rounded - 1 - x) / rounded


def _unary(op: str, g: Builder, x: Term) -> Term:
    return _operands(g, x)[0].apply(op)


for _op in "Neg", "Abs", "Exp", "Reciprocal", "Sin", "Sigmoid":
    rule(_op.lower())(partial(_unary, _op))


def _comparison(compare: Callable[[Term, Term], Term], g: Builder, x: Term, y: Any) -> Term:
    floats = any(isinstance(each, float) or getattr(each, "dtype", None) == COMPUTE for each in (x, y))
    require(floats or x.dtype in (torch.int64, torch.bool), f"ORT would compare {x.dtype} differently")
    return compare(*(g.lift(each, COMPUTE if floats else torch.int64) for each in (x, y)))


rule("eq.Tensor", "eq.Scalar")(partial(_comparison, Term.equals))
rule("ne.Tensor", "ne.Scalar")(partial(_comparison, lambda a, b: ~a.equals(b)))
for _name in "lt", "le", "gt", "ge":
    rule(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_comparison, getattr(operator, _name)))


def _logical(op: str, g: Builder, *values: Any) -> Term:
    require(g.result.dtype == torch.bool, "it works on the bits of integers")
    return g.op(op, *(g.lift(value, torch.bool) for value in values))


for _op in "And", "Or", "Xor":
    _name = _op.lower()
    rule(f"logical_{_name}", f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar")(partial(_logical, _op))
rule("logical_not", "bitwise_not")(partial(_logical, "Not"))


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(g: Builder, condition: Term, chosen: Any, other: Any) -> Term:
    require(condition.dtype == torch.bool, "its condition is not boolean")
    return g.where(condition, chosen, other, g.result.dtype)


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(g: Builder, x: Term, mask: Term, value: Any) -> Term:
    require(x.dtype == COMPUTE or not isinstance(value, float), "its value does not fit the dtype")
    return where(g, mask, value, x)


@cache
def _gradient_passes_at_bound() -> bool:
    """Releases of PyTorch differ in this."""
    with private_autograd():
        x = torch.from_numpy(np.zeros((), np.float32)).requires_grad_()
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


@rule("clamp", "clamp_min")
def clamp(g: Builder, x: Term, low: Any, high: Any = None) -> Term:
    (x,) = _operands(g, x)
    bounds = [bound for bound in (low, high) if bound is not None]
    if not any(isinstance(bound, sympy.Expr) for bound in bounds):
        require(not any(map(math.isnan, bounds)), "a bound is NaN")

    def gradient(dy: Term) -> Term:
        below = operator.le if _gradient_passes_at_bound() else operator.lt
        pairs = [pair for pair in ((low, x), (x, high)) if None not in pair]
        return g.where(reduce(operator.and_, (below(g.lift(a, COMPUTE), g.lift(b, COMPUTE)) for a, b in pairs)), dy, 0)

    return clip(x, low, high).with_gradient((x, gradient))


@rule("clamp_max")
def clamp_max(g: Builder, x: Term, high: Any) -> Term:
    return clamp(g, x, None, high)


def _extreme(wins: Callable[[Term, Term], Term], g: Builder, x: Term, y: Term) -> Term:
    a, b = _operands(g, x, y)
    if a.dtype != COMPUTE:
        return g.where(wins(a, b), a, b, a.dtype)

    def gradient(own: Term, other: Term) -> Callable[[Term], Term]:
        return lambda dy: g.where(wins(other, own), 0, g.where(a.equals(b), dy * 0.5, dy)).sum_to(own.shape)

    return g.where(wins(a, b) | a.apply("IsNaN"), a, b).with_gradient((a, gradient(a, b)), (b, gradient(b, a)))


rule("maximum")(partial(_extreme, operator.gt))
rule("minimum")(partial(_extreme, operator.lt))


@rule("cos")
def cos(g: Builder, x: Term) -> Term:
    x = x.cast(COMPUTE)
    return x.apply("Cos").with_gradient((x, lambda dy: -dy * x.apply("Sin")))


@rule("erf")
def erf(g: Builder, x: Term) -> Term:
    """ORT's kernel turns a NaN into 1."""
    x = x.cast(COMPUTE)
    y = g.where(x.apply("IsNaN"), x, x.apply("Erf"))
    return y.with_gradient((x, lambda dy: dy * (-(x * x)).apply("Exp") * (2 / math.sqrt(math.pi))))


@rule("log1p")
def log1p(g: Builder, x: Term) -> Term:
    x = x.cast(COMPUTE)
    y = g.where(x.apply("Abs") < 0.5, finite_log1p(x), (x + 1).apply("Log"))
    return y.with_gradient((x, lambda dy: dy / (x + 1)))


@rule("expm1")
def expm1(g: Builder, x: Term) -> Term:
    x = x.cast(COMPUTE)
    half, power = (x * 0.5).apply("Tanh"), x.apply("Exp")
    y = g.where(x.apply("Abs") < 0.5, 2 * half / (1 - half), power - 1)
    return y.with_gradient((x, lambda dy: dy * (y + 1)))


def _logarithm(base: float | None, g: Builder, x: Term) -> Term:
    x = x.cast(COMPUTE)
    return exact.log(x, base).with_gradient((x, lambda dy: dy / (x * math.log(base) if base else x)))


rule("log")(partial(_logarithm, None))
rule("log2")(partial(_logarithm, 2))
rule("log10")(partial(_logarithm, 10))
rule("isnan")(lambda g, x: x.cast(COMPUTE).apply("IsNaN"))
rule("isinf")(lambda g, x: x.cast(COMPUTE).apply("Abs").equals(math.inf))


def _step_function(value: Callable[[Term], Term], g: Builder, x: Term) -> Term:
    require_floats(x.dtype)
    return value(x).with_gradient((x, lambda dy: g.full(x.shape, 0)))


rule("floor")(partial(_step_function, lambda x: x.apply("Floor")))
rule("ceil")(partial(_step_function, lambda x: x.apply("Ceil")))
rule("round")(partial(_step_function, lambda x: x.apply("Round")))
rule("sign")(partial(_step_function, lambda x: (x > 0).cast(COMPUTE) - (x < 0).cast(COMPUTE)))


@rule("nan_to_num")
def nan_to_num(g: Builder, x: Term, nan: float | None, high: float | None, low: float | None) -> Term:
    require_floats(x.dtype)
    limits = torch.finfo(COMPUTE)
    y = g.where(x.equals(math.inf), limits.max if high is None else high, x)
    y = g.where(x.equals(-math.inf), limits.min if low is None else low, y)
    return g.where(x.apply("IsNaN"), nan or 0, y)


@rule("threshold")
def threshold(g: Builder, x: Term, limit: Any, value: Any) -> Term:
    require_floats(x.dtype)
    return g.where(x <= limit, value, x)


def _add_scaled(combine: Callable[..., Term], g: Builder, x: Term, a: Term, b: Term, factor: Any) -> Term:
    """PyTorch applies the factor first, and the order shows in the last digit."""
    return _sum("Add", g, x, combine(g, a if factor == 1 else mul(g, a, factor), b), 1)


rule("addcmul")(partial(_add_scaled, mul))
rule("addcdiv")(partial(_add_scaled, div))


@rule("lerp.Scalar", "lerp.Tensor")
def lerp(g: Builder, start: Term, end: Term, weight: Any) -> Term:
    """From the nearer end, as in PyTorch, so that both ends are exact."""
    require_floats(g.result.dtype)
    share = g.lift(weight, COMPUTE)
    span = end - start
    return g.where(share.apply("Abs") < 0.5, start + share * span, end - span * (1 - share))
