"""Rewrites a backward graph to work only on the rows of a gradient that are not zero.

A backward pass is linear in its seed, so a row of zeros stays zero through every node that works row by row, and adds
nothing to a sum over rows. The graph finds the live rows as it runs: at the seed, and again before each product that
follows a node which mixes rows, such as attention. On a GPU that would mean a wait, so there it is given the seed's.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import sympy
import torch

from ortlab._engine.gradient.joint import SEED
from ortlab._engine.lower.rules.indexing import take_rows
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Bindings, Dim, Shape, evaluate, is_static, numel
from ortlab._ir.graph import LIVE_ROWS, RESHAPES, Graph, Node, Type, dependents
from ortlab._ir.precision import COMPUTE

_FEWEST_ROWS = 16
_LEAST_WORK = 1 << 10  # multiply-adds of a product for one row, below which gathering the row costs more
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Exp", "Log", "Sqrt", "Reciprocal", "Pow", "Clip", "Erf"),
    *("Tanh", "Sigmoid", "Relu", "LeakyRelu", "Gelu", "FastGelu", "QuickGelu", "Cast", "DequantizeLinear", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not", "IsNaN", "HardSigmoid"),
    *("TanhGrad", "SigmoidGrad", "ReluGrad", "GeluGrad", "QuickGeluGrad"),
}
_ALONG_LAST_AXIS = {"Softmax", "LogSoftmax", "SoftmaxGrad_13", "LayerNormalization"}
_SUMS_FROM = {"LayerNormalizationBackward": 1, "SumBackward": 0}  # among the light nodes that PyTorch runs
REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceMax"}


@dataclass(frozen=True, slots=True)
class LiveRows:
    """The rows at which one gradient is not zero."""

    gradient: str
    total: Dim
    count: sympy.Symbol


@dataclass(frozen=True, slots=True)
class Skipping:
    """A backward graph that skips rows. It gives the counts of `sets` last, or takes its seed's `Rows` first."""

    graph: Graph
    sets: tuple[LiveRows, ...]
    seed_rows: Dim | None  # if the seed has the rows of one of the products
    shows_in_seed: bool  # it has those of every product, so a seed without dead rows settles the matter

    @property
    def is_given_rows(self) -> bool:
        return self.graph.provider.is_asynchronous

    def totals(self, bindings: Bindings) -> Bindings:
        """The counts when no row is dead."""
        return {live.count: sympy.Integer(evaluate(live.total, bindings)) for live in self.sets}


class _RowPlan:
    """Decides for each node the rows that it runs on. A node that is not in `rows` runs on all."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = graph.producers()
        self.sets: dict[str, LiveRows] = {}  # by the gradient that they are found in
        self.rows: dict[Node, tuple[LiveRows, RowUse]] = {}
        self.seeded = dependents(graph.nodes, [SEED])
        totals = [self.graph.types[name].shape[0] for name in map(self._gradient_of_product, graph.nodes) if name]
        seed = graph.types[SEED].shape
        self.seed_rows = next((total for total in totals if tail_of(seed, total)), None)
        self.shows_in_seed = bool(totals) and set(totals) == {self.seed_rows}
        if totals:
            self._follow_gradients()
            self._follow_readers()

    def _gradient_of_product(self, node: Node) -> str | None:
        """The operand whose rows are worth finding, if the node is a product with a gradient."""
        if node.op != "Gemm":
            return None
        rows, width = self.graph.types[node.inputs[0]].shape
        use = row_use(self.graph, node, rows)
        gradients = [name for name, has_rows in zip(node.inputs, use.has_rows, strict=True) if has_rows] if use else []
        work = numel([width, self.graph.types[node.outputs[0]].shape[1]])
        is_small = (is_static([rows]) and rows < _FEWEST_ROWS) or (is_static([work]) and work < _LEAST_WORK)
        return None if is_small else next((name for name in gradients if name in self.seeded), None)

    def _set_in(self, name: str, total: Dim) -> LiveRows:
        return self.sets.setdefault(name, LiveRows(name, total, sympy.Symbol(f"live_{len(self.sets)}", integer=True)))

    def _follow_gradients(self) -> None:
        known: dict[str, LiveRows] = {}
        if self.seed_rows is not None:
            widened = (node for node in self.graph.nodes if node.inputs == (SEED,) and self.graph.is_widening(node))
            seed = next((node.outputs[0] for node in widened), SEED)
            known[seed] = self._set_in(seed, self.seed_rows)
        for node in self.graph.nodes:
            if not self.graph.provider.is_asynchronous and (gradient := self._gradient_of_product(node)):
                total = self.graph.types[gradient].shape[0]
                if gradient not in known or known[gradient].total != total:
                    known[gradient] = self._set_in(gradient, total)
            places = [at for at, name in enumerate(node.inputs) if name in self.seeded]
            live, *others = {known.get(node.inputs[at]) for at in places} or {None}
            use = row_use(self.graph, node, live.total) if live and not others else None
            if live and use and all(use.has_rows[at] for at in places):
                self.rows[node] = live, use
                known.update(dict.fromkeys(node.outputs[: use.sums_from], live))

    def _follow_readers(self) -> None:
        """What is rebuilt or derived from the stash is computed only for the rows that its readers take."""
        wanted: dict[str, set[LiveRows | None]] = defaultdict(set, {name: {None} for name in self.graph.outputs})
        for node in reversed(self.graph.nodes):
            live, *others = set().union(*(wanted[name] for name in node.outputs if name)) or {None}
            if live and not others and not self.seeded.intersection(node.outputs):
                use = row_use(self.graph, node, live.total)
                if use and use.sums_from is None:
                    self.rows[node] = live, use
            for at, name in enumerate(node.inputs):
                wanted[name].add(self.rows[node][0] if node in self.rows and self.rows[node][1].has_rows[at] else None)


class _Writer:
    """Writes the backward graph that a plan describes, gathering and spreading rows where they are needed."""

    def __init__(self, g: Builder, plan: _RowPlan) -> None:
        self.g = g
        self.plan = plan
        self.whole: dict[str, Term] = {}  # values with all their rows that have a new name
        self.parts: dict[tuple[str, LiveRows], Term] = {}
        self.places: dict[LiveRows, tuple[Term, Term]] = {}  # the live rows, and where each row is among them
        self.written: set[Node] = set()

    def write(self) -> None:
        for node in self.plan.graph.nodes:
            if node not in self.plan.rows:
                inputs = tuple(self.all_rows(name).name if name else "" for name in node.inputs)
                self.g.graph.nodes.append(replace(node, inputs=inputs))
            elif self.plan.seeded.intersection(node.outputs) or self.plan.rows[node][0] in self.places:
                self.on_live_rows(node)  # any other waits until its rows are known

    def find(self, live: LiveRows) -> tuple[Term, Term]:
        """One dead row is kept too: every other is read from it, and no tensor is empty."""
        if live not in self.places:
            g, gradient = self.g, self.all_rows(live.gradient)
            rows = gradient.reshape(live.total, numel(tail_of(gradient.shape, live.total) or ()))
            with g.standing_for(LIVE_ROWS):
                # Nothing can cancel in the sum of a row whose largest entry is 0. ReduceL1 takes three times as long.
                total, largest = (
                    g.op(op, rows, g.sizes([1]), keepdims=0, shape=(live.total,)) for op in ("ReduceSum", "ReduceMax")
                )
                is_dead = total.equals(0) & largest.equals(0)
                first_dead = is_dead.cast(COMPUTE).apply("ArgMax", dtype=torch.int64, shape=(1,))
                is_kept = ~is_dead | g.arange(live.total).equals(first_dead)
                kept = _shaped(is_kept.apply("NonZero", dtype=torch.int64, shape=(1, live.count)), live, ())
                bounds = g.lift(0, torch.int64), kept.apply("Size", shape=()), g.lift(1, torch.int64)
                numbers = g.op("Range", *bounds, shape=kept.shape)
                self.places[live] = kept, g.op("ScatterElements", first_dead.expand([live.total]), kept, numbers)
        return self.places[live]

    def all_rows(self, name: str) -> Term:
        node = self.plan.producers.get(name)
        if name not in self.whole and node in self.plan.rows:
            live = self.plan.rows[node][0]
            with self.g.at(node.place):
                spread = take_rows(self.parts[name, live], self.find(live)[1])
                self.whole[name] = spread.reshape(*self.g.graph.types[name].shape)
        return self.whole.get(name) or self.g.term(name)

    def live_rows(self, name: str, live: LiveRows) -> Term:
        node = self.plan.producers.get(name)
        if node in self.plan.rows and node not in self.written:
            with self.g.at(node.place):
                self.on_live_rows(node)
        if (name, live) not in self.parts:
            whole = self.all_rows(name)
            tail = tail_of(whole.shape, live.total) or ()
            kept = self.find(live)[0]
            with self.g.standing_for(LIVE_ROWS):
                self.parts[name, live] = take_rows(whole.reshape(live.total, *tail), kept)
        return self.parts[name, live]

    def on_live_rows(self, node: Node) -> None:
        g = self.g
        live, use = self.plan.rows[node]
        self.written.add(node)
        g.place = node.place
        types = [g.graph.types[name] for name in node.outputs]
        with_rows = node.outputs[: use.sums_from]
        inputs = [
            self.live_rows(name, live) if has_rows else self.all_rows(name) if name else None
            for name, has_rows in zip(node.inputs, use.has_rows, strict=True)
        ]
        first = self.live_rows(node.inputs[use.has_rows.index(True)], live)
        if node.op in REDUCTIONS:
            leading = len(g.graph.types[node.inputs[0]].shape) - first.rank
            axes = {max(axis - leading, 0) for axis in reduced_axes(g.graph, node)}
            reduced = first.reduce(node.op, sorted(axes - {0} if with_rows else axes))
            results = [reduced if with_rows else reduced.reshape(*types[0].shape)]
        elif node.op in RESHAPES:
            results = [first]
        else:
            for at, each in enumerate(types[: use.sums_from]):
                types[at] = Type(each.dtype, (live.count, *(tail_of(each.shape, live.total) or ())))
            rank = len(types[0].shape)
            inputs = [each.reshape(*each.shape[-rank:]) if each and each.rank > rank else each for each in inputs]
            results = g.multi(node.op, inputs, types, node.domain, **node.attributes)
        for name, result in zip(node.outputs, results, strict=True):
            if name not in with_rows:
                self.whole[name] = result
            else:
                self.parts[name, live] = _shaped(result, live, tail_of(g.graph.types[name].shape, live.total) or ())


def _shaped(part: Term, live: LiveRows, tail: Shape) -> Term:
    shape = live.count, *tail
    return part if part.shape == shape else part.g.op("Reshape", part, part.g.sizes([-1, *tail]), shape=shape)


def skipping_rows(joint: Builder, graph: Graph) -> Skipping | None:
    """Rewrites a backward graph to skip rows, if it has a product that could."""
    plan = _RowPlan(graph)
    if not any(node.op == "Gemm" for node in plan.rows):
        return None
    g = joint.on(replace(graph, nodes=[], inputs=[]))
    is_given_rows = graph.provider.is_asynchronous
    writer = _Writer(g, plan)
    for live in plan.sets.values() if is_given_rows else ():
        indices = g.input("live_rows", torch.int64, (live.count,))
        writer.places[live] = indices, g.input("live_places", torch.int64, (live.total,))
    g.graph.inputs += graph.inputs
    writer.write()
    gradients = [writer.all_rows(name).before_reshapes()[0] for name in graph.outputs]
    counts = []
    for kept, _ in () if is_given_rows else writer.places.values():
        g.place = g.graph.producers()[kept.name].place
        counts.append(kept.apply("Shape", shape=(1,)))
    g.graph.outputs = [each.name for each in (*gradients, *counts)]
    g.graph.prune()
    return Skipping(g.graph, tuple(writer.places), plan.seed_rows, plan.shows_in_seed)


@dataclass(frozen=True, slots=True)
class RowUse:
    """How a node can run on some rows alone."""

    has_rows: tuple[bool, ...]  # for each input
    sums_from: int | None = None  # its results from this one on add the rows up, so those left out must be zero


def tail_of(shape: Shape, rows: Dim) -> Shape | None:
    """The shape of one row, if the leading axes hold this many."""
    return next((shape[at:] for at in range(1, len(shape) + 1) if numel(shape[:at]) == rows), None)


def reduced_axes(graph: Graph, node: Node) -> list[int]:
    rank = len(graph.types[node.inputs[0]].shape)
    return [axis % rank for axis in graph.known[node.inputs[1]]]


def row_use(graph: Graph, node: Node, rows: Dim) -> RowUse | None:
    """How the node can run on some of these rows alone, or None if it mixes them."""
    shapes = [graph.types[name].shape if name else () for name in node.inputs]
    tail = tail_of(shapes[0], rows) if shapes else None
    only_first = (True, *[False] * (len(shapes) - 1))
    if node.op == "Gemm" and shapes[0][0] == rows:
        if not node.attributes.get("transA"):
            return RowUse(only_first) if all(len(shape) < 2 for shape in shapes[2:]) else None
        return RowUse((True, True), 0) if len(shapes) == 2 and not node.attributes.get("transB") else None
    if node.op in REDUCTIONS and tail is not None and len(shapes) == 2 and node.inputs[1] in graph.known:
        leading = {axis for axis, size in enumerate(shapes[0][: len(shapes[0]) - len(tail)]) if size != 1}
        reduced = leading.intersection(reduced_axes(graph, node))
        is_total = node.op == "ReduceSum" and reduced == leading
        return RowUse(only_first, 0 if is_total else None) if is_total or not reduced else None
    if _SUMS_FROM.get(node.op) == 0:
        return RowUse(only_first, 0) if tail == shapes[0][-1:] else None
    result = tail_of(graph.types[node.outputs[0]].shape, rows) if node.outputs[0] else None
    if result is None:
        return None
    if node.op in RESHAPES:
        return None if tail is None else RowUse(only_first)
    is_along_last = node.op in _ALONG_LAST_AXIS or (node.handover and not node.is_heavy)
    if node.op in _ELEMENTWISE or (is_along_last and result and node.attributes.get("axis", -1) == -1):
        counts = [numel(shape[: max(len(shape) - len(result), 0)]) for shape in shapes]
        has_rows = tuple(count == rows for count in counts)
        return RowUse(has_rows, _SUMS_FROM.get(node.op)) if set(counts) <= {1, rows} else None
    return None
