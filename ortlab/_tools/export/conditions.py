"""The sizes for which a trace holds: the conditions on them, sizes at which to try those, and the same in words."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from torch import Tensor

from ortlab._capture.dynamo import symbolic_sizes
from ortlab._capture.dynamo.patches.shared import Assumption
from ortlab._capture.sources import source_line
from ortlab._engine.partition.nodes import example_of
from ortlab._ir.dims import Bindings, evaluate
from ortlab._step.units import first_few

from .functionalize import PureCall
from .size_formulas import tabulate
from .tracing import unless_own

_FURTHEST_SEARCH = 64  # from the example's size
_SMALL_SIZES = [sympy.Integer(size) for size in range(1, 9)]
_LIBRARIES = "torch.", "transformers."  # they take shortcuts at a size of 1, which give the same result
_LEAST_TABLE = 1 << 14
_LONGEST_PERIOD = 2048
_MOST_GAPS = 3
_SAMPLES = 12  # of each size, for conditions on several


@dataclass(frozen=True)
class Condition:
    """Something that the trace took to be true of the sizes."""

    formula: sympy.Basic
    source: str = ""  # the line that asked
    is_branch: bool = False  # Python asked, and not an operator
    is_guarded: bool = False  # otherwise it can only fail where a size is 1, which tracing leaves out
    is_users: bool = False  # a branch outside torch and transformers
    keeps_from_empty: bool = False  # ORT can crash on empty tensors, so this is never put to the test

    @property
    def is_certain(self) -> bool:
        """Whether the file needs it for sure. One that fails only at small sizes is first tried against PyTorch there.

        That is because operators guard against the smallest sizes whether it matters or not.
        """
        if not self.is_guarded:
            return False
        if self.is_branch or self.keeps_from_empty:
            return True
        symbol, *others = self.formula.free_symbols
        if others:  # unless it excludes only 1
            return (type(self.formula), self.formula.args[-1]) not in ((sympy.Ne, 1), (sympy.Ge, 2), (sympy.Gt, 1))
        any_larger_size = sympy.Dummy(integer=True, positive=True) + len(_SMALL_SIZES)
        return self.formula.xreplace({symbol: any_larger_size}) is not sympy.true


class Sizes:
    """The symbolic shapes of one traced batch, and the conditions on them. Each draft has its own."""

    def __init__(self, call: PureCall, batch: Mapping[str, Tensor], branches: Sequence[Assumption]) -> None:
        self.shapes = {name: value.shape for name, value in call.batch.items()}
        self.names: dict[sympy.Symbol, sympy.Symbol] = {}  # from the trace's symbols to `batch`, `length` and so on
        self.example: dict[sympy.Symbol, sympy.Integer] = {}
        for name, shape in self.shapes.items():
            for axis, dim in enumerate(shape):
                if isinstance(dim, sympy.Symbol) and dim not in self.names:
                    kind = "length" if axis else "batch"
                    taken = set(map(str, self.names.values()))
                    choices = kind, f"{name}_{kind}", f"{name}_{kind}_{axis}"
                    self.names[dim] = sympy.Symbol(next(each for each in choices if each not in taken), integer=True)
                    self.example[dim] = sympy.Integer(batch[name].shape[axis])
        self._limits = Limits({self.names[symbol]: int(size) for symbol, size in self.example.items()})
        fakes = list(map(example_of, call.traced.graph.graph.find_nodes(op="placeholder")))
        self._fakes = {name: fakes[at] for name, at in call.traced.batch.items()}
        self._assumptions = symbolic_sizes.assumptions_of(fakes, branches)
        found: dict[sympy.Basic, Condition] = {}
        for each, formula in sorted(self._assumptions, key=lambda pair: not pair[0].is_guarded):  # guarded ones first
            if formula.free_symbols and formula not in found:
                is_users = each.asker is not None and not each.asker.startswith(_LIBRARIES)
                found[formula] = Condition(formula, _source(each), each.asker is not None, each.is_guarded, is_users)
        self.unremarkable = list(map(_not_empty, self.names))  # the file checks these, but its summary leaves them out
        computed = {dim for meta in call.metas for dim in meta.shape}
        for dim in sorted((dim for dim in computed if not sympy.sympify(dim).is_positive), key=str):
            if self.edges_of(condition := _not_empty(dim), []):
                found[condition.formula] = condition
            else:
                self.unremarkable.append(condition)
        self.conditions = [*self.unremarkable, *found.values(), *(Condition(each >= 2) for each in self.names)]
        self.certain = [each for each in self.conditions if each.is_certain]

    def spell(self, formula: sympy.Basic, source: str = "") -> str:
        """Never empty, even if every size above 0 meets the formula."""
        words = " and ".join(self.ranges([Condition(formula)])) or _simplified(formula.xreplace(self.names))
        return _cited(words or "sizes above 0", source)

    def ranges(self, conditions: Iterable[Condition]) -> list[str]:
        """What the conditions ask together."""
        return self._limits.of_all({each.formula.xreplace(self.names): each.source for each in conditions})

    def at(self, bindings: Bindings) -> dict[str, tuple[int, ...]]:
        return {name: tuple(evaluate(dim, bindings) for dim in shape) for name, shape in self.shapes.items()}

    def fixed_by(self, name: str, axis: int) -> str:
        """The line that made a symbolic axis a number, or ""."""
        symbol = symbolic_sizes.first_symbol(self._fakes[name].shape[axis])
        equations = [each for each, _ in self._assumptions if isinstance(each.formula, sympy.Eq)]
        return next((_source(each) for each in equations if each.formula.free_symbols == {symbol}), "")

    def others(self) -> Iterator[Bindings]:
        """A few sizes that meet every condition and differ from the example's wherever they can: half, then nearby."""
        offsets = [0, *(sign * distance for distance in range(1, _FURTHEST_SEARCH) for sign in (-1, 1))]
        # The nearest to half the size, and then the nearest, second nearest and third nearest to the size itself.
        for divisor, skipped in (2, 0), (1, 0), (1, 1), (1, 2):
            found = dict(self.example)
            for symbol, size in self.example.items():
                near = (size // divisor + offset for offset in offsets)
                options = ({**found, symbol: each} for each in near if each >= 2 and each != size)
                fitting = (each for each in options if meets(each, self.conditions))
                found = next(itertools.islice(fitting, skipped, None), found)
            if found != self.example:
                yield found

    def edges_of(self, condition: Condition, kept: Sequence[Condition]) -> list[Bindings]:
        """The small sizes at which the condition fails and the kept ones hold; of several symbols, only the least."""
        symbols = sorted(condition.formula.free_symbols, key=str)
        sizes = itertools.product(_SMALL_SIZES, repeat=len(symbols))
        options = ({**self.example, **dict(zip(symbols, each, strict=True))} for each in sizes)
        edges = (each for each in options if not meets(each, [condition]) and meets(each, kept))
        return list(itertools.islice(edges, 1 if len(symbols) > 1 else None))

    def smallest(self, kept: Sequence[Condition]) -> Bindings:
        """Each size in turn is made as small as the conditions allow."""
        found = dict(self.example)
        for symbol in self.example:
            options = ({**found, symbol: size} for size in _SMALL_SIZES)
            found = next((each for each in options if meets(each, kept)), found)
        return found


def meets(bindings: Bindings, conditions: Sequence[Condition]) -> bool:
    """Whether every condition holds at these sizes."""
    try:
        return all(each.formula.xreplace(bindings) for each in conditions)
    except ZeroDivisionError:  # as `view(-1, 4)` does where a size is too small for it
        return False


def _not_empty(dim: sympy.Expr) -> Condition:
    """Unevaluated, since SymPy knows the symbols to be positive."""
    return Condition(sympy.Ge(dim, 1, evaluate=False), is_guarded=True, keeps_from_empty=True)


def _source(assumption: Assumption) -> str:
    return unless_own(source_line(*assumption.line)) if assumption.line else ""


class Limits:
    """Says conditions as ranges, such as `4 <= length <= 512`, however they are spelt. `example` has each size."""

    def __init__(self, example: Mapping[sympy.Symbol, int]) -> None:
        self._example = example
        self._sizes = np.arange(1, max([_LEAST_TABLE, *(4 * each for each in example.values())]) + 1)
        self._known: dict[sympy.Basic, Any] = dict.fromkeys(example, self._sizes.astype(float))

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
        bounds: dict[str, list[tuple[int, str]]] = {}
        for formula, line in sources.items():
            is_said = len(formula.free_symbols) == 1 and not self._holds(formula).all()
            if not is_said and not np.all(tabulate(formula, samples)):
                phrase = _simplified(formula) or self._beside_example(formula)
                start, _, number = phrase.rpartition(" ")
                is_bound = start.endswith(("<=", ">=")) and number.isdigit()
                slack = (int(number) if start.endswith("<=") else -int(number)) if is_bound else 0
                bounds.setdefault(start if is_bound else phrase, []).append((slack, _cited(phrase, line)))
        return phrases + [min(alike)[1] for alike in bounds.values()]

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
    if left == 0 and right != 0:
        return _simplified(formula.reversed)
    bound = -number / factor
    if (sign := formula.rel_op) in ("<", "<="):
        sign, bound = "<=", sympy.ceiling(bound) - 1 if sign == "<" else sympy.floor(bound)
    elif sign in (">", ">="):
        sign, bound = ">=", sympy.floor(bound) + 1 if sign == ">" else sympy.ceiling(bound)
    return f"{left} {sign} {right + bound}"
