"""Runs convolutions on ORT's blocked-channel kernels, which are several times quicker than its plain one.

ORT only does this itself for constant weights. Here the weights are put into that layout on every run.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ortlab._base import ort_internals as runtime
from ortlab._engine.gradient.rewriting import Rewriter
from ortlab._engine.lower.rules.layout import flipped
from ortlab._ir.builder import Term
from ortlab._ir.dims import Dim, Shape, is_static, numel, tidy
from ortlab._ir.graph import Node

BLOCKED = "com.microsoft.nchwc"
_SMALL = 1 << 18  # multiply-adds, below which changing the layout costs more than it saves
_FEW_WINDOWS = 16
_MOST_OVERLAP = 4  # windows on one element; the columns are this many times as large as the result


@functools.cache
def block_size() -> int:
    """How many channels this processor's kernels take together, or 0 if it has no such kernels."""
    model = runtime.parse_model(f"(float[1, 4, 1, 1] x) => (float[] y) {{ y = {BLOCKED}.ReorderInput(x) }}")
    try:
        session = runtime.open_session(model, runtime.session_options(threads=1))
    except runtime.EngineFailure:
        return 0
    size = session.run(["y"], {"x": np.zeros((1, 4, 1, 1), np.float32)}, None)[0].shape[1]
    return size if size > 4 else 0


def _filled(x: Term, axis: int, block: int) -> Term:
    """With zeros up to a whole number of blocks."""
    missing: list[Dim] = [0] * (x.rank - axis)
    return x.pad(missing, [tidy(-x.shape[axis] % block), *missing[1:]])


def _blocked(x: Term, block: int) -> Term:
    return _filled(x, 1, block).apply("ReorderInput", domain=BLOCKED)


def _as_product(x: Term, weight: Term, dilations: list[int], shape: Shape) -> Term:
    """A single window, as in the weight gradient of a 1x1 convolution."""
    for axis, step in enumerate(dilations, 2):
        x = x.narrow(axis, 0, weight.shape[axis], step)
    rows, filters = (each.reshape(each.shape[0], numel(weight.shape[1:])) for each in (x, weight))
    return x.g.op("Gemm", rows, filters, transB=1).reshape(*shape)


def _through_columns(x: Term, weight: Term, options: dict[str, Any], shape: Shape) -> Term | None:
    """ConvTranspose is slow on its transposed weight. As two nodes, it holds the columns of all images at once."""
    g, kernel = x.g, weight.shape[2:]
    if x.rank > 4 or options["group"] != 1 or numel(kernel) > _MOST_OVERLAP * numel(options["strides"]):
        return None
    filters = weight.reshape(weight.shape[0], numel(weight.shape[1:])).swap(0, 1)
    columns = g.op("MatMul", filters, x.reshape(*x.shape[:2], numel(x.shape[2:])))
    window = _in_a_plane(options) if x.rank == 3 else options
    image, kernel = ((1, *sizes)[-2:] for sizes in (shape[2:], kernel))
    sliding = {key: window[key] for key in ("strides", "dilations", "pads")}
    y = g.op("Col2Im", columns, g.sizes(image), g.sizes(kernel), shape=(*shape[:2], *image), **sliding)
    return y.reshape(*shape)


def _in_a_plane(options: dict[str, Any]) -> dict[str, Any]:
    """A window along one axis, as one on an image with a single row."""
    before, after = options["pads"]
    return options | {key: [1, *options[key]] for key in ("strides", "dilations")} | {"pads": [0, before, 0, after]}


def _before_mirroring(r: Rewriter, weight: Term) -> Term | None:
    """For an input's gradient, the layer's own weight, of which this is the flipped transpose."""
    swap = r.made_by(weight, "Transpose")
    flip = swap and swap.node.attributes["perm"] == [1, 0, 2, 3] and r.made_by(swap.inputs[0], "Slice")
    if not flip or flip.inputs[0].shape != (weight.shape[1], weight.shape[0], *weight.shape[2:]):
        return None
    axes, steps = (r.g.graph.known[each.name] for each in flip.inputs[3:])
    return flip.inputs[0] if (axes, steps) == ((2, 3), (-1, -1)) else None


def _blocked_filters(r: Rewriter, weight: Term, together: int, block: int) -> Term:
    """In the order [output block, input block, y, x, input, output], with `together` inputs in a block.

    Transpose is slow on short runs of memory, so those are moved by ReorderInput and Gather.
    """
    g, kernel, taps = r.g, weight.shape[2:], numel(weight.shape[2:])
    unflipped, swap = _before_mirroring(r, weight), r.made_by(weight, "Transpose")
    by_input = unflipped or (swap.inputs[0] if swap and swap.node.attributes["perm"] == [1, 0, 2, 3] else None)
    if by_input:
        blocked = _blocked(_filled(by_input, 0, together), block)
        ins, outs = blocked.shape[:2]
        filters = blocked.reshape(ins, outs // block, taps * block).swap(0, 1)
    else:
        filled = _filled(_filled(weight, 1, together), 0, block)
        outs, ins = filled.shape[:2]
        filters = _blocked(filled.reshape(1, outs, ins * taps, 1), block)
    if taps != 1 and (together > 1 or unflipped):
        runs = filters.reshape(outs // block * (ins // together), together * taps, block)
        places = g.arange(together * taps).reshape(together, taps).swap(0, 1)
        filters = g.op("Gather", runs, (flipped(places, [0]) if unflipped else places).reshape(taps * together), axis=1)
    return filters.reshape(outs, ins, *kernel)


def _on_blocked_kernel(
    r: Rewriter, x: Term, weight: Term, bias: list[Term], options: dict[str, Any], shape: Shape
) -> Term | None:
    g, block, groups = r.g, block_size(), options["group"]
    is_depthwise = groups == x.shape[1] == shape[1] and groups % block == 0
    if groups != 1 and not is_depthwise:
        return None

    is_narrow = groups == 1 and isinstance(x.shape[1], int) and x.shape[1] < block  # then ORT reads the plain layout
    together = 1 if is_narrow or is_depthwise else block
    filters = _blocked_filters(r, weight, together, block)
    outs = filters.shape[0]
    operands = x if is_narrow else _blocked(x, block), filters, *(_filled(each, 0, block) for each in bias)
    y = g.op("Conv", *operands, domain=BLOCKED, shape=(shape[0], outs, *shape[2:]), **options)
    return y.apply("ReorderOutput", domain=BLOCKED, channels=shape[1], shape=shape)


def _swapped_in_blocks(r: Rewriter, node: Node, y: Term) -> Term | None:
    """A weight's gradient comes with inputs before outputs. While it is blocked, longer runs of memory are moved."""
    reorder = r.made_by(y, "ReorderOutput")
    if not reorder or node.attributes["perm"] != [1, 0, 2, 3] or r.uses[y.name] > 1:
        return None
    (blocked,), block = reorder.inputs, block_size()
    (ins, outs), taps = blocked.shape[:2], numel(blocked.shape[2:])
    swapped = blocked.reshape(ins, outs // block, taps * block).swap(0, 1).reshape(1, outs, ins * taps, 1)
    plain = swapped.apply("ReorderOutput", domain=BLOCKED, channels=y.shape[1], shape=(1, y.shape[1], ins * taps, 1))
    return plain.reshape(y.shape[1], ins, *y.shape[2:])


def speed_up_convolution(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    if node.op == "Transpose" and node.place.stands_for == "ConvGrad":
        return _swapped_in_blocks(r, node, inputs[0])
    if node.op not in ("Conv", "ConvTranspose") or node.domain:
        return None
    g, options, (x, weight, *bias) = r.g, node.attributes, inputs
    shape, groups = g.graph.types[node.outputs[0]].shape, options["group"]
    g.place = replace(node.place, stands_for=node.place.stands_for or node.op)
    if node.op == "ConvTranspose":
        return _through_columns(x, weight, options, shape)
    is_dense = groups == 1 and not any(options["pads"])
    if is_dense and numel(shape[2:]) == 1 and not bias:
        return _as_product(x, weight, options["dilations"], shape)

    work = numel([*shape, *weight.shape[1:]])
    is_product = is_dense and numel(weight.shape[2:]) == 1 and set(options["strides"]) == {1}  # plain Conv is a Gemm
    if not block_size() or is_product or not is_static(shape[1:2]) or (is_static([work]) and work < _SMALL):
        return None
    if x.rank == 4:
        return _on_blocked_kernel(r, x, weight, bias, options, shape)
    # Along one axis the plain kernel is slow only where it has few windows, as for a weight's gradient.
    if x.rank == 3 and groups == 1 and is_static(shape[2:]) and shape[2] <= _FEW_WINDOWS:
        x, weight = (each.reshape(*each.shape[:2], 1, each.shape[2]) for each in (x, weight))
        y = _on_blocked_kernel(r, x, weight, bias, _in_a_plane(options), (*shape[:2], 1, shape[2]))
        return y and y.reshape(*shape)
    return None
