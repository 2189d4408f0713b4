"""Gradients from PyTorch's autograd, for runtimes that have no gradient builder.

The forward graph is the one that ORT's builder would get. Autograd differentiates each of its nodes as the ATen
operator that it equals, and every operator that autograd calls on the way back is written as ONNX nodes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch

from ortlab._base.torch_internals.stand_ins import StandIn, Symbols, tracing_autograd
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.lower.lowering import Lowered
from ortlab._engine.lower.table import require
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import tidy
from ortlab._ir.fragment import Fragment, substitute
from ortlab._ir.graph import Node, Place

from .aten_backward import lower_backward
from .aten_forward import EQUIVALENTS, PRODUCTS
from .joint import Derived, add_seed
from .reach import differentiable_part


def differentiate(fragment: Fragment, lowered: Lowered, wanted: Collection[int]) -> Derived:
    g = lowered.builder
    exported, result = g.graph.snapshot(), g.term(g.graph.outputs[0])
    nodes, live = differentiable_part(g.graph, {lowered.slots[index] for index in wanted})
    differentiable = {index for index, name in enumerate(lowered.slots) if name in live}
    if result.name not in live:
        return Derived(lowered, exported, [], differentiable)

    shares: dict[str, list[Term]] = defaultdict(list)  # of each value's gradient, one for each use
    places: dict[str, Place] = {}  # where the last share arrives
    shares[result.name].append(add_seed(g, fragment))

    def total(name: str) -> Term:
        if len(shares[name]) == 1:
            return shares[name][0]
        g.place = places[name]
        return g.op("Sum", *shares[name])

    symbols = Symbols()
    with tracing_autograd():
        for node in reversed(nodes):
            dy = total(node.outputs[0])
            g.place = place = Place(node.place.call, backward=True, counterpart=node.outputs[0])
            if node.gradient:
                found = [(name, rule(dy)) for name, rule in zip(node.gradient.inputs, node.gradient.rules, strict=True)]
            else:
                found = AutogradRun(g, node, symbols).gradients(dy, live)
            for name, share in found:
                shares[name].append(share)
                places[name] = place
    receivers = [index for index in sorted(wanted) if lowered.slots[index] in shares]
    g.graph.outputs += [total(lowered.slots[index]).name for index in receivers]
    return Derived(lowered, exported, receivers, differentiable)


class AutogradRun:
    """Autograd's run through one forward node, on tensors that stand for the graph's values."""

    def __init__(self, g: Builder, node: Node, symbols: Symbols) -> None:
        require(node.op in EQUIVALENTS, f"PyTorch's autograd has no operator for ONNX's {node.op}")
        self.g, self.node, self.symbols = g, node, symbols
        self.attributes = node.attributes
        self.outputs = [g.term(name) for name in node.outputs]
        self._given: dict[str, Sequence[Term]] = {}

    def gradients(self, dy: Term, live: Collection[str]) -> list[tuple[str, Term]]:
        names = self.node.inputs
        operands = [self._tensor(self.g.term(name)).requires_grad_(name in live) if name else None for name in names]
        wanted = [operand for operand in operands if operand is not None and operand.requires_grad]
        found = torch.autograd.grad(EQUIVALENTS[self.node.op](self, *operands), wanted, self._tensor(dy))
        # Autograd has undone all broadcasting but that of a product's batch, which it does not see.
        return [(x.value.name, dx.value.sum_to(x.value.shape)) for x, dx in zip(wanted, found, strict=True)]  # type: ignore[attr-defined]

    def call(self, operator: Any, *args: Any, gives: Sequence[Term] = (), **kwargs: Any) -> Any:
        """Calls an operator whose results are in the graph already (the node's, by default), and returns the first."""
        self._given[operator_name(operator)] = gives or self.outputs
        results = operator(*args, **kwargs)
        return results[0] if isinstance(results, tuple) else results

    def integers(self, operand: StandIn) -> list[Any]:
        """The contents of an operand that holds sizes, axes or bounds."""
        return [self.symbols.size(dim) for dim in self.g.graph.known[operand.value.name]]

    def result_shape(self) -> list[Any]:
        return [self.symbols.size(dim) for dim in self.outputs[0].shape]

    def _tensor(self, term: Any, by_column: bool = False) -> Any:
        # A product is shown as one of two matrices, since flattening its batch would keep transposes from fusing.
        shape = term.shape[-2:] if self.node.op in PRODUCTS else term.shape
        return StandIn(term, self._kernel, term.dtype, [self.symbols.size(dim) for dim in shape], by_column)

    def _kernel(self, operator: Any, args: list[Any]) -> Any:
        results: Any = self._given.pop(operator_name(operator), None)
        if results:
            results = results if len(results) > 1 else results[0]
        else:
            results = lower_backward(self.g, operator, substitute(args, (StandIn, torch.SymInt), self._lowered))
        if isinstance(results, list | tuple):
            return tuple(term and self._tensor(term) for term in results)
        # Autograd picks the form of a product's gradient by its operands' strides.
        return self._tensor(results, by_column=operator == torch.ops.aten.t.default)

    def _lowered(self, leaf: StandIn | torch.SymInt) -> Any:
        return leaf.value if isinstance(leaf, StandIn) else tidy(self.symbols.meaning(leaf))
