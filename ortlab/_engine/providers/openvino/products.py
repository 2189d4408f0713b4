"""Hands the products of a pass to OpenVINO, just before its sessions open. Every value keeps its name."""

import functools
from dataclasses import replace

import torch

from ortlab._base.flops import product_flops
from ortlab._engine.providers.cpu import bfloat16
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import is_static, numel
from ortlab._ir.fragment import MATRIX_PRODUCTS, VIEWS
from ortlab._ir.graph import PART_OF, PYTORCH, RESHAPES, Graph, Handover, Node, Type
from ortlab._ir.precision import COMPUTE

from .session import Form, Product

_PRODUCTS = {"Gemm", "MatMul", "FusedMatMul"}
_LARGE = 1 << 19  # elements of a result, from which it is worth a session of its own
_MOVES = RESHAPES | {"Transpose", "Gather", "Slice"}
_CONVERSIONS = {"to", "_to_copy", "type_as", "autocast"}
_SMOOTH = {  # nothing here compares or subtracts, so no reader can tell that another saw more digits
    *(*VIEWS, *MATRIX_PRODUCTS, *_CONVERSIONS, "contiguous", "clone", "cat", "pack_rows", "unpack_rows", "dropout"),
    *("add", "mul", "neg", "pow", "mean", "rsqrt", "tanh", "gelu", "silu", "layer_norm", "rms_norm", "attention"),
}


def with_products_handed_over(graph: Graph, threads: int, uses_arena: bool) -> Graph:
    writer = _ProductWriter(graph, threads, uses_arena)
    for node in graph.nodes:
        writer.write(node)
    writer.g.graph.prune()
    return writer.g.graph


class _ProductWriter:
    """Writes one pass again, and keeps track of which values exist in bfloat16."""

    def __init__(self, graph: Graph, threads: int, uses_arena: bool) -> None:
        self.g = Builder.resuming(replace(graph, nodes=[]))
        self._product = functools.partial(Product, threads=threads, uses_arena=uses_arena)
        self._producers = graph.producers()
        self._operators = [call.name for call in graph.calls]
        products = {at for at, name in enumerate(self._operators) if name in MATRIX_PRODUCTS}
        # Only what PyTorch multiplies in bfloat16 is narrowed. An adapter in float32 beside that is too small to move.
        halves = {at for at in products if graph.calls[at].meta.dtype == torch.bfloat16}
        self._dtype = torch.bfloat16 if halves and bfloat16.has_instructions() else COMPUTE
        self._calls = products if self._dtype == COMPUTE else halves
        self._roundings = {node.inputs[0]: node.outputs[0] for node in graph.nodes if self._is_narrowing(node)}
        self._halves: dict[str, str] = {}  # for a float32 value, the same in bfloat16, if that is written already

    def write(self, node: Node) -> None:
        g = self.g
        g.place = node.place
        first = node.inputs[0] if node.inputs else ""
        if node.op in _PRODUCTS and node.place.call in self._calls and node.attributes.get("beta", 1) == 1:
            self._hand_over(node)
        elif self._is_narrowing(node):
            if node.outputs[0] not in self._halves.values():
                g.graph.nodes.append(node)
                self._halves.setdefault(first, node.outputs[0])
        elif g.graph.is_widening(node) and g.term(first).dtype == torch.bfloat16:
            self._halves[node.outputs[0]] = first
            g.graph.nodes.append(self._unrounded(node))
        else:
            g.graph.nodes.append(node)
            if node.op in _MOVES and first in self._halves:  # whichever of the two nobody reads is pruned
                inputs = self._halves[first], *node.inputs[1:]
                twin = replace(node, name=f"{node.name}{PART_OF}half", inputs=inputs)
                g.graph.nodes.append(replace(twin, outputs=(self._name_half(node.outputs[0]),)))

    def _is_narrowing(self, node: Node) -> bool:
        dtypes = [self.g.graph.types[name].dtype for name in (*node.inputs, *node.outputs) if name]
        return node.op == "Cast" and dtypes == [COMPUTE, torch.bfloat16]

    def _unrounded(self, widening: Node) -> Node:
        """A rounding takes two passes. So only those stay that the model asks for, or that a reader could notice."""
        narrowing = self._producers.get(widening.inputs[0])
        if not (narrowing and self._is_narrowing(narrowing) and _SMOOTH.issuperset(self._operators)):
            return widening
        if self._operators[narrowing.place.call] in _CONVERSIONS:
            return widening
        return replace(widening, op="Identity", inputs=narrowing.inputs, attributes={})

    def _name_half(self, name: str) -> str:
        """For the value in bfloat16, which the caller then writes."""
        half = self._halves[name] = self._roundings.get(name, f"{name}_as_factor")
        self.g.graph.types[half] = replace(self.g.graph.types[name], dtype=torch.bfloat16)
        return half

    def _rename_last(self, name: str) -> None:
        nodes = self.g.graph.nodes
        nodes[-1] = replace(nodes[-1], outputs=(name,))

    def _operand(self, name: str) -> tuple[Term, list[int] | None]:
        """A tensor, and the shape to view it in. At the end of a session, a reshape would be a copy."""
        if self._dtype != COMPUTE and name not in self._halves:
            self.g.term(name).cast(self._dtype)
            self._rename_last(self._name_half(name))
        x = self.g.term(name if self._dtype == COMPUTE else self._halves[name])
        shape = [dim if isinstance(dim, int) else -1 for dim in x.shape]
        return (x.before_reshapes()[0], shape) if shape.count(-1) <= 1 else (x, None)

    def _hand_over(self, node: Node) -> None:
        g, (result,) = self.g, node.outputs
        start = len(g.graph.nodes)
        a, b, *addends = map(g.term, filter(None, node.inputs))
        shape = g.term(result).shape
        flips = bool(node.attributes.get("transA")), bool(node.attributes.get("transB"))
        alpha = node.attributes.get("alpha", 1)
        # Added afterwards, a bias would cost a second rounding.
        has_bias = self._dtype != COMPUTE and alpha == 1 and [each.shape for each in addends] == [shape[-1:]]
        given = [a, b, addends.pop()] if has_bias else [a, b]
        operands, views = zip(*(self._operand(each.name) for each in given), strict=True)
        is_fixed = len(shape) == 2 and is_static(shape) and numel(shape) >= _LARGE and not has_bias
        form = Form(self._dtype, (a.rank, b.rank), flips, has_bias, shape if is_fixed else None)
        kernel = Handover(self._product(form, views), product_flops(shape, a.shape[-2 if flips[0] else -1]), reason="")
        (y,) = g.multi("Product", operands, [Type(self._dtype, shape)], PYTORCH, kernel=kernel)
        if self._dtype != COMPUTE and alpha == 1 and not addends:
            self._rename_last(self._name_half(result))
            y = g.term(self._halves[result])
        y = y.cast(COMPUTE)
        sum(addends, y if alpha == 1 else y * alpha)  # written for its nodes, of which the last gives the result
        self._rename_last(result)
        for at, part in enumerate(g.graph.nodes[start:], start):
            g.graph.nodes[at] = replace(part, name=node.name if part.handover else f"{node.name}{PART_OF}{at}")
