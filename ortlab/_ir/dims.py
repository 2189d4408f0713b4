"""Sizes that are plain integers, or expressions in the symbols that Dynamo made dynamic."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy

Dim = Any  # int | sympy.Expr
Shape = tuple[Dim, ...]
Bindings = Mapping[sympy.Symbol, sympy.Integer]


def tidy(dim: Dim) -> Dim:
    """One spelling for equal sizes, since ORT's gradient builder compares them by name."""
    if isinstance(dim, int):
        return dim
    return int(dim) if dim.is_Integer else sympy.expand(dim)


def numel(shape: Iterable[Dim]) -> Dim:
    return tidy(math.prod(shape))


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape)


def evaluate(dim: Dim, bindings: Bindings) -> int:
    return dim if isinstance(dim, int) else int(dim.xreplace(bindings))


class LargestDivisor(sympy.Function):
    """The largest divisor of a size that is at most a limit, and at least 1."""

    is_integer = is_positive = True

    @classmethod
    def eval(cls, size: sympy.Expr, limit: sympy.Expr) -> sympy.Integer | None:
        if not (size.is_Integer and limit.is_Integer):
            return None
        return sympy.Integer(next(each for each in range(max(min(size, limit), 1), 0, -1) if int(size) % each == 0))


def ceil_div(size: Dim, divisor: Dim) -> Dim:
    return tidy(sympy.ceiling(sympy.sympify(size) / divisor))


def surely_differ(first: Shape, second: Shape) -> bool:
    """In their rank, or in a size that is fixed in both. Equal symbolic sizes may be spelt differently."""
    if len(first) != len(second):
        return True
    return any(a != b for a, b in zip(first, second, strict=True) if isinstance(a, int) and isinstance(b, int))


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((dim for dim in column if dim != 1), 1) for column in columns)


def broadcast_axes(shape: Sequence[Dim], full: Sequence[Dim]) -> list[int]:
    """The axes of `full` along which `shape` is repeated."""
    padded = (1,) * (len(full) - len(shape)) + tuple(shape)
    return [axis for axis, (own, size) in enumerate(zip(padded, full, strict=True)) if own == 1 and size != 1]


def swapped(rank: int, first: int, second: int) -> list[int]:
    """The order of the axes once these two have changed places."""
    order = list(range(rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return order


def replaced(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return (*shape[:axis], tidy(size), *shape[axis + 1 :])
