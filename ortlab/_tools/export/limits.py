"""Says conditions on sizes as ranges, such as `4 <= length <= 512`, however the trace spelt them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import sympy

from ortlab._step.units import first_few

from .size_formulas import tabulate

_LEAST_TABLE = 1 << 14
_LONGEST_PERIOD = 2048
_MOST_GAPS = 3
_SAMPLES = 12  # of each size, for conditions on several


class Limits:
    """Puts conditions on sizes into words, for errors and the summary. `example` has a value for each size."""

    def __init__(self, example: Mapping[sympy.Symbol, int]) -> None:
        self._example = example
        self._sizes = np.arange(1, max([_LEAST_TABLE, *(4 * each for each in example.values())]) + 1)
        self._known: dict[sympy.Basic, Any] = dict.fromkeys(example, self._sizes.astype(float))

    def of_one(self, formula: sympy.Basic) -> str:
        """Never empty, even if every size above 0 meets the formula."""
        return " and ".join(self.of_all({formula: ""})) or _simplified(formula) or "sizes above 0"

    def of_all(self, sources: Mapping[sympy.Basic, str]) -> list[str]:
        """What the formulas ask together, each part with the line that asked it. Nothing is said twice."""
        phrases: list[str] = []
        samples = {}  # of the sizes that those phrases allow, each along an axis of its own
        for axis, symbol in enumerate(self._example):
            own = {each: line for each, line in sources.items() if each.free_symbols == {symbol}}
            phrases += self._of_size(symbol, own)
            allowed = self._sizes[np.logical_and.reduce([self._sizes > 0, *map(self._holds, own)])]
            last = allowed[-1:]
            beyond = last[last > len(self._sizes) - _LONGEST_PERIOD] * 2**14
            chosen = np.concatenate([allowed[:_SAMPLES], last, beyond]).astype(float)
            samples[symbol] = chosen.reshape(-1, *[1] * axis)
        # Of `batch*length <= 64` and `batch*length <= 512`, the first is enough.
        bounds: dict[str, tuple[int, str]] = {}
        for formula, line in sources.items():
            is_said = len(formula.free_symbols) == 1 and not self._holds(formula).all()
            if not is_said and not np.all(tabulate(formula, samples)):
                phrase = _simplified(formula) or self._beside_example(formula)
                start, _, number = phrase.rpartition(" ")
                is_bound = start.endswith(("<=", ">=")) and number.isdigit()
                slack = (int(number) if start.endswith("<=") else -int(number)) if is_bound else 0
                key = start if is_bound else phrase
                bounds[key] = min(bounds.get(key, (slack, _cited(phrase, line))), (slack, _cited(phrase, line)))
        return phrases + [phrase for _, phrase in bounds.values()]

    def _holds(self, formula: sympy.Basic) -> np.ndarray:
        """At each size of the table, for a formula in one size."""
        return np.broadcast_to(tabulate(formula, self._known), self._sizes.shape)

    def _of_size(self, name: sympy.Symbol, sources: Mapping[sympy.Basic, str]) -> Iterator[str]:
        """One range, then the gaps in it, then what repeats, such as a multiple."""
        sizes = self._sizes
        allowed = regular = sizes > 0
        repeating: dict[str, str] = {}
        for formula, line in sources.items():
            holds = self._holds(formula)
            allowed = allowed & holds
            if period := _period_of(holds):
                remainders = sorted(sizes[-period:][holds[-period:]] % period)
                regular = regular & np.isin(sizes % period, remainders)
                repeating.setdefault(_remainders(name, period, remainders), line)
        if not allowed.any():
            return

        def line_against(*edges: int) -> str:
            failing = ([line for each, line in sources.items() if line and not self._holds(each)[at]] for at in edges)
            return ", ".join(dict.fromkeys(lines[0] for lines in failing if lines))

        # Positions in the table count from 0. Sizes that a repeating condition refuses are passed over.
        places = np.flatnonzero(regular)
        changes = np.flatnonzero(np.diff(allowed[places], prepend=True, append=True))
        runs = [places[start:end] for start, end in changes.reshape(-1, 2)]
        below = [] if allowed[places[0]] else [runs.pop(0)[-1]]
        above = [] if allowed[places[-1]] else [runs.pop()[0]]
        low, high = sizes[allowed][[0, -1]]
        if below and above:
            phrase = f"{name} == {low}" if low == high else f"{low} <= {name} <= {high}"
            yield _cited(phrase, line_against(*below, *above))
        elif above:
            yield _cited(f"{name} <= {high}", line_against(*above))
        elif below:
            is_not_one = low == 2 and all(isinstance(each, sympy.Ne) for each in sources)
            yield _cited(f"{name} != 1" if is_not_one else f"{name} >= {low}", line_against(*below))
        if runs:
            gaps = [f"{run[0] + 1} to {run[-1] + 1}" if len(run) > 1 else str(run[0] + 1) for run in runs]
            yield _cited(f"{name} is not {first_few(gaps, _MOST_GAPS)}", line_against(runs[0][0]))
        yield from (_cited(*each) for each in repeating.items())

    def _beside_example(self, formula: sympy.Basic) -> str:
        """A tangled condition on several sizes, as a range of one while the others are the example's."""
        symbols = [each for each in self._example if each in formula.free_symbols]
        for symbol in reversed(symbols):
            others = {each: sympy.Integer(self._example[each]) for each in symbols if each != symbol}
            if others and (phrases := list(self._of_size(symbol, {formula.xreplace(others): ""}))):
                return f"{' and '.join(phrases)} where " + " and ".join(f"{a} is {b}" for a, b in others.items())
        return f"{' and '.join(map(str, symbols))} neither very small nor very large"


def _cited(phrase: str, line: str) -> str:
    return f"{phrase} ({line})" if line else phrase


def _period_of(holds: np.ndarray) -> int:
    """After how many sizes the answers repeat at the table's end. It is 0 if they are constant there, or never do."""
    tail = holds[-3 * _LONGEST_PERIOD :]
    periods = (each for each in range(2, _LONGEST_PERIOD + 1) if np.array_equal(tail[each:], tail[:-each]))
    return next(periods, 0) if tail.any() and not tail.all() else 0


def _remainders(name: sympy.Symbol, period: int, allowed: list[int]) -> str:
    refused = sorted(set(range(period)) - set(allowed))
    verb, listed = ("is", allowed) if len(allowed) <= len(refused) else ("is not", refused)
    if listed == [0]:
        return f"{name} {verb} a multiple of {period}"
    return f"{name} % {period} {verb} {' or '.join(map(str, listed[:_MOST_GAPS]))}{' ...' * (len(listed) > _MOST_GAPS)}"


def _simplified(formula: sympy.Basic) -> str:
    """`batch*length <= 512` for `-8*batch*length >= -4096`. It is empty unless both sides are polynomials."""
    if not formula.is_Relational or (difference := sympy.expand(formula.lhs - formula.rhs)).atoms(sympy.Function):
        return ""
    number, rest = difference.as_coeff_Add()
    factor, rest = rest.as_content_primitive()
    terms = sympy.Add.make_args(rest)
    left = sum(each for each in terms if not each.could_extract_minus_sign())
    right = left - rest
    bound = -number / factor
    if left == 0:
        left = right
        right = 0
        bound = -bound
        formula = formula.reversed
    if (sign := formula.rel_op) in ("<", "<="):
        sign, bound = "<=", sympy.ceiling(bound) - 1 if sign == "<" else sympy.floor(bound)
    elif sign in (">", ">="):
        sign, bound = ">=", sympy.floor(bound) + 1 if sign == ">" else sympy.ceiling(bound)
    return f"{left} {sign} {right + bound}"
