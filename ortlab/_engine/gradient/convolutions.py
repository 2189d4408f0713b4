"""Runs convolutions on ORT's blocked-channel kernels, which are several times quicker than its plain one.

ORT only does this itself for constant weights. Here the weights are put into that layout on every run.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ortlab._base import ort_internals as runtime
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, Shape, is_static, numel, tidy
from ortlab._ir.graph import Node
from ortlab._ir.serialize import to_model

from .rewriting import Rewriter

_BLOCKED = "com.microsoft.nchwc"
_SMALL = 1 << 18  # multiply-adds, below which changing the layout costs more than it saves


@functools.cache
def _block_size() -> int:
    """How many channels this processor's kernels take together, or 0 if it has no such kernels."""
    g = Builder()
    g.graph.outputs = [g.input("x", torch.float32, (1, 4, 1, 1)).apply("ReorderInput", domain=_BLOCKED).name]
    model = to_model(g.graph)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    try:
        session = runtime.open_session(model.SerializeToString(), runtime.session_options(threads=1))
    except runtime.EngineFailure:
        return 0
    size = session.run(g.graph.outputs, {"x": np.zeros((1, 4, 1, 1), np.float32)}, None)[0].shape[1]
    return size if size > 4 else 0


def _filled(x: Term, axis: int, block: int) -> Term:
    """With zeros up to a whole number of blocks."""
    missing: list[Dim] = [0] * (x.rank - axis)
    return x.pad(missing, [tidy(-x.shape[axis] % block), *missing[1:]])


def _blocked(x: Term, block: int) -> Term:
    return _filled(x, 1, block).apply("ReorderInput", domain=_BLOCKED)


def _as_product(x: Term, weight: Term, dilations: list[int], shape: Shape) -> Term:
    """A single window, as in the weight gradient of a 1x1 convolution."""
    for axis, step in enumerate(dilations, 2):
        x = x.narrow(axis, 0, weight.shape[axis], step)
    rows, filters = (each.reshape(each.shape[0], numel(weight.shape[1:])) for each in (x, weight))
    return x.g.op("Gemm", rows, filters, transB=1).reshape(*shape)


def _before_mirroring(r: Rewriter, weight: Term) -> Term | None:
    """For an input's gradient, the layer's own weight, of which this is the flipped transpose."""
    swap = r.made_by(weight, "Transpose")
    flip = swap and swap[0].attributes["perm"] == [1, 0, 2, 3] and r.made_by(swap[1][0], "Slice")
    if not flip or flip[1][0].shape != (weight.shape[1], weight.shape[0], *weight.shape[2:]):
        return None
    axes, steps = (r.g.graph.known[each.name] for each in flip[1][3:])
    return flip[1][0] if (axes, steps) == ((2, 3), (-1, -1)) else None


def speed_up_convolution(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    if node.op != "Conv" or node.domain:
        return None
    g, options, (x, weight, *bias) = r.g, node.attributes, inputs
    shape, groups = g.graph.types[node.outputs[0]].shape, options["group"]
    g.place = replace(node.place, stands_for=node.place.stands_for or node.op)
    is_dense = groups == 1 and not any(options["pads"])
    if is_dense and numel(shape[2:]) == 1 and not bias:
        return _as_product(x, weight, options["dilations"], shape)

    work, block = numel([*shape, *weight.shape[1:]]), _block_size()
    is_product = is_dense and numel(weight.shape[2:]) == 1 and set(options["strides"]) == {1}  # plain Conv is a Gemm
    if x.rank != 4 or not block or is_product or not is_static(shape[1:2]) or (is_static([work]) and work < _SMALL):
        return None
    is_depthwise = groups == x.shape[1] == shape[1] and groups % block == 0
    if groups != 1 and not is_depthwise:
        return None

    is_narrow = groups == 1 and isinstance(x.shape[1], int) and x.shape[1] < block  # then ORT reads the plain layout
    together = 1 if is_narrow or is_depthwise else block
    unflipped = _before_mirroring(r, weight)
    by_input = _blocked(
        _filled(unflipped or weight.swap(0, 1), 0, together), block
    )  # [input, output block, y, x, output]
    (ins, outs), kernel = by_input.shape[:2], weight.shape[2:]
    parts = by_input.reshape(ins // together, together, outs // block, numel(kernel), block)
    filters = parts.permute(2, 0, 3, 1, 4)
    if unflipped:  # here a tap is a run of memory, where a reversing Slice would move one number at a time
        filters = g.op("Gather", filters, g.constant(range(numel(kernel))[::-1], torch.int64), axis=2)
    filters = filters.reshape(outs, ins, *kernel)
    operands = x if is_narrow else _blocked(x, block), filters, *(_filled(each, 0, block) for each in bias)
    y = g.op("Conv", *operands, domain=_BLOCKED, shape=(shape[0], outs, *shape[2:]), **options)
    return y.apply("ReorderOutput", domain=_BLOCKED, channels=shape[1], shape=shape)
