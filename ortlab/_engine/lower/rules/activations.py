"""Activation functions, with PyTorch's gradients at their kinks and in their tails."""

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


@rule("hardtanh")
def hardtanh(g: Builder, x: Term, low: Any, high: Any) -> Term:
    require_floats(x.dtype)
    return clip(x, low, high).with_gradient((x, lambda dy: g.where((x <= low) | (x >= high), 0, dy)))


@rule("relu6")
def relu6(g: Builder, x: Term) -> Term:
    return hardtanh(g, x, 0, 6)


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


@rule("selu")
def selu(g: Builder, x: Term) -> Term:
    return elu(g, x, 1.6732632423543772, 1.0507009873554805, 1)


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


def along_last_axis(op: str, x: Term, dim: int) -> Term:
    """The gradient kernels of Softmax and LogSoftmax are only quick along the last axis."""
    if x.rank == 0:
        return along_last_axis(op, x.reshape(1), 0).reshape()
    return x.swap(dim, -1).apply(op, axis=-1).swap(dim, -1)


@rule("softmax.int", "_softmax")
def softmax(g: Builder, x: Term, dim: int, _: Any) -> Term:
    return along_last_axis("Softmax", x.cast(torch.float32), dim)


@rule("log_softmax.int", "_log_softmax")
def log_softmax(g: Builder, x: Term, dim: int, _: Any) -> Term:
    return along_last_axis("LogSoftmax", x.cast(torch.float32), dim)


@rule(pure.dropout)
def dropout(g: Builder, x: Term, keep: Term, p: float) -> Term:
    """The mask is stashed as one byte an element, and widened again in backward."""
    scale = g.constant(1 / (1 - p), torch.float32)
    return x * g.op("DequantizeLinear", keep, scale, dtype=torch.float32)
