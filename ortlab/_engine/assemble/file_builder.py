"""The graph of a whole file. No Python runs beside it, so it works out its own sizes and checks its own inputs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import sympy
import torch

from ortlab._engine.lower.table import require
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Dim, is_static, numel, tidy
from ortlab._ir.graph import Place

_EXACT = torch.float64  # holds every size exactly, and rounds a quotient of two of them correctly


@dataclass(frozen=True, slots=True)
class Author:
    """What a node of the file is named after."""

    module: str
    source: str = ""


class FileBuilder(Builder):
    """Writes the graph of one file. Unlike a region's builder, it reads its sizes off the graph's inputs.

    The `call` of a node's place is the index of its author in `authors`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.authors: dict[Author, int] = {}
        self.complaints: dict[str, str] = {}  # a node that fails on bad input -> what ORT's error is to say
        self.symbols: dict[sympy.Symbol, Term] = {}
        self._computed_sizes: dict[object, Term] = {}
        self.write_as(Author("sizes"))

    def write_as(self, author: Author, place: Place | None = None) -> None:
        self.place = replace(place or Place(), call=self.authors.setdefault(author, len(self.authors)))

    def bind(self, symbols: dict[sympy.Symbol, Term]) -> None:
        """From now on each symbol is computed by its term, a vector of one integer."""
        self.symbols, self._computed_sizes = symbols, {}

    def size_of(self, x: Term, axis: int) -> Term:
        return x.apply("Shape", start=axis, end=axis + 1, dtype=torch.int64, shape=(1,))

    def sizes(self, dims: Sequence[Dim]) -> Term:
        dims = tuple(map(tidy, dims))
        if is_static(dims):
            return self.constant(dims, torch.int64)
        if dims not in self._computed_sizes:
            outer_place, self.place = self.place, Place()  # the first author, "sizes"
            if len(dims) > 1:
                vector = self.concat([self.sizes([dim]) for dim in dims], 0)
            else:
                vector = self.symbols.get(dims[0]) or self.value_of(dims[0]).cast(torch.int64)
            self.place = outer_place
            self._computed_sizes[dims], self.graph.known[vector.name] = vector, dims
        return self._computed_sizes[dims]

    def value_of(self, formula: sympy.Basic) -> Term:
        """A number or a condition that follows from the sizes, as a vector of one element."""
        if formula not in self._computed_sizes:
            self._computed_sizes[formula] = self._evaluated(formula)
        return self._computed_sizes[formula]

    def _evaluated(self, formula: sympy.Basic) -> Term:
        if formula in (sympy.true, sympy.false):
            return self.constant([bool(formula)], torch.bool)
        if formula.is_Number:
            return self.constant([float(formula)], _EXACT)
        if formula.is_Symbol:
            require(formula in self.symbols, "it needs a size that no input has by itself")
            return self.symbols[formula].cast(_EXACT)
        if isinstance(formula, sympy.Piecewise):
            *pieces, (result, _) = ([self.value_of(part) for part in piece] for piece in formula.args)
            for value, condition in reversed(pieces):
                result = self.op("Where", condition, value, result)
            return result
        if formula.is_Add or formula.is_Mul or formula.is_Pow:  # it divides last, so that a third of 3 is exactly 1
            numerator, denominator = formula.as_numer_denom()
            if denominator != 1:
                return self.value_of(numerator) / self.value_of(denominator)
        name = type(formula).__name__
        require(name in _FUNCTIONS, f"it computes {formula} from sizes, which ortlab cannot write in ONNX")
        return _FUNCTIONS[name](*map(self.value_of, formula.args))

    def insist(self, holds: Term, complaint: str) -> Term:
        """A zero, to be added to whatever must wait for the check. ONNX has no assertion, so a lookup fails instead."""
        failures = (~holds).cast(torch.int64).reshape(numel(holds.shape)).reduce("ReduceSum", [0])
        zero = self.op("Gather", self.constant([0], torch.int64), failures, shape=(1,))
        self.complaints[self.graph.nodes[-1].name] = complaint
        return zero

    def after(self, zero: Term, x: Term) -> Term:
        """The same tensor, without a copy, but not before `zero` is computed."""
        shape = x.shape or (1,)
        return self.op("Reshape", x, self.sizes(shape) + zero, shape=shape).reshape(*x.shape)

    def zero_from(self, x: Term) -> Term:
        """A zero that a runtime cannot know before x is computed."""
        first = x.reshape(numel(x.shape)).narrow(0, 0, 1).cast(torch.float32)
        return (first < first).cast(torch.int64)


def _truncated(x: Term) -> Term:
    return x.cast(torch.int64).cast(_EXACT)


def _floor(x: Term) -> Term:
    whole = _truncated(x)
    return whole - (whole > x).cast(_EXACT)


def _largest_divisor(size: Term, limit: Term) -> Term:
    g = size.g
    count = g.op("Max", g.op("Min", size, limit), g.lift(1, _EXACT)).cast(torch.int64).reshape()
    candidates = g.op("Range", g.lift(1, torch.int64), count + 1, g.lift(1, torch.int64), shape=(g.measure(count),))
    divides = g.op("Mod", size.cast(torch.int64), candidates).equals(0)
    return (candidates * divides.cast(torch.int64)).cast(_EXACT).apply("ReduceMax", shape=(1,))


def _joined_by(op: str) -> Callable[..., Term]:
    return lambda *terms: functools.reduce(lambda a, b: a.g.op(op, a, b), terms)


# By the names of their classes, in SymPy and among PyTorch's own.
_FORMULAS: dict[str, Callable[..., Term]] = {
    **{op: _joined_by(op) for op in ("Add", "Mul", "Max", "Min", "And", "Or")},
    "Pow FloatPow PowByNatural": _joined_by("Pow"),
    "IntTrueDiv FloatTrueDiv": _joined_by("Div"),
    "FloorDiv CleanDiv": lambda a, b: _floor(a / b),
    "Mod PythonMod": lambda a, b: a - _floor(a / b) * b,
    "floor FloorToInt": _floor,
    "ceiling CeilToInt": lambda x: -_floor(-x),
    "TruncToInt TruncToFloat": _truncated,
    "ToFloat Identity": lambda x: x,
    "Abs": lambda x: x.apply("Abs"),
    "OpaqueUnaryFn_sqrt": lambda x: x.apply("Sqrt"),
    "OpaqueUnaryFn_log": lambda x: x.apply("Log"),
    "LargestDivisor": _largest_divisor,
    "Equality": _joined_by("Equal"),
    "Unequality": lambda a, b: ~a.equals(b),
    "StrictLessThan": _joined_by("Less"),
    "LessThan": _joined_by("LessOrEqual"),
    "StrictGreaterThan": _joined_by("Greater"),
    "GreaterThan": _joined_by("GreaterOrEqual"),
    "Not": lambda x: ~x,
}
_FUNCTIONS = {name: write for names, write in _FORMULAS.items() for name in names.split()}
