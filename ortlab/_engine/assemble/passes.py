"""Writes the forward pass of every region into a file's graph, and then their backward passes in reverse."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import torch

from ortlab._base.nested import substitute
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.gradient.derive import derive
from ortlab._engine.gradient.joint import SEED
from ortlab._engine.lower.lowering import index_ranges
from ortlab._engine.lower.table import Unsupported
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.choosing import choose, complaint
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.stash import Dataflow, Halves
from ortlab._engine.recompute.uses import NOTHING, Use
from ortlab._engine.recording import Origin, Scope
from ortlab._ir.builder import Term
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import Slot
from ortlab._ir.graph import RESHAPES, Graph, ancestors
from ortlab._ir.precision import computed_in
from ortlab._ir.regime import Regime
from ortlab._step.plans import Spec

from .file_builder import Author, FileBuilder
from .planning import FileSteps
from .pure_reading import Unwritable
from .splicing import splice


@dataclass(slots=True)
class _SplicedRegion:
    """One region in the file."""

    halves: Halves
    flow: Dataflow
    authors: list[Author]
    stash: dict[str, Term] = field(default_factory=dict)


class Passes:
    """The regions of one step. Rules choose their nodes, and recompute its plan, for the example's sizes."""

    def __init__(
        self, steps: FileSteps, trainable: Collection[Value], scope: Scope, example: Bindings, recompute: Spec
    ) -> None:
        self._steps, self._scope, self._example = steps, scope, example
        self.regime = Regime(example, is_strict=True)
        flows = self._derive(set(trainable))
        uses = {site: self._use(site, flow) for site, flow in flows.items() if flow.joint.receivers}
        selection = choose(recompute, list(uses.values()))
        self.recompute_complaint = complaint(recompute, list(uses.values()), selection) if uses else ""
        cuts: dict[Hashable, Halves] = {}
        self._runs: dict[Site, _SplicedRegion] = {}
        for site, flow in flows.items():
            rebuilt = selection.get(uses[site], NOTHING) if site in uses else NOTHING
            if (flow, rebuilt) not in cuts:
                cuts[flow, rebuilt] = flow.cut(rebuilt)
            self._runs[site] = _SplicedRegion(cuts[flow, rebuilt], flow, list(map(self._author, site.origins)))

    def _derive(self, with_gradient: set[Value]) -> dict[Site, Dataflow]:
        """Autograd is the source of gradients on every runtime, so that both write the same file."""
        derived: dict[Hashable, Dataflow] = {}
        flows = {}
        for site in self._steps.in_order:
            if isinstance(site, Site):
                wanted = tuple(at for at, value in enumerate(site.operands) if value in with_gradient)
                if (key := (site.fragment.key, wanted)) not in derived:
                    try:
                        derived[key] = Dataflow(derive(site.fragment, wanted, "torch", self.regime, for_file=True))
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
        for site, run in reversed(self._runs.items()):
            if site.result in reached:
                reached.update(site.operands[at] for at in run.flow.joint.receivers)
        return reached

    def forward(self, g: FileBuilder, terms: dict[Value, Term], seed: Term | None) -> None:
        """Adds each result to `terms`. Running statistics get their new values there."""
        for step in self._steps.in_order:
            try:
                if isinstance(step, Site):
                    self._forward_of(g, step, terms)
                else:
                    terms[step.result] = self._number_or_draw(g, step, seed)
            except Unsupported as reason:
                origin = step.origins[-1] if isinstance(step, Site) else step.origin
                raise Unwritable("a size", origin, str(reason), may_be_sizes=True) from None

    def _number_or_draw(self, g: FileBuilder, op: Op, seed: Term | None) -> Term:
        g.write_as(self._author(op.origin))
        if op not in self._steps.draws:
            return g.value_of(op.args[0]).cast(op.result.dtype).reshape()
        if seed is None:
            raise Unwritable(op.name, op.origin, "it draws random numbers in eval mode")
        return self._steps.draws[op].in_onnx(seed, op.result.shape).cast(op.result.dtype)

    def _forward_of(self, g: FileBuilder, site: Site, terms: dict[Value, Term]) -> None:
        run = self._runs[site]
        operands = _with_indices_checked(g, site, [terms[value] for value in site.operands], run.authors)
        made = splice(g, run.halves.forward, dict(zip(run.flow.inputs, operands, strict=True)), run.authors)
        changed = [site.result, *(site.operands[at] for at in run.flow.joint.updated)]
        for value, name in zip(changed, run.halves.forward.outputs, strict=False):
            terms[value] = made[name].reshape(*value.shape)
        run.stash = {name: made[name] for name in run.halves.stash}

    def backward(self, g: FileBuilder, loss: Value, computed: Term) -> dict[Value, Term]:
        """The gradient of each trainable input that the loss depends on."""
        # Were it a constant, ORT would fuse `1 / n * x`, and lose axes in doing so.
        gradients = {loss: (g.zero_from(computed) + 1).reshape(*loss.shape).cast(loss.dtype)}
        for site, run in reversed(self._runs.items()):
            seed = gradients.pop(site.result, None)
            if seed is None or not run.flow.joint.receivers:
                continue
            graph = run.halves.backward
            g.write_as(run.authors[-1], graph.nodes[0].place)
            now = g.zero_from(seed)
            late = {name: g.after(now, run.stash[name]) for name in _read_without_seed(graph) if name in run.stash}
            made = splice(g, graph, run.stash | late | {SEED: seed.reshape(*graph.types[SEED].shape)}, run.authors)
            for at, name in zip(run.flow.joint.receivers, graph.outputs, strict=True):
                value = site.operands[at]
                share = made[name].reshape(*value.shape)
                if value in gradients:
                    wide = computed_in(value.dtype)
                    share = (gradients[value].cast(wide) + share.cast(wide)).cast(value.dtype)
                gradients[value] = share
        return gradients


def _read_without_seed(backward: Graph) -> list[str]:
    """What the nodes that repeat forward work start from.

    These values are made to wait for the gradient. Otherwise a runtime's optimizer would merge each repeated node with
    its original, or run it early, and so keep what recompute is there to drop.
    """
    seeded, repeated = {SEED}, list[str]()
    for node in backward.nodes:
        if seeded.intersection(node.inputs):
            seeded.update(node.outputs)
        elif node.op not in RESHAPES:
            repeated += node.outputs
    return list(dict.fromkeys(name for node in ancestors(backward.nodes, repeated) for name in node.inputs))


@dataclass(frozen=True, slots=True)
class _Described:
    """A slot, as the rules for index ranges want to see it."""

    index: int
    shape: tuple
    dtype: torch.dtype


def _with_indices_checked(g: FileBuilder, site: Site, operands: list[Term], authors: list[Author]) -> list[Term]:
    """ORT takes a negative index, and may read beyond a tensor, where PyTorch raises."""
    slots = [_Described(at, meta.shape, meta.dtype) for at, meta in enumerate(site.fragment.metas)]
    for call, author in zip(site.fragment.calls, authors, strict=True):
        for each in index_ranges(call.target, substitute(call.args, Slot, lambda slot: slots[slot.index])):
            g.write_as(author)
            given = operands[each.index.index]
            index = given.cast(torch.int64)
            holds = (index >= each.low) & (index < each.high)
            holds = holds if each.ignored is None else holds | index.equals(each.ignored)
            bounds = f" {each.low} to {each.high - 1}" if isinstance(each.high, int) else ""
            complaint = f"an index or label in {author.module or 'the step'} is out of the range{bounds}"
            operands[each.index.index] = g.after(g.insist(holds, complaint), given)
    return operands
