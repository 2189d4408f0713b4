"""The functions that a formula of sizes may hold, each in NumPy and in ONNX."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch

from ortlab._engine.lower.table import require
from ortlab._ir.builder import Term
from ortlab._ir.dims import LargestDivisor
from ortlab._ir.precision import COMPUTE

_Forms = tuple[Callable[..., Any], Callable[..., Term] | None]


def tabulate(formula: sympy.Basic, known: dict[sympy.Basic, Any]) -> Any:
    """Works out a formula for many sizes at once, in float64 as Python would.

    `known` has an array for each symbol, and keeps the value of each part of the formula for later calls.
    """
    if formula in known:
        return known[formula]
    if not formula.args:
        return float(formula) if formula.is_Number else bool(formula)
    if isinstance(formula, sympy.Piecewise):
        values, conditions = zip(*([tabulate(part, known) for part in piece] for piece in formula.args), strict=True)
        return np.select(np.broadcast_arrays(*conditions), values)
    function, _ = function_of(formula)
    operands = [tabulate(each, known) for each in formula.args]
    with np.errstate(all="ignore"):  # another condition keeps out the sizes at which it divides by zero
        known[formula] = function(*operands) if len(operands) == 1 else functools.reduce(function, operands)
    return known[formula]


def floor_div(a: Term, b: Term) -> Term:
    return a if b.g.graph.known.get(b.name) == (1,) else (a - a % b) / b


def _largest_divisor(size: Term, limit: Term) -> Term:
    g = size.g
    count = g.op("Max", g.op("Min", size, limit), g.lift(1, torch.int64)).reshape()
    candidates = g.op("Range", g.lift(1, torch.int64), count + 1, g.lift(1, torch.int64), shape=(g.measure(count),))
    return (candidates * (size % candidates).equals(0).cast(torch.int64)).apply("ReduceMax", shape=(1,))


def joined_by(op: str) -> Callable[..., Term]:
    return lambda *terms: functools.reduce(lambda a, b: a.g.op(op, a, b), terms)


def _in_floats(op: str) -> Callable[..., Term]:
    return lambda *terms: terms[0].g.op(op, *(each.cast(COMPUTE) for each in terms))


# By the names of their classes, in SymPy and among PyTorch's own. Those that round a float have no plain form in ONNX,
# where a file lacks float64.
_BY_NAMES: dict[str, _Forms] = {
    "Add": (np.add, joined_by("Add")),
    "Mul": (np.multiply, joined_by("Mul")),
    "Max": (np.maximum, joined_by("Max")),
    "Min": (np.minimum, joined_by("Min")),
    "PowByNatural": (np.power, joined_by("Pow")),
    "Pow FloatPow": (np.power, _in_floats("Pow")),
    "IntTrueDiv FloatTrueDiv": (np.divide, _in_floats("Div")),
    "FloorDiv CleanDiv": (np.floor_divide, floor_div),
    "Mod PythonMod": (np.mod, joined_by("Mod")),
    "floor FloorToInt": (np.floor, None),
    "ceiling CeilToInt": (np.ceil, None),
    "TruncToInt TruncToFloat": (np.trunc, None),
    "RoundToInt": (np.rint, None),
    "ToFloat": (np.positive, lambda x: x.cast(COMPUTE)),
    "Identity": (np.positive, lambda x: x),
    "Abs": (np.abs, lambda x: x.apply("Abs")),
    "OpaqueUnaryFn_sqrt": (np.sqrt, _in_floats("Sqrt")),
    "OpaqueUnaryFn_log": (np.log, _in_floats("Log")),
    "OpaqueUnaryFn_log2": (np.log2, lambda x: _in_floats("Log")(x) / math.log(2)),
    "LargestDivisor": (np.vectorize(lambda *sizes: float(LargestDivisor(*map(int, sizes)))), _largest_divisor),
    "Equality": (np.equal, joined_by("Equal")),
    "Unequality": (np.not_equal, lambda a, b: ~a.equals(b)),
    "StrictLessThan": (np.less, joined_by("Less")),
    "LessThan": (np.less_equal, joined_by("LessOrEqual")),
    "StrictGreaterThan": (np.greater, joined_by("Greater")),
    "GreaterThan": (np.greater_equal, joined_by("GreaterOrEqual")),
    "And": (np.logical_and, joined_by("And")),
    "Or": (np.logical_or, joined_by("Or")),
    "Not": (np.logical_not, lambda x: ~x),
}
_FUNCTIONS = {name: forms for names, forms in _BY_NAMES.items() for name in names.split()}


def function_of(formula: sympy.Basic) -> _Forms:
    """The formula's outermost function, in NumPy and in ONNX."""
    name = type(formula).__name__
    require(name in _FUNCTIONS, f"it computes {formula} from sizes, which ortlab cannot write in ONNX")
    return _FUNCTIONS[name]
