"""From one traced call to the graph of a file: an inference model, a loss with its gradients, or a training step."""

import functools
import math
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from ortlab._base.nested import leaves
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.gradient.joint import SEED, derive
from ortlab._engine.lower.lowering import index_checks
from ortlab._engine.lower.table import Unsupported
from ortlab._engine.origins import Origin, Scope
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.providers.file import FILE
from ortlab._engine.recompute.region_solver import RegionSolver
from ortlab._engine.recompute.spec import RecomputeSpec
from ortlab._engine.recompute.stash import Dataflow, Halves
from ortlab._engine.recompute.uses import NOTHING, Use
from ortlab._ir.builder import Term
from ortlab._ir.dims import Bindings, Shape
from ortlab._ir.graph import RESHAPES, Graph, ancestors
from ortlab._ir.precision import HALF, computed_in
from ortlab._ir.regime import Regime

from .builder import FileBuilder, FileGraph, NodeSource, splice
from .files import GRAD_NORM, GRADIENT, LOSS, NEXT, SEED_KEY
from .functionalize import NotExportable, functionalize, plan_regions
from .optimizers import Updates, total_norm
from .randomness import Draw
from .tracing import WholeCall


class Assembly:
    """The regions of a whole call. Each draft of an export makes one, calls `derive` once, and then `write`."""

    def __init__(self, call: WholeCall) -> None:
        self.call = call
        self._trace, overwritten = functionalize(call.graph, call.operands)
        values: list[Any] = [*self._trace.inputs, *self._trace.outputs]
        self._results = {name: values[at] for name, at in call.results.items()}
        # What each tensor of the model holds once the call has ended.
        self._final = {key: overwritten.get(values[at], values[at]) for key, at in call.state.items()}
        self._final |= {key: values[at] for key, at in call.replaced.items()}
        self._steps = plan_regions(self._trace, leaves([self._results, self._final], Value))
        written = {storage for op in self._trace.ops for storage in op.writes}
        # The positions of the inputs that the call writes to.
        self._written = {at for at, each in enumerate(self._trace.inputs) if written.intersection(each.storages)}
        self._written |= {values.index(each) for each in overwritten}
        self.shapes: dict[str, Shape] = {name: values[at].shape for name, at in call.batch.items()}
        self.draws_numbers = any(isinstance(each, Op) and isinstance(each.target, Draw) for each in self._steps)
        metas = [meta for each in self._steps if isinstance(each, Site) for meta in each.fragment.metas]
        self.dims = {dim for meta in metas for dim in meta.shape}  # the length of every axis that is computed
        self.has_half = any(meta.dtype in HALF for meta in metas)  # as under autocast

    @property
    def changed_keys(self) -> list[str]:
        """The model's tensors that the call itself changes, such as running statistics."""
        return [key for key in self._final if key in self.call.replaced or self.call.state[key] in self._written]

    @property
    def constants(self) -> list[int]:
        """The positions of the tensors that are read, and are neither the batch nor the model's state."""
        named = {*self.call.batch.values(), *self.call.state.values()}
        read = {value for each in self._steps for value in each.operands}.union(self._results.values())
        return [at for at, value in enumerate(self._trace.inputs) if value in read and at not in named]

    @property
    def writes_elsewhere(self) -> bool:
        """Whether the call changes a tensor that is neither in the batch nor the model's."""
        return not self._written <= {*self.call.batch.values(), *self.call.state.values()}

    def derive(self, trainable: Sequence[str], example: Bindings, recompute: RecomputeSpec) -> None:
        """Builds the regions' graphs. `trained` is then those of the `trainable` keys that get a gradient."""
        self._trainable = {key: self._trace.inputs[self.call.state[key]] for key in trainable if key in self.call.state}
        self.passes = Passes(self._steps, self._trainable.values(), self.call.scope, example, recompute)
        reached = self.passes.reached_from(self._results[LOSS]) if trainable else set()
        self.trained = [key for key, value in self._trainable.items() if value in reached]

    def write(
        self,
        state: Mapping[str, torch.Tensor],
        conditions: Mapping[sympy.Basic, str],
        updates: Updates | None,
        is_step: bool,
        gives_norm: bool,
    ) -> FileGraph:
        """A step takes `state` as inputs, and an inference model stores it. Each condition comes with its message."""
        g = FileBuilder()
        call, values = self.call, self._trace.inputs

        def given(dtype: torch.dtype, shape: Sequence[Any]) -> Term:
            return g.input(f"input_{len(g.graph.inputs)}", dtype, tuple(shape))

        batch = {name: given(values[at].dtype, values[at].shape) for name, at in call.batch.items()}
        held = {key: given(tensor.dtype, tensor.shape) for key, tensor in state.items()}
        stored = {f"constant.{at}": call.operands[at].to(computed_in(values[at].dtype)) for at in self.constants}
        held |= {name: given(tensor.dtype, tensor.shape) for name, tensor in stored.items()}
        terms = {values[at]: held[key] for key, at in reversed(list(call.state.items()))}  # a tied weight's first key
        terms |= {values[at]: held[f"constant.{at}"].cast(values[at].dtype) for at in self.constants}
        terms |= {values[call.batch[name]]: term for name, term in _checked(g, batch, conditions).items()}

        self.passes.forward(g, terms, held.get(SEED_KEY) if is_step else None)
        outputs = {name: terms[value].cast(computed_in(value.dtype)) for name, value in self._results.items()}
        if is_step:
            loss = outputs.pop(LOSS).reshape()
            rest, norm = self._rest_of_step(g, terms, held, updates)
            outputs = {LOSS: loss} | rest | ({GRAD_NORM: norm} if gives_norm else {}) | outputs
        else:
            stored |= state
        inputs = batch | {key: term for key, term in held.items() if key not in stored}
        return FileGraph(g, inputs, {name: (held[name], tensor) for name, tensor in stored.items()}, outputs)

    def _rest_of_step(
        self, g: FileBuilder, terms: dict[Value, Term], state: dict[str, Term], updates: Updates | None
    ) -> tuple[dict[str, Term], Term]:
        """The outputs after the loss, by backward and the optimizer if there is one, and the gradients' norm."""
        changed = {key: terms[self._final[key]].cast(state[key].dtype) for key in self.changed_keys}
        if self.draws_numbers:
            g.write_as(NodeSource("seed"))
            changed[SEED_KEY] = state[SEED_KEY] + 1
        by_value = self.passes.backward(g, self._results[LOSS], terms[self._results[LOSS]])
        gradients = {key: by_value[self._trainable[key]] for key in self.trained}
        # Tied weights count once, under their first key, and the other keys repeat its update.
        first = {self._trainable[key]: key for key in reversed(self.trained)}
        # ORT works back from the last node of a file. So the gradient that is ready first is used last, and its
        # layer's activations are freed before the next layer's gradient is made.
        position = {node.outputs[0]: at for at, node in enumerate(g.graph.nodes)}
        keys = sorted(first.values(), key=lambda key: position.get(gradients[key].name, 0))[::-1]
        g.write_as(NodeSource("optimizer"))
        norm = total_norm([gradients[key] for key in keys])
        if updates:
            changed |= updates.write(g, state, {key: gradients[key] for key in keys}, norm)
            changed |= {key: changed[first[self._trainable[key]]] for key in self.trained}
        outputs = {} if updates else {GRADIENT + key: term for key, term in gradients.items()}
        return outputs | {NEXT + key: changed[key] for key in state if key in changed}, norm


def _checked(g: FileBuilder, batch: dict[str, Term], conditions: Mapping[sympy.Basic, str]) -> dict[str, Term]:
    """Reads the sizes off the batch. Nothing else runs until they are found to meet every condition."""
    axes = [
        (name, axis, dim, g.size_of(term, axis))
        for name, term in batch.items()
        for axis, dim in enumerate(term.shape)
        if not isinstance(dim, int)
    ]
    symbols = {dim: size for _, _, dim, size in reversed(axes) if dim.is_Symbol}  # from the first axis of each
    g.bind(symbols)
    zeros = [g.assert_true(g.value_of(formula), message) for formula, message in conditions.items()]
    for name, axis, dim, size in axes:
        if symbols.get(dim) is not size:
            zeros.append(
                g.assert_true(size.equals(g.sizes([dim])), f"axis {axis} of {name} does not fit the other inputs")
            )
    if not zeros:
        return batch
    zero = functools.reduce(operator.add, zeros)
    g.bind({symbol: size + zero for symbol, size in symbols.items()})
    return {name: g.after(zero, term) for name, term in batch.items()}


@dataclass(slots=True)
class _SplicedRegion:
    """One region in the file. Its forward pass leaves the stash here for its backward pass."""

    halves: Halves
    flow: Dataflow
    sources: list[NodeSource]
    stash: dict[str, Term] = field(default_factory=dict)


class Passes:
    """Writes the forward pass of every region into a file's graph, and then their backward passes in reverse.

    Where a rule has several forms, and where recompute has a choice, the example's sizes decide.
    """

    def __init__(
        self,
        steps: list[Site | Op],
        trainable: Collection[Value],
        scope: Scope,
        example: Bindings,
        recompute: RecomputeSpec,
    ) -> None:
        self._steps = steps
        self._scope = scope
        self._example = example
        self.regime = Regime(FILE, example, is_strict=True)
        flows = self._derive(set(trainable))
        uses = {site: self._use(site, flow) for site, flow in flows.items() if flow.joint.receivers}
        solver = RegionSolver(list(uses.values()))
        selection = solver.choose(recompute)
        self.recompute_problem = solver.problem(recompute, selection)
        cuts: dict[Hashable, Halves] = {}
        self._regions: dict[Site, _SplicedRegion] = {}
        for site, flow in flows.items():
            rebuilt = selection.get(uses[site], NOTHING) if site in uses else NOTHING
            if (flow, rebuilt) not in cuts:
                cuts[flow, rebuilt] = flow.cut(rebuilt)
            self._regions[site] = _SplicedRegion(cuts[flow, rebuilt], flow, list(map(self._source_of, site.origins)))

    def _derive(self, with_gradient: set[Value]) -> dict[Site, Dataflow]:
        """PyTorch's formulas are the source of gradients on every runtime, so that each writes the same file."""
        derived: dict[Hashable, Dataflow] = {}
        flows = {}
        for site in self._steps:
            if isinstance(site, Site):
                wanted = tuple(at for at, value in enumerate(site.operands) if value in with_gradient)
                if (key := (site.fragment.key, wanted)) not in derived:
                    try:
                        derived[key] = Dataflow(derive(site.fragment, wanted, "torch", self.regime))
                    except Unsupported as reason:
                        raise NotExportable("a region", site.origins[-1], str(reason)) from None
                flows[site] = derived[key]
                if flows[site].joint.receivers:
                    with_gradient.add(site.result)
        return flows

    def _source_of(self, origin: Origin) -> NodeSource:
        return NodeSource(self._scope.module_of(origin), origin.source)

    def _use(self, site: Site, flow: Dataflow) -> Use:
        sizes = tuple(int(self._example[symbol]) for symbol in site.fragment.symbols)
        use = Use.of(site, self._scope, sizes, flow)
        values = dict(zip(flow.inputs, site.operands, strict=True))
        values[flow.result] = site.result
        activations = (name for name in values if name not in use.weights)
        use.buffers = {name: (values[name].storages, use.costs.nbytes(name)) for name in activations}
        return use

    def reached_from(self, loss: Value) -> set[Value]:
        """The values that the loss's gradient arrives at."""
        reached = {loss}
        for site, region in reversed(self._regions.items()):
            if site.result in reached:
                reached.update(site.operands[at] for at in region.flow.joint.receivers)
        return reached

    def forward(self, g: FileBuilder, terms: dict[Value, Term], seed: Term | None) -> None:
        """Adds each result to `terms`. Running statistics get their new values there."""
        for each in self._steps:
            try:
                if isinstance(each, Site):
                    self._forward_of(g, each, terms)
                else:
                    terms[each.result] = self._number_or_draw(g, each, seed)
            except Unsupported as reason:
                origin = each.origins[-1] if isinstance(each, Site) else each.origin
                raise NotExportable("a size", origin, str(reason), may_be_sizes=True) from None

    def _number_or_draw(self, g: FileBuilder, op: Op, seed: Term | None) -> Term:
        g.write_as(self._source_of(op.origin))
        if not isinstance(op.target, Draw):
            return g.value_of(op.args[0]).cast(op.result.dtype).reshape()
        if seed is None:
            raise NotExportable(op.name, op.origin, "it draws random numbers in eval mode")
        return op.target.in_onnx(seed, op.result.shape).cast(op.result.dtype)

    def _forward_of(self, g: FileBuilder, site: Site, terms: dict[Value, Term]) -> None:
        region = self._regions[site]
        operands = _with_indices_checked(g, site, [terms[value] for value in site.operands], region.sources)
        made = splice(g, region.halves.forward, dict(zip(region.flow.inputs, operands, strict=True)), region.sources)
        changed = [site.result, *(site.operands[at] for at in region.flow.joint.updated)]
        for value, name in zip(changed, region.halves.forward.outputs, strict=False):
            terms[value] = made[name].reshape(*value.shape)
        for name in region.halves.forward.outputs[len(changed) : len(region.flow.joint.forward_outputs)]:
            at = region.flow.producer[name].place.call if name in region.flow.producer else -1
            zero = _assert_finite(g, made[name], operator_name(site.fragment.calls[at].target), region.sources[at])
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
            g.write_as(region.sources[-1], graph.nodes[0].place)
            arrival = g.zero_from(gradient)
            waiting = [name for name in _sources_of_repeated_work(graph) if name in region.stash]
            inputs = region.stash | {name: g.after(arrival, region.stash[name]) for name in waiting}
            made = splice(g, graph, inputs | {SEED: gradient.reshape(*graph.types[SEED].shape)}, region.sources)
            for at, name in zip(region.flow.joint.receivers, graph.outputs, strict=True):
                value = site.operands[at]
                share = made[name].reshape(*value.shape)
                if value in gradients:
                    wide = computed_in(value.dtype)
                    share = (gradients[value].cast(wide) + share.cast(wide)).cast(value.dtype)
                gradients[value] = share
        return gradients


def _assert_finite(g: FileBuilder, checked: Term, operator: str, source: NodeSource) -> Term:
    """Where a wrapped model would leave a call to PyTorch, since ORT's result could differ, a file fails."""
    g.write_as(source)
    what = "a value outside 0 to 1" if operator == "binary_cross_entropy" else "a NaN or an infinity"
    return g.assert_true(checked.apply("Abs") < math.inf, f"{what} reaches {operator} in {source.module or 'the step'}")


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


def _with_indices_checked(g: FileBuilder, site: Site, operands: list[Term], sources: list[NodeSource]) -> list[Term]:
    """ORT takes a negative index, and may read beyond a tensor, where PyTorch raises."""
    for at, each in index_checks(site.fragment):
        g.write_as(sources[at])
        given = operands[each.index.slot]
        index = given.cast(torch.int64)
        holds = (index >= each.low) & (index < each.high)
        holds = holds if each.ignored is None else holds | index.equals(each.ignored)
        bounds = f" {each.low} to {each.high - 1}" if isinstance(each.high, int) else ""
        message = f"an index or label in {sources[at].module or 'the step'} is out of the range{bounds}"
        operands[each.index.slot] = g.after(g.assert_true(holds, message), given)
    return operands
