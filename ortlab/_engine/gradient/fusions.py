"""Rewrites that save a pass over memory."""

from typing import Any

from ortlab._ir.builder import Term
from ortlab._ir.dims import numel, swapped, tidy
from ortlab._ir.graph import RESHAPES, Node

from .rewriting import Rewriter


def drop_copies(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """Removes nodes that change nothing, and joins runs of reshapes or transposes."""
    if not inputs:
        return None
    x = inputs[0]
    shape = r.g.graph.types[node.outputs[0]].shape if node.outputs[0] else None
    if node.op in RESHAPES:
        earlier = r.made_by(x, *RESHAPES)
        if earlier or shape == x.shape:
            return (earlier.inputs[0] if earlier else x).reshape(*shape or ())
    if node.op == "Expand" and shape is not None and numel(shape) == numel(x.shape):
        return x.reshape(*shape)
    if node.op == "Transpose" and (earlier := r.made_by(x, "Transpose")):
        return earlier.inputs[0].permute(*(earlier.node.attributes["perm"][axis] for axis in node.attributes["perm"]))
    if node.op == "Mul" and _scalar(inputs[1]) == 1 and shape == x.shape:
        return x
    return None


def drop_spare_results(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """MaxPool is ten times quicker without its indices, and a sum can drop its axes itself."""
    if node.op == "MaxPool" and len(node.outputs) > 1 and not r.uses[node.outputs[1]]:
        return r.g.op(node.op, *inputs, shape=r.g.graph.types[node.outputs[0]].shape, **node.attributes)
    if node.op == "Reshape" and r.uses[inputs[0].name] == 1 and (earlier := r.made_by(inputs[0], "ReduceSum")):
        r.g.place = earlier.node.place
        squeezed = r.g.op("ReduceSum", *earlier.inputs, keepdims=0)
        return squeezed if squeezed.shape == r.g.graph.types[node.outputs[0]].shape else None
    return None


def _scalar(term: Term) -> float | None:
    value = term.g.graph.constants.get(term.name)
    return float(value.item()) if value is not None and value.size == 1 and value.dtype.kind == "f" else None


def _scaling(node: Node, inputs: list[Term]) -> tuple[Term, float] | None:
    """The operand and the factor, if the node multiplies by a number of ordinary size."""
    number = _scalar(inputs[1]) if node.op in ("Mul", "Div") and inputs[0].g.graph.provider.scales_products else None
    if number is None or not 1e-4 < abs(number) < 1e4 or inputs[1].rank > inputs[0].rank:
        return None
    return inputs[0], number if node.op == "Mul" else 1 / number


def _options(node: Node) -> tuple[int, int, float]:
    return node.attributes.get("transA", 0), node.attributes.get("transB", 0), node.attributes.get("alpha", 1.0)


def _absorb(r: Rewriter, x: Term, flip: int) -> tuple[Term, int, float]:
    """Moves a scaling and a swap of the last two axes from an operand into the product's attributes."""
    factor = 1.0
    if (earlier := r.made_by(x, "Mul", "Div")) and (scaling := _scaling(*earlier)):
        x, factor = scaling
    if (earlier := r.made_by(x, "Transpose")) and (order := earlier.node.attributes["perm"])[-2] == x.rank - 1:
        with r.g.at(earlier.node.place):  # in its own pass, so that both passes share one transpose
            x = earlier.inputs[0].permute(*order[:-2], order[-1], order[-2])
        flip = 1 - flip
    return x, flip, factor


def fuse_products(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """Moves transposes and scalings around a matrix product into its attributes."""
    if node.op in ("MatMul", "FusedMatMul", "Gemm"):
        flip_a, flip_b, alpha = _options(node)
        (a, flip_a, left), (b, flip_b, right) = _absorb(r, inputs[0], flip_a), _absorb(r, inputs[1], flip_b)
        if a is inputs[0] and b is inputs[1]:
            return None
        if node.op == "Gemm":
            changed = {"transA": flip_a, "transB": flip_b, "alpha": alpha * left * right}
            return r.g.op("Gemm", a, b, *inputs[2:], **node.attributes | changed)
        return a.matmul(b, transA=flip_a, transB=flip_b, alpha=alpha * left * right)
    earlier = inputs and r.made_by(inputs[0], "MatMul", "FusedMatMul")
    if not earlier or r.uses[inputs[0].name] > 1 or earlier.node.place.backward != node.place.backward:
        return None
    a, b = earlier.inputs
    flip_a, flip_b, alpha = _options(earlier.node)
    r.g.place = earlier.node.place
    if scaling := _scaling(node, inputs):
        return a.matmul(b, transA=flip_a, transB=flip_b, alpha=alpha * scaling[1])
    if node.op == "Transpose" and (order := node.attributes["perm"])[-1] == len(order) - 2:
        mirror = swapped(len(order), -1, -2)
        return b.matmul(a, transA=1 - flip_b, transB=1 - flip_a, alpha=alpha).permute(*(mirror[axis] for axis in order))
    return None


def transpose_the_narrow_side(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """ORT is slow on a transposed left operand, so the gradients of attention's keys and values are mirrored."""
    if node.op != "FusedMatMul" or _options(node)[:2] != (1, 0):
        return None
    a, b = inputs
    rows, columns = a.shape[-1], b.shape[-1]
    if not isinstance(columns, int) or (isinstance(rows, int) and rows < 2 * columns):
        return None
    return b.swap(-1, -2).matmul(a, transA=0, transB=0, alpha=_options(node)[2]).swap(-1, -2)


def delay_expansion(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """Arithmetic broadcasts by itself. The gradient of a mean then stays one number a row for as long as it can."""
    if node.op not in ("Add", "Sub", "Mul", "Div") or not node.place.backward:
        return None
    expansions = [r.made_by(term, "Expand") for term in inputs]
    if not any(expansions):
        return None
    operands = [found.inputs[0] if found else term for term, found in zip(inputs, expansions, strict=True)]
    return r.g.op(node.op, *operands).expand(r.g.graph.types[node.outputs[0]].shape)


def _slice_part(r: Rewriter, term: Term) -> tuple[int, Any, Term] | None:
    """The axis, the start and the content of a gradient that is zero outside one slice."""
    if not (earlier := r.made_by(term, "SliceGrad")):
        return None
    part, _, starts, _, axes, steps = earlier.inputs
    known = r.g.graph.known
    return (known[axes.name][0], known[starts.name][0], part) if known[steps.name] == (1,) else None


def join_sums(r: Rewriter, node: Node, inputs: list[Any]) -> Term | None:
    """Gradients of slices that tile their source are concatenated; others are added as they arrive."""
    if node.op != "Sum":
        return None
    parts = {term: part for term in inputs if (part := _slice_part(r, term))}
    axis = next((along for along, _, _ in parts.values()), 0)
    end, tiles = 0, []
    while tile := next((term for term, (along, start, _) in parts.items() if along == axis and start == end), None):
        tiles.append(tile)
        end = tidy(end + parts[tile][2].shape[axis])
    if tiles and end == inputs[0].shape[axis]:
        inputs = [r.g.concat([parts[tile][2] for tile in tiles], axis), *(term for term in inputs if term not in tiles)]
    return sum(inputs[1:], inputs[0])


FUSIONS = (fuse_products, transpose_the_narrow_side, join_sums, delay_expansion)
