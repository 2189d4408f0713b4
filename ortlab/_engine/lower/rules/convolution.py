"""Convolutions, and their gradients written as forward convolutions."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ortlab._engine.lower.table import per_axis, require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Shape, is_static, numel, tidy

from .layout import flipped


@dataclass(frozen=True, slots=True)
class Window:
    """How a convolution's kernel slides. `before` and `after` are the padding on each axis."""

    strides: list[int]
    before: list[int]
    after: list[int]
    dilations: list[int]
    groups: int

    @classmethod
    def of(cls, rank: int, strides: Any, padding: Any, dilations: Any, groups: int) -> "Window":
        require(isinstance(groups, int), "its number of groups changes between calls")
        padding = per_axis(padding, rank)
        return cls(per_axis(strides, rank), padding, padding, per_axis(dilations, rank), groups)

    @classmethod
    def from_attributes(cls, attributes: dict[str, Any]) -> "Window":
        rank, pads = len(attributes["strides"]), attributes["pads"]
        return cls(attributes["strides"], pads[:rank], pads[rank:], attributes["dilations"], attributes["group"])

    def attributes(self) -> dict[str, Any]:
        pads = self.before + self.after
        return {"strides": self.strides, "pads": pads, "dilations": self.dilations, "group": self.groups}

    def spans(self, kernel: Shape) -> list[Any]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, self.dilations, strict=True)]


def convolve(x: Term, weight: Term, bias: Term | None, window: Window, sizes: Shape) -> Term:
    """`sizes` are those of the result, after its batch and its channels."""
    inputs = [x, weight, *([bias] if bias else [])]
    return x.g.op("Conv", *inputs, shape=(x.shape[0], weight.shape[0], *sizes), **window.attributes())


def input_gradient(dy: Term, weight: Term, window: Window, shape: Shape) -> Term:
    """Also the forward pass of a transposed convolution."""
    g, kernel, groups = dy.g, weight.shape[2:], window.groups
    spans = window.spans(kernel)
    rank = len(kernel)
    before, after = (
        [span - 1 - pad for span, pad in zip(spans, side, strict=True)] for side in (window.before, window.after)
    )
    if set(window.strides) == {1} and min(before + after) >= 0:
        mirrored = flipped(weight, range(2, weight.rank))
        if groups == 1:
            mirrored = mirrored.swap(0, 1)
        else:
            grouped = mirrored.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
            mirrored = grouped.swap(1, 2).reshape(shape[1], weight.shape[0] // groups, *kernel)
        return convolve(dy, mirrored, None, Window([1] * rank, before, after, window.dilations, groups), shape[2:])
    parts = zip(dy.shape[2:], window.strides, spans, window.before, window.after, strict=True)
    covered = [(size - 1) * stride + span - start - end for size, stride, span, start, end in parts]
    # The last window may end before the input does. A symbolic gap counts as the largest, and is cut off below.
    gaps = [tidy(size - got) for size, got in zip(shape[2:], covered, strict=True)]
    extra = [gap if isinstance(gap, int) else stride - 1 for gap, stride in zip(gaps, window.strides, strict=True)]
    sizes = map(operator.add, covered, extra)
    dx = g.op("ConvTranspose", dy, weight, shape=(*shape[:2], *sizes), output_padding=extra, **window.attributes())
    for axis in range(2, dx.rank):
        dx = dx.narrow(axis, 0, shape[axis])
    return dx


def weight_gradient(dy: Term, x: Term, window: Window, shape: Shape) -> Term:
    """Convolves the input with the gradient, the batch taking the place of the channels."""
    groups = window.groups
    rank = x.rank - 2
    batch = x.shape[0]
    area = numel(dy.shape[2:])
    is_pointwise = groups == 1 and numel(shape[2:]) == 1 and not any(window.before + window.after)
    if is_pointwise:
        for axis, stride in enumerate(window.strides, 2):
            x = x.narrow(axis, 0, dy.shape[axis], stride)
        window = replace(window, strides=[1] * rank)
    if is_pointwise and is_static([area, *shape]) and area >= min(shape[:2]):  # one product an image is then small
        rows, columns = (each.reshape(*each.shape[:2], area) for each in (dy, x))
        return rows.matmul(columns, transB=1).sum([0]).reshape(*shape)
    x = x.pad(window.before, window.after)
    for axis, (span, stride) in enumerate(zip(window.spans(shape[2:]), window.strides, strict=True), 2):
        x = x.narrow(axis, 0, tidy((dy.shape[axis] - 1) * stride + span) if stride > 1 else x.shape[axis])
    spatial = x.shape[2:]
    images = x.reshape(batch, groups, shape[1], *spatial).swap(0, 2).reshape(shape[1], groups * batch, *spatial)
    sliding = Window(window.dilations, [0] * rank, [0] * rank, window.strides, groups)
    dw = convolve(images, dy.swap(0, 1), None, sliding, shape[2:])
    return dw.swap(0, 1).reshape(*shape)


def bias_gradient(dy: Term) -> Term:
    return dy.sum(range(2, dy.rank)).sum([0]).reshape(dy.shape[1])


def with_batch_axis(x: Term, rank: int) -> tuple[Term, Shape]:
    """The input, and the shape of the result. PyTorch also takes an image without a batch axis."""
    require(x.dtype == torch.float32, "ORT's convolutions and pooling are for floats")
    lead = (1,) * (rank + 2 - x.rank)
    return x.reshape(*lead, *x.shape), lead + x.g.result.shape


@rule("conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding")
def convolution(
    g: Builder, x: Term, weight: Term, bias: Any, strides: Any, padding: Any, dilations: Any, groups: int
) -> Term:
    x, shape = with_batch_axis(x, weight.rank - 2)
    require(is_static(weight.shape[2:]), "the size of its kernel changes between calls")
    window = Window.of(x.rank - 2, strides, [0] if isinstance(padding, str) else padding, dilations, groups)
    if padding == "same":
        spans = window.spans(weight.shape[2:])
        window = replace(window, before=[(span - 1) // 2 for span in spans], after=[span // 2 for span in spans])
    return convolve(x, weight, bias, window, shape[2:]).reshape(*g.result.shape)


@rule("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def transposed_convolution(
    g: Builder, x: Term, weight: Term, bias: Any, strides: Any, padding: Any, extra: Any, groups: int, dilations: Any
) -> Term:
    x, shape = with_batch_axis(x, weight.rank - 2)
    require(is_static(weight.shape[2:]), "the size of its kernel changes between calls")
    window = Window.of(x.rank - 2, strides, padding, dilations, groups)
    fits = all(more < stride for more, stride in zip(per_axis(extra, x.rank - 2), window.strides, strict=True))
    require(fits, "its output_padding is not smaller than its stride")
    y = input_gradient(x, weight, window, shape).with_gradient(
        (x, lambda dy: convolve(dy, weight, None, window, x.shape[2:])),
        (weight, lambda dy: weight_gradient(x, dy, window, weight.shape)),
    )
    return (y + bias.reshape(shape[1], *[1] * (x.rank - 2)) if bias else y).reshape(*g.result.shape)
