"""Writes ONNX nodes as arithmetic, keeping the exact shape of every value."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import sympy
import torch
from onnx.helper import tensor_dtype_to_np_dtype

from ortlab._base.attributes import replaced as set_to

from .dims import Dim, LargestDivisor, Shape, broadcast_axes, ceil_div, is_static, numel, replaced, swapped, tidy
from .graph import MICROSOFT, RESHAPES, SIZES, Graph, Node, Place, Type
from .inference import ONNX_TYPES, infer
from .precision import COMPUTE, HALF, computed_in
from .regime import Regime

NUMPY_TYPES = {dtype: tensor_dtype_to_np_dtype(code) for dtype, code in ONNX_TYPES.items() if dtype not in HALF}
_PARTIAL_SUM = 1 << 10


def _operator(op: str, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    def method(self: "Term", other: Any) -> "Term":
        operands = self, self.g.lift(other, self.dtype)
        return self.g.op(op, *(operands[::-1] if reflected else operands))

    return method


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """A value of the graph under construction. Arithmetic on it appends nodes to its builder, `g`."""

    g: "Builder"
    name: str
    dtype: torch.dtype
    shape: Shape

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __mod__ = _operator("Mod")
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__, equals = _operator("And"), _operator("Or"), _operator("Equal")

    def __neg__(self) -> "Term":
        return self.g.op("Neg", self)

    def __invert__(self) -> "Term":
        return self.g.op("Not", self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.rank, 1)

    def apply(self, op: str, **attributes: Any) -> "Term":
        return self.g.op(op, self, **attributes)

    def cast(self, dtype: torch.dtype) -> "Term":
        return self if dtype == self.dtype else self.apply("Cast", to=ONNX_TYPES[dtype])

    def reshape(self, *shape: Dim) -> "Term":
        shape = tuple(map(tidy, shape))
        return self if shape == self.shape else self.g.op("Reshape", self, self.g.sizes(shape))

    def expand(self, shape: Sequence[Dim]) -> "Term":
        return self if tuple(shape) == self.shape else self.g.op("Expand", self, self.g.sizes(shape))

    def permute(self, *order: int) -> "Term":
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(*(self.shape[axis] for axis in order))
        return self.apply("Transpose", perm=list(order))

    def swap(self, first: int, second: int) -> "Term":
        return self.permute(*swapped(self.rank, first, second))

    def narrow(self, axis: int, start: Dim, length: Dim, step: int = 1) -> "Term":
        if length == self.shape[axis] and step == 1:
            return self
        bounds = [start], [start + (length - 1) * step + 1], [axis], [step]
        return self.g.op("Slice", self, *map(self.g.sizes, bounds), shape=replaced(self.shape, axis, length))

    def pad(self, before: Sequence[Dim], after: Sequence[Dim], value: float = 0) -> "Term":
        """Pads the last axes."""
        if all(amount == 0 for amount in (*before, *after)):
            return self
        lead = [0] * (self.rank - len(before))
        before, after = lead + list(before), lead + list(after)
        shape = [sum(parts) for parts in zip(before, self.shape, after, strict=True)]
        return self.g.op("Pad", self, self.g.sizes(before + after), self.g.lift(value, self.dtype), shape=shape)

    def pad_axis(self, axis: int, before: Dim, after: Dim, value: float = 0) -> "Term":
        none = (0,) * self.rank
        return self.pad(replaced(none, axis, before), replaced(none, axis, after), value)

    def matmul(self, other: "Term", **attributes: Any) -> "Term":
        """ORT's own product, which also takes `transA`, `transB` and a factor `alpha`."""
        return self.g.op("FusedMatMul", self, other, domain=MICROSOFT, **attributes)

    def reduce(self, op: str, axes: Sequence[int]) -> "Term":
        """Keeps the reduced axes, with size 1."""
        axes = sorted({self.axis(axis) for axis in axes if self.rank and self.shape[axis] != 1})
        return self.g.op(op, self, self.g.sizes(axes), keepdims=1) if axes else self

    def sum(self, axes: Sequence[int]) -> "Term":
        axes = sorted({self.axis(axis) for axis in axes if self.rank and self.shape[axis] != 1})
        count = numel(self.shape[axis] for axis in axes)
        if self.dtype != COMPUTE or not self.g.regime.exceeds(count, self.g.regime.provider.longest_sum):
            return self.reduce("ReduceSum", axes)
        return self.sum(axes[1:]).sum(axes[:1]) if len(axes) > 1 else self._sum_in_parts(axes[0])

    def _sum_in_parts(self, axis: int) -> "Term":
        """Sums runs of the axis, and then those sums. An axis without a good divisor is padded with zeros."""
        size, whole = self.shape[axis], self
        part = int(LargestDivisor(size, _PARTIAL_SUM)) if isinstance(size, int) else 1
        if part < 16:
            part = _PARTIAL_SUM
            padded = self.pad_axis(axis, 0, ceil_div(size, part) * part - size)
            whole = padded.with_gradient((self, lambda dy: dy.narrow(axis, 0, size)))
        parts = whole.reshape(*self.shape[:axis], ceil_div(size, part), part, *self.shape[axis + 1 :])
        return parts.reduce("ReduceSum", [axis + 1]).sum([axis]).reshape(*replaced(self.shape, axis, 1))

    def mean(self, axes: Sequence[int]) -> "Term":
        return self.sum(axes) / numel(self.shape[axis] for axis in axes if self.rank)

    def sum_to(self, shape: Sequence[Dim]) -> "Term":
        """Undoes broadcasting, for a gradient."""
        return self.sum(broadcast_axes(shape, self.shape)).reshape(*shape)

    def with_gradient(self, *rules: tuple["Term | None", Callable[["Term"], "Term"]]) -> "Term":
        """The same value, whose gradient reaches just the given terms, each through its function."""
        result = self.apply("Identity")
        gradient = [(term.name, rule) for term, rule in rules if term is not None]
        self.g.graph.nodes[-1] = replace(self.g.graph.nodes[-1], gradient=gradient)
        return result

    def with_gradients(self, operands: Sequence["Term"], write: Callable[["Term"], Sequence["Term"]]) -> "Term":
        """Likewise, where one function writes the gradients of all operands together."""
        once = cache(write)
        return self.with_gradient(*((x, partial(lambda at, dy: once(dy)[at], at)) for at, x in enumerate(operands)))

    def check_finite(self) -> None:
        """Leaves a call to PyTorch if this holds a NaN or an infinity, on which a kernel of ORT's would differ."""
        self.g.runtime_checks.append(self.reduce("ReduceSum", range(self.rank)).name)

    def detach(self) -> "Term":
        return self.with_gradient()

    def rounded(self, dtype: torch.dtype) -> "Term":
        """The nearest values that the dtype holds."""
        if dtype == self.dtype:
            return self
        return self.cast(dtype).cast(self.dtype).with_gradient((self, lambda dy: dy))

    def before_reshapes(self, ops: Collection[str] = RESHAPES) -> tuple["Term", Node | None]:
        """The value of which this is only a reshape, and the node that makes it. Gradients may differ."""
        producers, name = self.g.graph.producers(), self.name
        while (node := producers.get(name)) and node.op in ops:
            name = node.inputs[0]
        return self.g.term(name), node

    def as_stored(self) -> "Term":
        """In half precision if it was widened from that, so that a loop can widen one piece at a time."""
        node = self.before_reshapes()[1]
        return self.g.term(node.inputs[0]).reshape(*self.shape) if node and self.g.graph.is_widening(node) else self


class Builder:
    """A graph under construction. One serves a fragment from its lowering to the end of its optimization."""

    def __init__(self, regime: Regime | None = None) -> None:
        self.regime = regime or Regime()
        self.graph = Graph(provider=self.regime.provider)
        self.place = Place()
        self.result = Type(COMPUTE, ())  # what the call being lowered gives, in the dtype that it is computed in
        self.precision = COMPUTE  # the dtype that PyTorch gives that result
        self.updates: dict[str, str] = {}  # an input that the call overwrites -> its new value
        self.copies: dict[str, str] = {}  # an input -> the copy of it that backward reads in its place
        self.runtime_checks: list[str] = []  # see `Term.check_finite`
        self.trainable: set[str] = set()  # the values that may need a gradient
        self._numbers = itertools.count(1)  # for names
        self._constants: dict[Any, str] = {}
        self._measured: dict[sympy.Symbol, Term] = {}
        self._outermost: list[Node] | None = None  # the graph's own nodes, while a body is being written

    @classmethod
    def resuming(cls, graph: Graph) -> "Builder":
        """One that changes a copy of a finished graph. Only the table of sizes stays shared."""
        g = cls(Regime(graph.provider))
        tables = {"types": dict(graph.types), "constants": dict(graph.constants), "known": dict(graph.known)}
        g.graph = replace(graph.snapshot(), **tables)  # type: ignore[arg-type]
        g._numbers = itertools.count(len(graph.types) + 1)  # so new names are past all old ones
        return g

    def on(self, graph: Graph) -> "Builder":
        """One that writes into another graph with the same tables, such as a snapshot or a single pass."""
        g = copy.copy(self)
        g.graph = graph
        return g

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Node]]:
        """New nodes go to the list that it yields."""
        outermost = self.graph.nodes if self._outermost is None else self._outermost
        with set_to(self, "_outermost", outermost), set_to(self.graph, "nodes", []):
            yield self.graph.nodes

    def at(self, place: Place) -> contextlib.AbstractContextManager[None]:
        """New nodes count as coming from this place."""
        return set_to(self, "place", place)

    def standing_for(self, operator: str) -> contextlib.AbstractContextManager[None]:
        """New nodes are shown, and named in plans, as parts of this operator."""
        return self.at(replace(self.place, stands_for=operator))

    def parameter(self, kind: Type) -> Term:
        self.graph.types[name := f"parameter_{next(self._numbers)}"] = kind
        return self.term(name)

    def measure(self, count: Term) -> Dim:
        """A size that the graph computes as it runs."""
        symbol = sympy.Symbol(f"measured_{len(self._measured)}", integer=True, nonnegative=True)
        self._measured[symbol] = count.reshape(1)
        return symbol

    def _computed(self, size: Dim) -> Term:
        if isinstance(size, int) or not size.free_symbols & self._measured.keys():
            return self.sizes([size])
        if size.is_Symbol:
            return self._measured[size]
        op = {sympy.Add: "Add", sympy.Mul: "Mul"}[size.func]
        return reduce(lambda a, b: self.op(op, a, b), map(self._computed, size.args))

    def term(self, name: str) -> Term:
        found = self.graph.types[name]
        return Term(self, name, found.dtype, found.shape)

    def input(self, name: str, dtype: torch.dtype, shape: Shape) -> Term:
        self.graph.inputs.append(name)
        self.graph.types[name] = Type(dtype, shape)
        return self.term(name)

    def constant(self, value: Any, dtype: torch.dtype) -> Term:
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(NUMPY_TYPES[dtype])
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            name = self._constants[key] = f"constant_{len(self.graph.constants)}"
            self.graph.constants[name] = array
            self.graph.types[name] = Type(dtype, array.shape)
            if dtype == torch.int64 and array.ndim <= 1 and array.size <= 32:
                self.graph.known[name] = tuple(array.reshape(-1).tolist())
        return self.term(self._constants[key])

    def sizes(self, dims: Sequence[Dim]) -> Term:
        """A vector that holds these sizes, symbolic ones included."""
        dims = tuple(map(tidy, dims))
        if is_static(dims):
            return self.constant(dims, torch.int64)
        if any(not isinstance(dim, int) and dim.free_symbols & self._measured.keys() for dim in dims):
            vector = self.concat([self._computed(dim) for dim in dims], 0)
        else:
            table = self.graph.size_table
            table.extend(dim for dim in dict.fromkeys(dims) if dim not in table)
            self.graph.types[SIZES] = Type(torch.int64, (len(table),))
            positions = self.constant([table.index(dim) for dim in dims], torch.int64)
            vector = self.op("Gather", self.term(SIZES), positions, shape=(len(dims),))
            if self._outermost is not None:  # once, and not at every turn of a loop
                self._outermost.append(self.graph.nodes.pop())
        self.graph.known[vector.name] = dims
        return vector

    def lift(self, value: Any, dtype: torch.dtype) -> Term:
        """A term, number or symbolic size as a term of the given type."""
        if isinstance(value, sympy.Expr):
            value = self.sizes([value]).reshape()
        return (value if isinstance(value, Term) else self.constant(value, computed_in(dtype))).cast(dtype)

    def op(self, op: str, *inputs: Term | None, shape: Any = None, dtype: Any = None, **attributes: Any) -> Term:
        """Appends a node with one result. Its shape and dtype are inferred, unless they are given."""
        inferred = infer(self.graph, op, tuple(term.name if term else "" for term in inputs), attributes)
        result = Type(dtype or inferred.dtype, inferred.shape if shape is None else tuple(map(tidy, shape)))
        return self.multi(op, inputs, [result], **attributes)[0]

    def multi(
        self, op: str, inputs: Sequence[Term | None], results: Sequence[Type], domain: str = "", **attributes: Any
    ) -> list[Term]:
        """Appends a node with any number of results, whose types are given and not inferred."""
        name = f"{op}_{next(self._numbers)}"
        outputs = tuple(f"{name}_out{index or ''}" for index in range(len(results)))
        self.graph.types.update(zip(outputs, results, strict=True))
        names = tuple(term.name if term else "" for term in inputs)
        self.graph.nodes.append(Node(name, op, names, outputs, attributes, domain, self.place))
        if self.trainable.intersection(names) and results[0].dtype.is_floating_point:
            self.trainable.update(outputs)
        return [self.term(output) for output in outputs]

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def full(self, shape: Sequence[Dim], value: Any, dtype: torch.dtype = COMPUTE) -> Term:
        return self.lift(value, dtype).expand(shape)

    def arange(self, length: Dim) -> Term:
        return self.op("Range", *(self.lift(bound, torch.int64) for bound in (0, length, 1)), shape=(length,))

    def where(self, condition: Term, chosen: Any, other: Any, dtype: torch.dtype = COMPUTE) -> Term:
        a, b = self.lift(chosen, dtype), self.lift(other, dtype)
        if dtype == torch.bool:
            return (condition & a) | (~condition & b)
        # ORT's rule multiplies by the mask, which lets a NaN through, and it does not undo broadcasting.
        return self.op("Where", condition, a, b).with_gradient(
            (a, lambda dy: self.where(condition, dy, 0).sum_to(a.shape)),
            (b, lambda dy: self.where(condition, 0, dy).sum_to(b.shape)),
        )
