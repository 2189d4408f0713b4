"""Batch, layer, group, instance and RMS norm."""

from collections.abc import Sequence
from typing import Any

import torch

from ortlab._engine.lower.table import require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, is_static, numel
from ortlab._ir.graph import Type

from .convolution import bias_gradient
from .elementwise import rsqrt
from .exact import clip
from .reductions import centred

_WIDEST_KERNEL_ROW = 4096  # ORT's kernel adds in sequence, and keeps only four digits over a million elements


def _standardized(x: Term, eps: float) -> Term:
    deviation = centred(x, [-1])
    inverse = rsqrt(x.g, (deviation * deviation).mean([-1]) + eps)
    y = deviation * inverse
    return y.with_gradient((x, lambda dy: (dy - dy.mean([-1]) - y * (dy * y).mean([-1])) * inverse))


def _normalize_last(x: Term, weight: Term | None, bias: Term | None, eps: float) -> Term:
    """ORT's gradient builder needs the weight, the bias and both statistics to be there."""
    g, width = x.g, x.shape[-1:]
    require(eps > 0, "its eps is not positive")
    if not is_static(width) or width[0] > _WIDEST_KERNEL_ROW:
        y = _standardized(x, eps)
        y = y * weight if weight else y
        return y + bias if bias else y
    statistics = Type(x.dtype, (*x.shape[:-1], 1))
    inputs = [x, weight or g.full(width, 1), bias or g.full(width, 0)]
    return g.multi("LayerNormalization", inputs, [Type(x.dtype, x.shape), statistics, statistics], epsilon=eps)[0]


@rule("layer_norm")
def layer_norm(g: Builder, x: Term, shape: Sequence[Dim], weight: Any, bias: Any, eps: float, _: bool) -> Term:
    width = numel(shape)
    rows = x.reshape(*x.shape[: -len(shape)], width)
    y = _normalize_last(rows, weight and weight.reshape(width), bias and bias.reshape(width), eps)
    return y.reshape(*x.shape)


def _per_channel(values: Term, x: Term) -> Term:
    return values.reshape(x.shape[1], *[1] * (x.rank - 2))


def _affine(y: Term, weight: Term | None, bias: Term | None) -> Term:
    y = y * _per_channel(weight, y) if weight else y
    return y + _per_channel(bias, y) if bias else y


@rule("group_norm")
def group_norm(g: Builder, x: Term, groups: Dim, weight: Any, bias: Any, eps: float, _: bool) -> Term:
    rows = x.reshape(x.shape[0], groups, numel([x.shape[1] // groups, *x.shape[2:]]))
    return _affine(_normalize_last(rows, None, None, eps).reshape(*x.shape), weight, bias)


@rule("instance_norm")
def instance_norm(g: Builder, x: Term, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> Term:
    uses_input, _, eps, _ = options
    require(uses_input and not mean and not var, "it tracks running statistics")
    return group_norm(g, x, x.shape[1], weight, bias, eps, False)


@rule("rms_norm")
def rms_norm(g: Builder, x: Term, shape: Sequence[Dim], weight: Term | None, eps: float | None) -> Term:
    y = x * rsqrt(g, (x * x).mean(range(-len(shape), 0)) + (torch.finfo(x.dtype).eps if eps is None else eps))
    return y * weight if weight else y


def _with_statistics(x: Term, weight: Term | None, bias: Term | None, mean: Term, variance: Term, eps: float) -> Term:
    """Like PyTorch's, backward reads the statistics again, and so sees an update that a later call made."""

    def scale(factor: Term | None) -> Term:
        inverse = rsqrt(x.g, variance + eps)
        return inverse * factor if factor else inverse

    return _affine(x - _per_channel(mean, x), scale(weight), bias).with_gradient(
        (x, lambda dy: dy * _per_channel(scale(weight), x)),
        (weight, lambda dy: bias_gradient(dy * (x - _per_channel(mean, x))) * scale(None)),
        (bias, bias_gradient),
    )


@rule("batch_norm")
def batch_norm(g: Builder, x: Term, weight: Any, bias: Any, running_mean: Any, running_var: Any, *options: Any) -> Term:
    """Written as arithmetic: ORT's operator trains in eval mode, and keeps the biased variance."""
    training, momentum, eps, _ = options
    if not training:
        return _with_statistics(x, weight, bias, running_mean, running_var, eps)

    rows = x.reshape(*x.shape[:2], numel(x.shape[2:]))
    count = numel([rows.shape[0], rows.shape[2]])
    require(count != 1, "it has one value a channel")

    def over_batch(values: Term) -> Term:
        return values.sum([2]).sum([0])

    roughly = over_batch(rows) / count
    deviation = rows - roughly
    residue = over_batch(deviation) / count  # what rounding left of the mean, which a small variance would magnify
    mean = roughly + residue
    squares = clip(over_batch(deviation * deviation) - residue * residue * count, 0, None)
    inverse = rsqrt(g, squares / count + eps)
    scale = inverse * _per_channel(weight, rows) if weight else inverse
    if running_mean and running_var:
        for old, new in (running_mean, mean), (running_var, squares / (count - 1)):
            g.updates[old.name] = (old * (1 - momentum) + new.reshape(*old.shape) * momentum).name

    def spread(dy: Term) -> Term:
        return over_batch(dy * (rows - mean)) * inverse

    def through_rows(dy: Term) -> Term:
        return (dy - ((rows - mean) * (spread(dy) * inverse / count) + over_batch(dy) / count)) * scale

    shift = _per_channel(bias, rows) - residue * scale if bias else -residue * scale
    y = (deviation * scale + shift).with_gradient(
        (rows, through_rows),
        (weight, lambda dy: spread(dy).reshape(x.shape[1])),
        (bias, lambda dy: over_batch(dy).reshape(x.shape[1])),
    )
    return y.reshape(*x.shape)
