"""Writes the forward pass of every region into a file's graph, and then their backward passes in reverse."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import torch

from ortlab._base.nested import substitute
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.gradient.derive import derive
from ortlab._engine.gradient.joint import SEED
from ortlab._engine.lower.lowering import index_ranges
from ortlab._engine.lower.table import Unsupported
from ortlab._engine.origins import Origin, Scope
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.providers.file import FILE
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.region_solver import RegionSolver
from ortlab._engine.recompute.spec import RecomputeSpec
from ortlab._engine.recompute.stash import Dataflow, Halves
from ortlab._engine.recompute.uses import NOTHING, Use
from ortlab._ir.builder import Term
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import Slot
from ortlab._ir.graph import RESHAPES, Graph, ancestors
from ortlab._ir.precision import computed_in
from ortlab._ir.regime import Regime

from .file_builder import Author, FileBuilder
from .planning import Agenda
from .pure_reading import Unwritable
from .splicing import splice


@dataclass(slots=True)
class _SplicedRegion:
    """One region in the file. Its forward pass leaves the stash here for its backward pass."""

    halves: Halves
    flow: Dataflow
    authors: list[Author]
    stash: dict[str, Term] = field(default_factory=dict)


class Passes:
    """The forward and backward graphs of a file's regions, as an `Assembly` derives them.

    Where a rule has several forms, and where recompute has a choice, the example's sizes decide.
    """

    def __init__(
        self, agenda: Agenda, trainable: Collection[Value], scope: Scope, example: Bindings, recompute: RecomputeSpec
    ) -> None:
        self._agenda, self._scope, self._example = agenda, scope, example
        self.regime = Regime(FILE, example, is_strict=True)
        flows = self._derive(set(trainable))
        uses = {site: self._use(site, flow) for site, flow in flows.items() if flow.joint.receivers}
        solver = RegionSolver(list(uses.values()))
        selection = solver.choose(recompute)
        self.recompute_complaint = solver.problem(recompute, selection)
        cuts: dict[Hashable, Halves] = {}
        self._regions: dict[Site, _SplicedRegion] = {}
        for site, flow in flows.items():
            rebuilt = selection.get(uses[site], NOTHING) if site in uses else NOTHING
            if (flow, rebuilt) not in cuts:
                cuts[flow, rebuilt] = flow.cut(rebuilt)
            self._regions[site] = _SplicedRegion(cuts[flow, rebuilt], flow, list(map(self._author, site.origins)))

    def _derive(self, with_gradient: set[Value]) -> dict[Site, Dataflow]:
        """PyTorch's formulas are the source of gradients on every runtime, so that each writes the same file."""
        derived: dict[Hashable, Dataflow] = {}
        flows = {}
        for site in self._agenda.in_order:
            if isinstance(site, Site):
                wanted = tuple(at for at, value in enumerate(site.operands) if value in with_gradient)
                if (key := (site.fragment.key, wanted)) not in derived:
                    try:
                        derived[key] = Dataflow(derive(site.fragment, wanted, "torch", self.regime))
                    except Unsupported as reason:
                        raise Unwritable("a region", site.origins[-1], str(reason)) from None
                flows[site] = derived[key]
                if flows[site].joint.receivers:
                    with_gradient.add(site.result)
        return flows

    def _author(self, origin: Origin) -> Author:
        return Author(self._scope.path(origin.modules[-1][0]), origin.source)

    def _use(self, site: Site, flow: Dataflow) -> Use:
        sizes = tuple(int(self._example[symbol]) for symbol in site.fragment.symbols)
        values = dict(zip(flow.inputs, site.operands, strict=True))
        weights = frozenset(name for name, value in values.items() if value.resident)
        values[flow.root(flow.joint.forward_outputs[0])] = site.result
        costs, modules = Costs(flow.graph, self._example), tuple(self._author(each).module for each in site.origins)
        buffers = {name: (value.storages, costs.nbytes(name)) for name, value in values.items() if name not in weights}
        classes = {self._scope.path(name): kind for origin in set(site.origins) for name, kind in origin.modules}
        operators = tuple(operator_name(call.target) for call in site.fragment.calls)
        return Use((site, self._scope, flow), flow, sizes, costs, modules, weights, buffers, classes, operators)

    def reached_from(self, loss: Value) -> set[Value]:
        """The values that the loss's gradient arrives at."""
        reached = {loss}
        for site, region in reversed(self._regions.items()):
            if site.result in reached:
                reached.update(site.operands[at] for at in region.flow.joint.receivers)
        return reached

    def forward(self, g: FileBuilder, terms: dict[Value, Term], seed: Term | None) -> None:
        """Adds each result to `terms`. Running statistics get their new values there."""
        for each in self._agenda.in_order:
            try:
                if isinstance(each, Site):
                    self._forward_of(g, each, terms)
                else:
                    terms[each.result] = self._number_or_draw(g, each, seed)
            except Unsupported as reason:
                origin = each.origins[-1] if isinstance(each, Site) else each.origin
                raise Unwritable("a size", origin, str(reason), may_be_sizes=True) from None

    def _number_or_draw(self, g: FileBuilder, op: Op, seed: Term | None) -> Term:
        g.write_as(self._author(op.origin))
        if op not in self._agenda.draws:
            return g.value_of(op.args[0]).cast(op.result.dtype).reshape()
        if seed is None:
            raise Unwritable(op.name, op.origin, "it draws random numbers in eval mode")
        return self._agenda.draws[op].in_onnx(seed, op.result.shape).cast(op.result.dtype)

    def _forward_of(self, g: FileBuilder, site: Site, terms: dict[Value, Term]) -> None:
        region = self._regions[site]
        operands = _with_indices_checked(g, site, [terms[value] for value in site.operands], region.authors)
        made = splice(g, region.halves.forward, dict(zip(region.flow.inputs, operands, strict=True)), region.authors)
        changed = [site.result, *(site.operands[at] for at in region.flow.joint.updated)]
        for value, name in zip(changed, region.halves.forward.outputs, strict=False):
            terms[value] = made[name].reshape(*value.shape)
        for name in region.halves.forward.outputs[len(changed) : len(region.flow.joint.forward_outputs)]:
            at = region.flow.producer[name].place.call if name in region.flow.producer else -1
            zero = _insist_finite(g, made[name], operator_name(site.fragment.calls[at].target), region.authors[at])
            terms[site.result] = g.after(zero, terms[site.result])
        region.stash = {name: made[name] for name in region.halves.stash}

    def backward(self, g: FileBuilder, loss: Value, computed: Term) -> dict[Value, Term]:
        """The gradient of each trainable input that the loss depends on."""
        # The loss's own gradient is 1. Were that a constant, ORT would fuse `1 / n * x`, and lose axes in doing so.
        gradients = {loss: (g.zero_from(computed) + 1).reshape(*loss.shape).cast(loss.dtype)}
        for site, region in reversed(self._regions.items()):
            gradient = gradients.pop(site.result, None)
            if gradient is None or not region.flow.joint.receivers:
                continue
            graph = region.halves.backward
            g.write_as(region.authors[-1], graph.nodes[0].place)
            arrival = g.zero_from(gradient)
            waiting = [name for name in _sources_of_repeated_work(graph) if name in region.stash]
            inputs = region.stash | {name: g.after(arrival, region.stash[name]) for name in waiting}
            made = splice(g, graph, inputs | {SEED: gradient.reshape(*graph.types[SEED].shape)}, region.authors)
            for at, name in zip(region.flow.joint.receivers, graph.outputs, strict=True):
                value = site.operands[at]
                share = made[name].reshape(*value.shape)
                if value in gradients:
                    wide = computed_in(value.dtype)
                    share = (gradients[value].cast(wide) + share.cast(wide)).cast(value.dtype)
                gradients[value] = share
        return gradients


def _insist_finite(g: FileBuilder, doubt: Term, operator: str, author: Author) -> Term:
    """Where a wrapped model would leave a call to PyTorch, since ORT's result could differ, a file fails."""
    g.write_as(author)
    what = "a value outside 0 to 1" if operator == "binary_cross_entropy" else "a NaN or an infinity"
    return g.insist(doubt.apply("Abs") < math.inf, f"{what} reaches {operator} in {author.module or 'the step'}")


def _sources_of_repeated_work(backward: Graph) -> list[str]:
    """What the nodes that repeat forward work start from.

    These values are made to wait for the gradient. Otherwise a runtime's optimizer would merge each repeated node with
    its original, or run it early, and so keep what recompute is there to drop.
    """
    after_gradient = {SEED}
    repeated: list[str] = []
    for node in backward.nodes:
        if after_gradient.intersection(node.inputs):
            after_gradient.update(node.outputs)
        elif node.op not in RESHAPES:
            repeated += node.outputs
    return list(dict.fromkeys(name for node in ancestors(backward.nodes, repeated) for name in node.inputs))


@dataclass(frozen=True, slots=True)
class _TypedSlot:
    """A slot with its shape and dtype, which is all that the rules for index ranges read of a tensor."""

    position: int
    shape: tuple
    dtype: torch.dtype


def _with_indices_checked(g: FileBuilder, site: Site, operands: list[Term], authors: list[Author]) -> list[Term]:
    """ORT takes a negative index, and may read beyond a tensor, where PyTorch raises."""
    slots = [_TypedSlot(at, meta.shape, meta.dtype) for at, meta in enumerate(site.fragment.metas)]
    for call, author in zip(site.fragment.calls, authors, strict=True):
        for each in index_ranges(call.target, substitute(call.args, Slot, lambda slot: slots[slot.index])):
            g.write_as(author)
            given = operands[each.index.position]
            index = given.cast(torch.int64)
            holds = (index >= each.low) & (index < each.high)
            holds = holds if each.ignored is None else holds | index.equals(each.ignored)
            bounds = f" {each.low} to {each.high - 1}" if isinstance(each.high, int) else ""
            complaint = f"an index or label in {author.module or 'the step'} is out of the range{bounds}"
            operands[each.index.position] = g.after(g.insist(holds, complaint), given)
    return operands
