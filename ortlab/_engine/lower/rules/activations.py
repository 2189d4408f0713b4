"""Activation functions, with PyTorch's gradients at their kinks and in their tails."""

from functools import partial
from typing import Any

import torch

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.graph import MICROSOFT

from . import exact
from .elementwise import finite_log1p, require_floats
from .exact import clip


@rule("relu")
def relu(g: Builder, x: Term) -> Term:
    require_floats(x.dtype)
    return x.apply("Relu")


@rule("tanh")
def tanh(g: Builder, x: Term) -> Term:
    x = x.cast(torch.float32)
    y = exact.tanh(x)
    return y.with_gradient((x, lambda dy: g.op("TanhGrad", dy, y, domain=MICROSOFT)))


@rule("gelu")
def gelu(g: Builder, x: Term, approximate: str) -> Term:
    return x.apply("FastGelu" if approximate == "tanh" else "Gelu", domain=MICROSOFT)


@rule("silu")
def silu(g: Builder, x: Term) -> Term:
    return x.apply("QuickGelu", domain=MICROSOFT, alpha=1.0)


@rule("leaky_relu")
def leaky_relu(g: Builder, x: Term, slope: float) -> Term:
    def gradient(dy: Term) -> Term:
        """ORT's rule reads the sign of the result, which is wrong unless the slope is positive."""
        positive = (x > 0).cast(x.dtype)
        return dy * (positive + (1 - positive) * slope)

    require(isinstance(slope, int | float), "its slope changes between calls")
    return x.apply("LeakyRelu", alpha=float(slope)).with_gradient((x, gradient))


@rule("prelu")
def prelu(g: Builder, x: Term, slope: Term) -> Term:
    slope = slope.reshape(*slope.shape, *[1] * (x.rank - 2)) if x.rank > 1 and slope.rank else slope.reshape()
    return g.where(x > 0, x, x * slope)


@rule("hardtanh", "relu6")
def hardtanh(g: Builder, x: Term, low: Any = 0, high: Any = 6) -> Term:
    require_floats(x.dtype)
    return clip(x, low, high).with_gradient((x, lambda dy: g.where((x <= low) | (x >= high), 0, dy)))


@rule("hardsigmoid")
def hardsigmoid(g: Builder, x: Term) -> Term:
    return (clip(x + 3, 0, 6) / 6).with_gradient((x, lambda dy: g.where((x > -3) & (x < 3), dy / 6, 0)))


@rule("hardswish")
def hardswish(g: Builder, x: Term) -> Term:
    def gradient(dy: Term) -> Term:
        return g.where(x <= -3, 0, g.where(x < 3, dy * (x / 3 + 0.5), dy))

    return (x * clip(x + 3, 0, 6) / 6).with_gradient((x, gradient))


@rule("elu")
def elu(g: Builder, x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    def exponent() -> Term:
        return clip(x, None, 0) * input_scale

    half = exact.tanh(exponent() * 0.5)
    expm1 = 2 * half / (1 - half)  # keeps its digits near zero
    y = clip(x, 0, None) * scale + expm1 * (alpha * scale)
    return y.with_gradient(
        (x, lambda dy: dy * g.where(x > 0, scale, exponent().apply("Exp") * (alpha * scale * input_scale)))
    )


rule("selu")(partial(elu, alpha=1.6732632423543772, scale=1.0507009873554805, input_scale=1))


@rule("celu")
def celu(g: Builder, x: Term, alpha: float) -> Term:
    require(alpha > 0, "its alpha is not positive")
    return elu(g, x, alpha, 1, 1 / alpha)


def _smooth_part(x: Term) -> Term:
    return finite_log1p((-x.apply("Abs")).apply("Exp"))


@rule("softplus")
def softplus(g: Builder, x: Term, beta: float, threshold: float) -> Term:
    z = x * beta
    y = g.where(z > threshold, x, (clip(z, 0, None) + _smooth_part(z)) / beta)
    return y.with_gradient((x, lambda dy: g.where(x * beta > threshold, dy, dy * (x * beta).apply("Sigmoid"))))


@rule("log_sigmoid")
def log_sigmoid(g: Builder, x: Term) -> Term:
    return (clip(x, None, 0) - _smooth_part(x)).with_gradient((x, lambda dy: dy * (-x).apply("Sigmoid")))


@rule("mish")
def mish(g: Builder, x: Term) -> Term:
    return x * tanh(g, softplus(g, x, 1, 20))


@rule("glu")
def glu(g: Builder, x: Term, dim: int) -> Term:
    axis = x.axis(dim)
    half = g.result.shape[axis]
    return x.narrow(axis, 0, half) * x.narrow(axis, half, half).apply("Sigmoid")


def _softmax(op: str, g: Builder, x: Term, dim: int, *_: Any) -> Term:
    """The gradient kernels of Softmax and LogSoftmax are only quick along the last axis."""
    rows = x.cast(torch.float32).reshape(*x.shape or (1,))
    return rows.swap(dim, -1).apply(op, axis=-1).swap(dim, -1).reshape(*x.shape)


rule("softmax.int", "_softmax")(partial(_softmax, "Softmax"))
rule("log_softmax.int", "_log_softmax")(partial(_softmax, "LogSoftmax"))


@rule(pure.dropout)
def dropout(g: Builder, x: Term, keep: Term, p: float) -> Term:
    """The mask is stashed as one byte an element, and widened again in backward."""
    scale = g.constant(1 / (1 - p), torch.float32)
    return x * g.op("DequantizeLinear", keep, scale, dtype=torch.float32)
