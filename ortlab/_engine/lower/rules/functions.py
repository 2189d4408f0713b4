"""Elementwise functions for which ORT has no gradient, or no precise kernel."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term

from . import arithmetic, exact

FLOAT = torch.float32


@rule("cos")
def cos(g: Builder, x: Term) -> Term:
    x = x.cast(FLOAT)
    return x.apply("Cos").with_gradient((x, lambda dy: -dy * x.apply("Sin")))


@rule("erf")
def erf(g: Builder, x: Term) -> Term:
    """ORT's kernel turns a NaN into 1."""
    x = x.cast(FLOAT)
    y = g.where(x.apply("IsNaN"), x, x.apply("Erf"))
    return y.with_gradient((x, lambda dy: dy * (-(x * x)).apply("Exp") * (2 / math.sqrt(math.pi))))


@rule("log1p")
def log1p(g: Builder, x: Term) -> Term:
    x = x.cast(FLOAT)
    y = g.where(x.apply("Abs") < 0.5, arithmetic.log1p(x), (x + 1).apply("Log"))
    return y.with_gradient((x, lambda dy: dy / (x + 1)))


@rule("expm1")
def expm1(g: Builder, x: Term) -> Term:
    x = x.cast(FLOAT)
    half, power = (x * 0.5).apply("Tanh"), x.apply("Exp")
    y = g.where(x.apply("Abs") < 0.5, 2 * half / (1 - half), power - 1)
    return y.with_gradient((x, lambda dy: dy * (y + 1)))


def _logarithm(base: float | None) -> Callable[[Builder, Term], Term]:
    def lower(g: Builder, x: Term) -> Term:
        x = x.cast(FLOAT)
        return exact.log(x, base).with_gradient((x, lambda dy: dy / (x * math.log(base) if base else x)))

    return lower


rule("log")(_logarithm(None))
rule("log2")(_logarithm(2))
rule("log10")(_logarithm(10))
rule("isnan")(lambda g, x: x.cast(FLOAT).apply("IsNaN"))
rule("isinf")(lambda g, x: x.cast(FLOAT).apply("Abs").equals(math.inf))


def _step_function(value: Callable[[Term], Term]) -> Callable[[Builder, Term], Term]:
    def lower(g: Builder, x: Term) -> Term:
        require(x.dtype == FLOAT, "ORT has no kernel for it on integers")
        return value(x).with_gradient((x, lambda dy: g.full(x.shape, 0)))

    return lower


rule("floor")(_step_function(lambda x: x.apply("Floor")))
rule("ceil")(_step_function(lambda x: x.apply("Ceil")))
rule("round")(_step_function(lambda x: x.apply("Round")))
rule("sign")(_step_function(lambda x: (x > 0).cast(FLOAT) - (x < 0).cast(FLOAT)))


@rule("nan_to_num")
def nan_to_num(g: Builder, x: Term, nan: float | None, high: float | None, low: float | None) -> Term:
    require(x.dtype == FLOAT, "ORT has no kernel for it on integers")
    limits = torch.finfo(FLOAT)
    y = g.where(x.equals(math.inf), limits.max if high is None else high, x)
    y = g.where(x.equals(-math.inf), limits.min if low is None else low, y)
    return g.where(x.apply("IsNaN"), nan or 0, y)


@rule("threshold")
def threshold(g: Builder, x: Term, limit: Any, value: Any) -> Term:
    require(x.dtype == FLOAT, "ORT has no kernel for it on integers")
    return g.where(x <= limit, value, x)


def _scaled(g: Builder, x: Term, factor: Any) -> Term:
    """PyTorch applies the factor first, and the order shows in the last digit."""
    return x if factor == 1 else arithmetic.mul(g, x, factor)


@rule("addcmul")
def addcmul(g: Builder, x: Term, a: Term, b: Term, factor: Any) -> Term:
    return arithmetic.add(g, x, arithmetic.mul(g, _scaled(g, a, factor), b), 1)


@rule("addcdiv")
def addcdiv(g: Builder, x: Term, a: Term, b: Term, factor: Any) -> Term:
    return arithmetic.add(g, x, arithmetic.div(g, _scaled(g, a, factor), b), 1)


@rule("lerp.Scalar", "lerp.Tensor")
def lerp(g: Builder, start: Term, end: Term, weight: Any) -> Term:
    """From the nearer end, as in PyTorch, so that both ends are exact."""
    require(g.result.dtype == FLOAT, "ORT has no kernel for it on integers")
    share, span = g.lift(weight, FLOAT), end - start
    return g.where(share.apply("Abs") < 0.5, start + share * span, end - span * (1 - share))
