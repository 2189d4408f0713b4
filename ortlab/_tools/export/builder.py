"""The graph of a whole file. No Python runs beside it, so it works out its own sizes and checks its own inputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch

from ortlab._engine.lower.rules.exact import clip
from ortlab._engine.lower.table import require
from ortlab._engine.providers.file import FILE
from ortlab._ir.builder import Builder, Term
from ortlab._ir.control import body_of, node_with_bodies
from ortlab._ir.dims import Dim, Shape, is_static, numel, tidy
from ortlab._ir.graph import SIZES, Body, Graph, Node, Place, Type
from ortlab._ir.precision import COMPUTE
from ortlab._ir.regime import Regime

from .size_formulas import floor_div, function_of, joined_by, tabulate

_TABLE_SIZE = 1 << 15


class NodeSource(NamedTuple):
    """The module that a node of the file is named after, and the line that made it."""

    module: str
    line: str = ""


class FileBuilder(Builder):
    """Writes the graph of one file. Unlike a region's builder, it reads its sizes off the graph's inputs.

    The `call` of a node's place is the index of its source in `sources`.
    """

    def __init__(self) -> None:
        super().__init__(Regime(FILE))
        self.inputs: dict[str, Term] = {}  # by their names in the file, as are the next two
        self.stored: dict[str, torch.Tensor] = {}  # the values of those inputs that the file holds itself
        self.outputs: dict[str, Term] = {}
        self.sources: dict[NodeSource, int] = {}
        self.messages: dict[str, str] = {}  # a node that fails on bad input -> what ORT's error is to say
        self.symbols: dict[sympy.Symbol, Term] = {}
        self._computed_sizes: dict[object, Term] = {}
        self.write_as(NodeSource("sizes"))

    def input(self, name: str, dtype: torch.dtype, shape: Shape) -> Term:
        """Inside the graph it goes by a number, since the user's name might be that of any other value."""
        self.inputs[name] = super().input(f"input_{len(self.inputs)}", dtype, tuple(shape))
        return self.inputs[name]

    def write_as(self, source: NodeSource, place: Place | None = None) -> None:
        self.place = replace(place or Place(), call=self.sources.setdefault(source, len(self.sources)))

    def multi(
        self, op: str, inputs: Sequence[Term | None], results: Sequence[Type], domain: str = "", **attributes: Any
    ) -> list[Term]:
        """Some builds of onnxruntime-web have no bfloat16. So such values are rounded, and stay in float32."""
        if op == "Cast" and results[0].dtype == torch.bfloat16 and inputs[0]:
            return [_as_bfloat16(inputs[0].cast(COMPUTE))]
        return super().multi(op, inputs, list(map(_without_bfloat16, results)), domain, **attributes)

    def parameter(self, kind: Type) -> Term:
        return super().parameter(_without_bfloat16(kind))

    def bind(self, symbols: dict[sympy.Symbol, Term]) -> None:
        """From now on each symbol is computed by its term, a vector of one integer."""
        self.symbols = symbols
        self._computed_sizes = {}

    def sizes(self, dims: Sequence[Dim]) -> Term:
        dims = tuple(map(tidy, dims))
        if is_static(dims):
            return self.constant(dims, torch.int64)
        if dims not in self._computed_sizes:
            with self.at(Place()):  # the first source, "sizes"
                if len(dims) > 1:
                    vector = self.concat([self.sizes([dim]) for dim in dims], 0)
                else:
                    whole = dims[0] if dims[0].is_integer else sympy.floor(dims[0], evaluate=False)
                    vector = self.value_of(whole).cast(torch.int64)
            self._computed_sizes[dims] = vector
            self.graph.known[vector.name] = dims
        return self._computed_sizes[dims]

    def value_of(self, formula: sympy.Basic) -> Term:
        """A number or a condition that follows from the sizes, as a vector of one element."""
        if formula not in self._computed_sizes:
            self._computed_sizes[formula] = self._evaluated(formula)
        return self._computed_sizes[formula]

    def _evaluated(self, formula: sympy.Basic) -> Term:
        """Whole numbers are int64, and so exact. Others are float32, and never decide a size or a condition."""
        if formula in (sympy.true, sympy.false):
            return self.constant([bool(formula)], torch.bool)
        if formula.is_Number:
            return self.constant([formula], torch.int64 if formula.is_Integer else COMPUTE)
        if formula.is_Symbol:
            require(formula in self.symbols, "it needs a size that no input has by itself")
            return self.symbols[formula]
        if isinstance(formula, sympy.Piecewise):
            *pieces, (result, _) = ([self.value_of(part) for part in piece] for piece in formula.args)
            for value, condition in reversed(pieces):
                result = self.op("Where", condition, *_alike(value, result))
            return result
        _, write = function_of(formula)
        if write is None:
            return self._rounded(formula)
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            return joined_by("Mul")(*[self.value_of(formula.base)] * int(formula.exp))
        operands = _alike(*map(self.value_of, formula.args))
        if formula.is_Relational and operands[0].dtype == COMPUTE:
            if (left := self._fraction(formula.lhs)) and (right := self._fraction(formula.rhs)):
                return write(left[0] * right[1], right[0] * left[1])
            return self._looked_up(formula, torch.bool)
        if type(formula).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            require(operands[0].dtype == torch.int64, f"it computes {formula} from sizes, which needs float64")
            operands[1] = self._as_divisor(operands[1])
        return write(*operands)

    def _fraction(self, formula: sympy.Basic) -> list[Term] | None:
        """A whole numerator and denominator, if Python's floats would round the formula as they round that fraction."""
        is_quotient = type(formula).__name__ in ("IntTrueDiv", "FloatTrueDiv")
        parts = formula.args if is_quotient else (formula,)
        parts = [each.replace(lambda x: type(x).__name__ == "ToFloat", lambda x: x.args[0]) for each in parts]
        fractions = {each: sympy.Rational(each).limit_denominator(1024) for each in formula.atoms(sympy.Float)}
        # A product with a float that is this near to its fraction, as 0.3 is and 0.7 is not, misses no whole number.
        slack = sympy.Rational(1, 2**54) if formula.is_Mul and len(fractions) == 1 else 0
        if any(abs(sympy.Rational(each) - near) > abs(near) * slack for each, near in fractions.items()):
            return None
        exact = parts[0].xreplace(fractions) / (parts[1].xreplace(fractions) if is_quotient else 1)
        terms = list(map(self.value_of, exact.as_numer_denom()))
        return terms if all(each.dtype == torch.int64 for each in terms) else None

    def _rounded(self, formula: sympy.Basic) -> Term:
        name = type(formula).__name__.lower()
        if name.startswith("round") or not (fraction := self._fraction(formula.args[0])):
            return self._looked_up(formula, torch.int64)
        numerator = fraction[0]
        denominator = self._as_divisor(fraction[1])
        if name.startswith("trunc"):
            return numerator / denominator
        return -floor_div(-numerator, denominator) if name.startswith("ceil") else floor_div(numerator, denominator)

    def _as_divisor(self, x: Term) -> Term:
        """Dividing a whole number by 0 would end the process."""
        if x.name in self.graph.constants:
            return x
        return x + self.assert_true(~x.equals(0), "this file needs larger sizes: it would divide by 0")

    def _looked_up(self, formula: sympy.Basic, dtype: torch.dtype) -> Term:
        """`int(length * 0.7)` depends on how float64 rounds, so a file holds its value for each size."""
        # The table goes by the one size in the formula, or by the one product of sizes that it makes a float of.
        whole = {each.args[0] for each in formula.atoms(sympy.Function) if type(each).__name__ == "ToFloat"}
        key, *_ = formula.free_symbols if len(formula.free_symbols) == 1 or not whole else whole
        is_all = len(formula.xreplace({key: sympy.Dummy()}).free_symbols) == 1
        require(is_all and (key.is_Symbol or key.is_positive), f"it computes {formula} from sizes, which needs float64")
        size = self.value_of(key)
        zero = self.assert_true(size <= _TABLE_SIZE, f"this file rounds a float only for sizes up to {_TABLE_SIZE}")
        table = np.nan_to_num(tabulate(formula, {key: np.arange(_TABLE_SIZE + 1.0)}), posinf=0, neginf=0)
        return self.op("Gather", self.constant(table, dtype), size + zero, shape=(1,))

    def assert_true(self, holds: Term, message: str) -> Term:
        """A zero, to be added to whatever must wait for the check. ONNX has no assertion, so a lookup fails instead."""
        failures = (~holds).cast(torch.int64).reshape(numel(holds.shape)).reduce("ReduceSum", [0])
        zero = self.op("Gather", self.constant([0], torch.int64), failures, shape=(1,))
        self.messages[self.graph.nodes[-1].name] = message
        return zero

    def after(self, zero: Term, x: Term) -> Term:
        """The same tensor, without a copy, but not before `zero` is computed."""
        shape = x.shape or (1,)
        return self.op("Reshape", x, self.sizes(shape) + zero, shape=shape).reshape(*x.shape)

    def zero_from(self, x: Term) -> Term:
        """A zero that a runtime cannot know before x is computed."""
        first = x.reshape(numel(x.shape)).narrow(0, 0, 1).cast(torch.float32)
        return (first < first).cast(torch.int64)


def _without_bfloat16(kind: Type) -> Type:
    return replace(kind, dtype=COMPUTE) if kind.dtype == torch.bfloat16 else kind


def _as_bfloat16(x: Term) -> Term:
    """Veltkamp's splitting keeps the first 8 of 24 bits. The number is scaled down so that nothing overflows."""
    small = x * 2.0**-17
    spread = small * (2**16 + 1)
    return x.g.op("Where", x.apply("IsInf"), x, (spread - (spread - small)) * 2.0**17)


def _alike(*terms: Term) -> list[Term]:
    has_float = any(each.dtype == COMPUTE for each in terms)
    return [each.cast(COMPUTE) if has_float else each for each in terms]


def splice(g: FileBuilder, graph: Graph, inputs: dict[str, Term], sources: Sequence[NodeSource]) -> dict[str, Term]:
    """Copies one pass of a region into the file, in standard operators, and returns what each of its values is there.

    `sources` has an entry for each call of the region.
    """
    terms = dict(inputs)
    for node in graph.nodes:
        g.write_as(sources[node.place.call], node.place)
        if SIZES in node.inputs:  # a region is given its sizes, where a file computes them
            terms[node.outputs[0]] = g.sizes([graph.size_table[at] for at in graph.constants[node.inputs[1]]])
        elif node.op == "Identity":
            terms[node.outputs[0]] = _operand(g, graph, terms, node.inputs[0])
        else:
            _copy(g, graph, terms, node)
    return terms


def _operand(g: FileBuilder, graph: Graph, terms: dict[str, Term], name: str) -> Term:
    return terms.get(name) or g.constant(graph.constants[name], graph.types[name].dtype)


def _copy(g: FileBuilder, graph: Graph, terms: dict[str, Term], node: Node) -> None:
    operands = [_operand(g, graph, terms, name) if name else None for name in node.inputs]
    if node.domain:
        terms[node.outputs[0]] = FILE.in_standard_operators(node, operands)
        return
    attributes = dict(node.attributes)
    if node.bodies:
        own = len(operands) - len(node.bodies[0].captured)  # the operands after these are what its bodies capture
        outer = {name: term for name, term in zip(node.bodies[0].captured, operands[own:], strict=True) if term}
        attributes |= {key: _body(g, graph, outer, each) for key, each in attributes.items() if isinstance(each, Body)}
        operands = operands[:own]
    results = node_with_bodies(g, node.op, operands, [graph.types[name] for name in node.outputs], **attributes)
    if node.op == "MaxPool" and operands[0]:
        results = _with_nan_and_infinity(operands[0], results, attributes)
    terms.update(zip(node.outputs, results, strict=True))


def _with_nan_and_infinity(x: Term, pooled: list[Term], attributes: dict[str, Any]) -> list[Term]:
    """ORT's MaxPool skips NaN and -inf. If x holds any, a slower branch ranks its values and pools the ranks."""
    g = x.g
    shape = pooled[0].shape
    types = [Type(x.dtype, shape), Type(torch.int64, shape)]
    is_finite = x.apply("ReduceSumSquare", keepdims=0, shape=()) < math.inf

    def by_rank() -> list[Term]:
        ranks = g.op("Where", x.apply("IsNaN"), g.lift(3.4e38, x.dtype), clip(x * 0.5, -3e38, 3e38))
        positions = g.multi("MaxPool", [ranks], types, **attributes)[1]
        return [g.op("Gather", x.reshape(-1), positions, shape=shape), positions][: len(pooled)]

    quick, exact = body_of(g, [], lambda: pooled), body_of(g, [], by_rank)
    return node_with_bodies(g, "If", [is_finite], types[: len(pooled)], then_branch=quick, else_branch=exact)


def _body(g: FileBuilder, graph: Graph, outer: dict[str, Term], body: Body) -> Body:
    terms = outer | {name: g.parameter(graph.types[name]) for name in body.parameters}
    with g.nested() as nodes:
        for node in body.nodes:
            _copy(g, graph, terms, node)
    parameters, results = (tuple(terms[name].name for name in names) for names in (body.parameters, body.results))
    return Body(tuple(nodes), parameters, results)
