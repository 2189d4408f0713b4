"""The forms in which OpenVINO's kernels give PyTorch's numbers. They are written just before a session opens."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ortlab._engine.gradient.rewriting import Rewriter
from ortlab._engine.lower.rules.exact import clip
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Shape, is_static, replaced
from ortlab._ir.fragment import MATRIX_PRODUCTS, VIEWS
from ortlab._ir.graph import LIVE_ROWS, RESHAPES, SIZES, Graph, Node
from ortlab._ir.precision import COMPUTE

from .nodes import PRODUCTS, REDUCTIONS

_LOSE_NAN = {"Exp", "Relu", "Clip", "HardSigmoid"}
_CONVERSIONS = {"to", "_to_copy", "type_as", "autocast"}
_SMOOTH = {  # nothing here compares or subtracts, so no reader can tell that another saw more digits
    *(*VIEWS, *MATRIX_PRODUCTS, *_CONVERSIONS, "contiguous", "clone", "cat", "pack_rows", "unpack_rows", "dropout"),
    *("add", "mul", "neg", "pow", "mean", "rsqrt", "tanh", "gelu", "silu", "layer_norm", "rms_norm", "attention"),
}
_DROPPED_BITS = 16  # of a float32, in bfloat16
_TILE = 32  # numbers in bfloat16 that AMX reads at once
_LARGEST_SHIFTED = 1e25  # so that the shift cannot make any float32 overflow


def for_openvino(graph: Graph, multiplies_in_bfloat16: bool) -> Graph:
    """The same values from the same inputs, though the outputs have new names."""
    rewriter = Rewriter(Builder.resuming(graph))
    products = [_in_bfloat16] if multiplies_in_bfloat16 else []
    is_smooth = _SMOOTH.issuperset(call.name for call in graph.calls)
    roundings = [_narrowed_once, *[_unrounded] * is_smooth, _rounded_to_nearest]
    for change in _written_out, _reduced_first, _with_fixed_sizes, *products, *roundings, _keeping_nan:
        rewriter.apply(change)
    return rewriter.g.graph


def _with_fixed_sizes(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """OpenVINO fuses little unless it can see which sizes never change, and the table of sizes hides that."""
    g = r.g
    if node.op == "Reshape":
        return _reshaped(inputs[0], g.graph.types[node.outputs[0]].shape)
    sizes = g.graph.known.get(node.outputs[0], ()) if SIZES in node.inputs else ()
    return _vector(g, sizes) if len(sizes) > 1 else None


def _vector(g: Builder, sizes: Shape) -> Term:
    return g.sizes(sizes) if is_static(sizes) else g.concat([g.sizes([size]) for size in sizes], 0)


def _reshaped(x: Term, shape: Shape) -> Term:
    """The first size that changes is left for OpenVINO to work out, since it may be a count of live rows."""
    first = next((at for at, dim in enumerate(shape) if not isinstance(dim, int)), None)
    return x.g.op("Reshape", x, _vector(x.g, shape if first is None else replaced(shape, first, -1)), shape=shape)


def _layer_norm(x: Term, weight: Term, bias: Term, epsilon: float) -> list[Term]:
    mean = x.reduce("ReduceMean", [-1])
    inverse = (((x - mean) * (x - mean)).reduce("ReduceMean", [-1]) + epsilon).apply("Sqrt").apply("Reciprocal")
    return [(x - mean) * inverse * weight + bias, mean, inverse]


def _softmax(x: Term, axis: int) -> Term:
    """The kernel gives zeros for a row with NaN or infinity."""
    g, is_fit = x.g, x.reduce("ReduceSum", [axis]) < math.inf
    return x.apply("Softmax", axis=axis) + g.op("Where", is_fit, g.lift(0, COMPUTE), g.lift(math.nan, COMPUTE))


_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "LayerNormalization": _layer_norm,  # OpenVINO's gives no statistics
    "Softmax": _softmax,
    "FastGelu": lambda x: (((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).apply("Tanh") + 1) * 0.5 * x,
    "DequantizeLinear": lambda mask, scale: mask.cast(COMPUTE) * scale,  # or it takes the model for a quantized one
    "Greater": lambda a, b: b < a,  # NaN counts as greater, but not as less
    "GreaterOrEqual": lambda a, b: b <= a,
}


def _written_out(r: Rewriter, node: Node, inputs: list[Any]) -> Any:
    return _WRITTEN_OUT[node.op](*inputs, **node.attributes) if node.op in _WRITTEN_OUT else None


def _reduced_first(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """OpenVINO moves a reduction ahead of a reshape that adds axes of size 1, and then misplaces them."""
    reshape = node.op in REDUCTIONS and node.inputs[1] in r.g.graph.known and r.made_by(inputs[0], *RESHAPES)
    if not reshape:
        return None
    x, source = inputs[0], reshape.inputs[0]
    after, before = ([axis for axis, dim in enumerate(each.shape) if dim != 1] for each in (x, source))
    if [x.shape[axis] for axis in after] != [source.shape[axis] for axis in before]:
        return None
    reduced = set(map(x.axis, r.g.graph.known[node.inputs[1]]))
    y = source.reduce(node.op, [old for old, new in zip(before, after, strict=True) if new in reduced])
    return _reshaped(y, r.g.graph.types[node.outputs[0]].shape)


def _keeping_nan(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """These kernels clamp their input, which turns a NaN into a number."""
    if node.op not in _LOSE_NAN or node.place.stands_for == "Cast":
        return None
    x = inputs[0]
    return r.g.op("Where", x.equals(x), r.g.op(node.op, *inputs, **node.attributes), x)


def _as_stored(r: Rewriter, x: Term) -> Term | None:
    """In bfloat16, if it is a weight, a product, or some other value that is rounded already."""
    widening, move = r.made_by(x, "Cast"), r.made_by(x, *RESHAPES, "Transpose", "Gather")
    if widening and widening.inputs[0].dtype == torch.bfloat16:
        return widening.inputs[0]
    source = move and _as_stored(r, move.inputs[0])
    return move and source and r.g.op(move.node.op, source, *move.inputs[1:], shape=x.shape, **move.node.attributes)


def _in_bfloat16(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """Only the products that PyTorch rounds too. OpenVINO's own bfloat16 mode would round norms, angles and losses."""
    call = r.g.graph.calls[node.place.call]
    if not (node.op in PRODUCTS and call.meta.dtype == torch.bfloat16 and call.name in MATRIX_PRODUCTS):
        return None
    flips = {key: node.attributes.get(key, 0) for key in ("transA", "transB")}
    a, b = (each.cast(torch.bfloat16) for each in inputs[:2])
    alpha, biases = node.attributes.get("alpha", 1), inputs[2:]
    if biases and alpha == 1 and not flips["transA"]:
        a, b = _with_bias(a, b, biases.pop(), axis=flips["transB"])
    y = a.matmul(b, **flips).cast(COMPUTE)
    return sum(biases, y if alpha == 1 else y * alpha)


def _with_bias(rows: Term, weight: Term, bias: Term, axis: int) -> tuple[Term, Term]:
    """The bias as the weight of further inputs that are 1. Added afterwards, it would cost a second rounding."""
    extra = bias.reshape(*replaced(weight.shape, axis, 1)).pad_axis(axis, 0, _TILE - 1).cast(weight.dtype)
    return rows.pad_axis(1, 0, _TILE, value=1), rows.g.concat([weight, extra], axis)


def _is_cast(r: Rewriter, node: Node, source: torch.dtype, target: torch.dtype) -> bool:
    types = r.g.graph.types
    return node.op == "Cast" and (types[node.inputs[0]].dtype, types[node.outputs[0]].dtype) == (source, target)


def _narrowed_once(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """The search for live rows reads bfloat16 too: a session would keep the float32 copy of the logits for good."""
    is_search = node.place.stands_for == LIVE_ROWS and node.op in ("ReduceSum", "ReduceMax")
    if is_search and (stored := _as_stored(r, inputs[0])):
        return r.g.op(node.op, stored, inputs[1], **node.attributes).cast(COMPUTE)
    return _as_stored(r, inputs[0]) if _is_cast(r, node, COMPUTE, torch.bfloat16) else None


def _unrounded(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """A rounding takes two passes where sizes change. So only those stay that the model asks for, or a factor needs."""
    narrowing = _is_cast(r, node, torch.bfloat16, COMPUTE) and r.made_by(inputs[0], "Cast")
    if not narrowing or r.g.graph.calls[narrowing.node.place.call].name in _CONVERSIONS:
        return None
    return narrowing.inputs[0].cast(COMPUTE)


def _rounded_to_nearest(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """OpenVINO's Cast rounds a quarter of all values the wrong way, towards zero. So it is given exact ones.

    Adding a far larger number pushes the last bits out, and float32's own rounding does the rest.
    """
    if _is_cast(r, node, torch.bfloat16, COMPUTE) and (narrowing := r.made_by(inputs[0], "Cast")):
        return narrowing.inputs[0].cast(COMPUTE)
    if not _is_cast(r, node, COMPUTE, torch.bfloat16):
        return None
    with r.g.standing_for("Cast"):
        shift = clip(inputs[0], -_LARGEST_SHIFTED, _LARGEST_SHIFTED) * 2**_DROPPED_BITS
        return (inputs[0] + shift - shift).cast(torch.bfloat16)
