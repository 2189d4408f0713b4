"""Works out a formula for many sizes at once, in float64 as Python would."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy

from ortlab._engine.lower.table import require
from ortlab._ir.dims import LargestDivisor

# By the names of their classes, in SymPy and among PyTorch's own.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Pow FloatPow PowByNatural": np.power,
    "IntTrueDiv FloatTrueDiv": np.divide,
    "FloorDiv CleanDiv": np.floor_divide,
    "Mod PythonMod": np.mod,
    "floor FloorToInt": np.floor,
    "ceiling CeilToInt": np.ceil,
    "TruncToInt TruncToFloat": np.trunc,
    "RoundToInt": np.rint,
    "ToFloat Identity": np.positive,
    "Abs": np.abs,
    "OpaqueUnaryFn_sqrt": np.sqrt,
    "OpaqueUnaryFn_log": np.log,
    "OpaqueUnaryFn_log2": np.log2,
    "LargestDivisor": np.vectorize(lambda size, limit: float(LargestDivisor(int(size), int(limit)))),
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "StrictLessThan": np.less,
    "LessThan": np.less_equal,
    "StrictGreaterThan": np.greater,
    "GreaterThan": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
}
_FUNCTIONS = {name: function for names, function in _FORMULAS.items() for name in names.split()}


def tabulate(formula: sympy.Basic, known: dict[sympy.Basic, Any]) -> Any:
    """`known` has an array for each symbol, and keeps the value of each part of the formula for later calls."""
    if formula in known:
        return known[formula]
    if not formula.args:
        return float(formula) if formula.is_Number else bool(formula)
    if isinstance(formula, sympy.Piecewise):
        values, conditions = zip(*([tabulate(part, known) for part in piece] for piece in formula.args), strict=True)
        return np.select(np.broadcast_arrays(*conditions), values)
    name = type(formula).__name__
    require(name in _FUNCTIONS, f"it computes {formula} from sizes, which ortlab cannot write in ONNX")
    function, operands = _FUNCTIONS[name], [tabulate(each, known) for each in formula.args]
    with np.errstate(all="ignore"):  # another condition keeps out the sizes at which it divides by zero
        known[formula] = function(*operands) if len(operands) == 1 else functools.reduce(function, operands)
    return known[formula]
