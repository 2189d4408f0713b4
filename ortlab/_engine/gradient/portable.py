"""Writes the operators of ORT's training build with those of every build, and for a file, with those of ONNX."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import replaced, tidy
from ortlab._ir.graph import Graph, Node

from .kernels import replacement_for
from .rewriting import Rewriter


def is_training_only(node: Node) -> bool:
    return re.search(r"Grad(_\d+)?$", node.op) is not None


def make_portable(rewriter: Rewriter) -> None:
    while any(map(is_training_only, rewriter.g.graph.nodes)):  # one may be written with another
        rewriter.apply(_write_out)


def portable_copy(g: Builder) -> Graph:
    """The graph as it is now, in a form that any runtime loads."""
    original, g.graph = g.graph, g.graph.snapshot()
    make_portable(Rewriter(g))
    copy, g.graph = g.graph, original
    return copy


def _write_out(r: Rewriter, node: Node, inputs: list[Any]) -> Any:
    if not is_training_only(node):
        return None
    r.g.place = replace(node.place, stands_for=node.place.stands_for or node.op)
    return (_FORMULAS.get(node.op) or replacement_for(node.op))(node, *inputs)


def _silu(node: Node, dy: Term, x: Term) -> Term:
    gate = x.apply("Sigmoid")
    return ((1 - gate) * x + 1) * gate * dy


def _slice(node: Node, dy: Term, *operands: Term) -> Term:
    shape, (start,), _, (axis,), (step,) = (dy.g.graph.known[each.name] for each in operands)

    def pad(x: Term, along: int, before: Any, after: Any) -> Term:
        none = (0,) * x.rank
        return x.pad(replaced(none, along, before), replaced(none, along, after))

    if step > 1:
        count = dy.shape[axis]
        spaced = pad(dy.reshape(*dy.shape[: axis + 1], 1, *dy.shape[axis + 1 :]), axis + 1, 0, step - 1)
        dy = spaced.reshape(*replaced(dy.shape, axis, count * step)).narrow(axis, 0, tidy((count - 1) * step + 1))
    return pad(dy, axis, start, shape[axis] - start - dy.shape[axis])


_FORMULAS: dict[str, Callable[..., Term]] = {
    "TanhGrad": lambda node, dy, y: (1 - y * y) * dy,
    "SigmoidGrad": lambda node, dy, y: (1 - y) * y * dy,
    "QuickGeluGrad": _silu,
    "SliceGrad": _slice,
}


def in_standard_operators(node: Node, inputs: list[Any]) -> Term:
    """One of ORT's own operators in those of ONNX's opset 20. ORT fuses them again when it loads the file."""
    return _STANDARD_FORMS[node.op](*inputs, **node.attributes)


def _product(a: Term, b: Term, transA: int = 0, transB: int = 0, alpha: float = 1.0) -> Term:
    def flipped(x: Term) -> Term:
        return x.apply("Transpose", perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    product = a.g.op("MatMul", flipped(a) if transA else a, flipped(b) if transB else b)
    return product if alpha == 1 else product * alpha


_STANDARD_FORMS: dict[str, Callable[..., Term]] = {
    "FusedMatMul": _product,
    "Gelu": lambda x: x.apply("Gelu"),
    "FastGelu": lambda x: x.apply("Gelu", approximate="tanh"),
    "QuickGelu": lambda x, alpha: x * (x if alpha == 1 else x * alpha).apply("Sigmoid"),
}
