"""Which axes of the batch may change in a file, what their sizes are called, and for which values the trace holds."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
from torch import Tensor

from ortlab._capture.dynamo import symbolic_sizes
from ortlab._capture.dynamo.patches.shared import Assumption
from ortlab._capture.sources import source_line
from ortlab._engine.partition.nodes import example_of
from ortlab._ir.dims import Bindings, evaluate

from .assembly import Assembly
from .example import Axis, Job
from .limits import Limits
from .tracing import is_own_line

_FURTHEST_SEARCH = 64  # from the example's size
_SMALL_SIZES = [sympy.Integer(size) for size in range(1, 9)]
_LIBRARIES = "torch.", "transformers."  # they take shortcuts at a size of 1, which give the same result
_MOST_TRIES = 16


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
        formula = self.formula
        symbol, *others = formula.free_symbols
        if others:
            only_excludes_one = (type(formula), formula.args[-1]) in ((sympy.Ne, 1), (sympy.Ge, 2), (sympy.Gt, 1))
            return not only_excludes_one
        any_larger_size = sympy.Dummy(integer=True, positive=True) + len(_SMALL_SIZES)
        return formula.xreplace({symbol: any_larger_size}) is not sympy.true


class Sizes:
    """The symbolic shapes of one traced batch, and the conditions on them. Each draft has its own."""

    def __init__(self, assembly: Assembly, batch: Mapping[str, Tensor], branches: Sequence[Assumption]) -> None:
        self.shapes = assembly.shapes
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
        fakes = [example_of(node) for node in assembly.call.graph.graph.nodes if node.op == "placeholder"]
        self._fakes = {name: fakes[at] for name, at in assembly.call.batch.items()}
        self._assumptions = symbolic_sizes.assumptions_of(fakes, branches)
        found: dict[sympy.Basic, Condition] = {}
        for each, formula in sorted(self._assumptions, key=lambda pair: not pair[0].is_guarded):  # guarded ones first
            if formula.free_symbols and formula not in found:
                is_users = each.asker is not None and not each.asker.startswith(_LIBRARIES)
                found[formula] = Condition(formula, _source(each), each.asker is not None, each.is_guarded, is_users)
        self.unremarkable = list(map(_not_empty, self.names))  # the file checks these, but its summary leaves them out
        for dim in sorted((dim for dim in assembly.dims if not sympy.sympify(dim).is_positive), key=str):
            if self.edges_of(condition := _not_empty(dim), []):
                found[condition.formula] = condition
            else:
                self.unremarkable.append(condition)
        self.conditions = [*self.unremarkable, *found.values(), *(Condition(each >= 2) for each in self.names)]
        self.certain = [each for each in self.conditions if each.is_certain]

    def spell(self, formula: sympy.Basic) -> str:
        return self._limits.of_one(self._named(formula))

    def ranges(self, conditions: Iterable[Condition]) -> list[str]:
        """What the conditions ask together."""
        return self._limits.of_all({self._named(each.formula): each.source for each in conditions})

    def _named(self, formula: sympy.Basic) -> sympy.Basic:
        return formula.xreplace(self.names)

    def in_words(self, bindings: Bindings) -> str:
        words = " and ".join(f"{self.names[symbol]} {size}" for symbol, size in bindings.items())
        return words or "the example's sizes"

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
    source = source_line(*assumption.line) if assumption.line else ""
    return "" if is_own_line(source) else source


def without_constants_of_loss(job: Job) -> Job:
    """Decides which of the loss's own tensors belong to the batch, and makes the rest constants of the file.

    Class weights may be as long as the batch by chance. Unlike labels, they do not grow with it.
    """
    borrowed = job.example.borrowed
    if not borrowed:
        return job
    size = len(job.example.values[borrowed[0]])
    choices = (each for count in range(len(borrowed) + 1) for each in itertools.combinations(borrowed, count))
    for constants in itertools.islice(choices, _MOST_TRIES):
        trial = replace(job, example=job.example.without(constants))
        if can_change(trial, [(name, 0) for name, each in trial.example.tensors.items() if each.shape[:1] == (size,)]):
            return trial
    return job


def changing_axes(job: Job) -> list[list[Axis]]:
    """Groups of axes that change together: the first two of each tensor, and the third of three.

    So images keep their height and width. Axes that are equally long are one size, unless PyTorch takes them apart.
    """
    batch = job.example.tensors
    groups: dict[tuple[int, int], list[Axis]] = {}
    batch_size = next((each.shape[0] for each in batch.values() if each.dim()), None)
    lengths = {each.shape[1] for each in batch.values() if each.dim() == 2}
    for name, tensor in batch.items():
        for axis, size in enumerate(tensor.shape):
            is_length_in_mask = axis >= 2 and tensor.shape[1] == 1 and size in lengths  # as in [batch, 1, 1, length]
            may_change = axis < 2 or tensor.dim() == 3 or is_length_in_mask
            is_broadcast = size == 1 and not (axis == 0 and batch_size == 1)
            if may_change and not is_broadcast:
                groups.setdefault((axis, size), []).append((name, axis))
    return [part for (axis, _), group in groups.items() for part in (_apart(job, group) if axis else [group])]


def _apart(job: Job, group: list[Axis]) -> list[list[Axis]]:
    """A source and its translation may be equally long by chance. A mask goes with the tensor before it."""
    units: list[list[Axis]] = []
    for name, axis in group:
        if units and name.endswith("mask"):
            units[-1].append((name, axis))
        else:
            units.append([(name, axis)])
    free = [unit for unit in units if len(units) > 1 and can_change(job, unit)]
    tied = [axis for unit in units if unit not in free for axis in unit]
    return [tied, *free] if tied else free


def can_change(job: Job, group: Sequence[Axis]) -> bool:
    """Whether PyTorch takes the call with another size along just these axes."""
    batch = job.example.tensors

    def changed(name: str, axis: int) -> tuple[int, ...]:
        """The shape up to that axis."""
        *before, size = batch[name].shape[: axis + 1]
        return *before, size - 1 if size > 2 else size + 1

    return job.runs(job.example.resized({name: changed(name, axis) for name, axis in group}))
