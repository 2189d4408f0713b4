"""From one traced call to the graph of a file: an inference model, a loss with its gradients, or a training step."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from ortlab._base.nested import leaves
from ortlab._engine.origins import Scope
from ortlab._engine.partition.ops import Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.spec import RecomputeSpec
from ortlab._ir.builder import Term
from ortlab._ir.dims import Bindings, Dim, Shape
from ortlab._ir.precision import HALF, computed_in

from .file_builder import Author, FileBuilder
from .optimizers import Updates, total_norm
from .passes import Passes
from .planning import plan_agenda
from .pure_reading import read_pure

LOSS, SEED_KEY, NEXT, GRADIENT = "loss", "seed", "next.", "grad."
GRAD_NORM = "grad_norm"


@dataclass(frozen=True)
class WholeCall:
    """A call that was traced as one graph. Positions count through the graph's inputs, and then through its outputs."""

    graph: torch.fx.GraphModule
    scope: Scope
    operands: Sequence[Any]  # the graph's real inputs
    batch: Mapping[str, int]
    state: Mapping[str, int]  # the model's tensors that the graph reads; tied weights share a position
    results: Mapping[str, int]
    replaced: Mapping[str, int]  # buffers that the call assigns another tensor to


@dataclass(frozen=True)
class FileGraph:
    """A finished graph, with the names that the file gives to its edges."""

    builder: FileBuilder
    inputs: dict[str, Term]
    stored: dict[str, tuple[Term, torch.Tensor]]  # inputs of the graph whose values go into the file
    outputs: dict[str, Term]


class Assembly:
    """The regions of a whole call. Each draft of an export makes one, calls `derive` once, and then `write`."""

    def __init__(self, call: WholeCall) -> None:
        self.call = call
        self._trace, overwritten = read_pure(call.graph, call.operands)
        values: list[Any] = [*self._trace.inputs, *self._trace.outputs]
        self._results = {name: values[at] for name, at in call.results.items()}
        # What each tensor of the model holds once the call has ended.
        self._final = {key: overwritten.get(values[at], values[at]) for key, at in call.state.items()}
        self._final |= {key: values[at] for key, at in call.replaced.items()}
        self._agenda = plan_agenda(self._trace, leaves([self._results, self._final], Value))
        written = {storage for op in self._trace.ops for storage in op.writes}
        # The positions of the inputs that the call writes to.
        self._written = {at for at, each in enumerate(self._trace.inputs) if written.intersection(each.storages)}
        self._written |= {values.index(each) for each in overwritten}
        self.shapes: dict[str, Shape] = {name: values[at].shape for name, at in call.batch.items()}
        self.draws_numbers = any(each in self._agenda.draws for each in self._agenda.in_order)

    @property
    def changed_keys(self) -> list[str]:
        """The model's tensors that the call itself changes, such as running statistics."""
        return [key for key in self._final if key in self.call.replaced or self.call.state[key] in self._written]

    @property
    def constants(self) -> list[int]:
        """The positions of the tensors that are read, and are neither the batch nor the model's state."""
        named = {*self.call.batch.values(), *self.call.state.values()}
        read = {value for each in self._agenda.in_order for value in each.operands}.union(self._results.values())
        return [at for at, value in enumerate(self._trace.inputs) if value in read and at not in named]

    @property
    def dims(self) -> set[Dim]:
        """The length of every axis that is computed."""
        sites = (each for each in self._agenda.in_order if isinstance(each, Site))
        return {dim for site in sites for meta in site.fragment.metas for dim in meta.shape}

    @property
    def has_half(self) -> bool:
        """Whether anything is computed in half precision, as under autocast."""
        sites = (each for each in self._agenda.in_order if isinstance(each, Site))
        return any(meta.dtype in HALF for site in sites for meta in site.fragment.metas)

    @property
    def writes_elsewhere(self) -> bool:
        """Whether the call changes a tensor that is neither in the batch nor the model's."""
        return not self._written <= {*self.call.batch.values(), *self.call.state.values()}

    def derive(self, trainable: Sequence[str], example: Bindings, recompute: RecomputeSpec) -> None:
        """Builds the regions' graphs. `trained` is then those of the `trainable` keys that get a gradient."""
        self._trainable = {key: self._trace.inputs[self.call.state[key]] for key in trainable if key in self.call.state}
        self.passes = Passes(self._agenda, self._trainable.values(), self.call.scope, example, recompute)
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
        """A step takes `state` as inputs, and an inference model stores it. Each condition comes with its complaint."""
        g, call, values = FileBuilder(), self.call, self._trace.inputs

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
            g.write_as(Author("seed"))
            changed[SEED_KEY] = state[SEED_KEY] + 1
        by_value = self.passes.backward(g, self._results[LOSS], terms[self._results[LOSS]])
        gradients = {key: by_value[self._trainable[key]] for key in self.trained}
        # Tied weights count once, under their first key, and the other keys repeat its update.
        first = {self._trainable[key]: key for key in reversed(self.trained)}
        # ORT works back from the last node of a file. So the gradient that is ready first is used last, and its
        # layer's activations are freed before the next layer's gradient is made.
        position = {node.outputs[0]: at for at, node in enumerate(g.graph.nodes)}
        keys = sorted(first.values(), key=lambda key: position.get(gradients[key].name, 0))[::-1]
        g.write_as(Author("optimizer"))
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
    zeros = [g.insist(g.value_of(formula), complaint) for formula, complaint in conditions.items()]
    for name, axis, dim, size in axes:
        if symbols.get(dim) is not size:
            zeros.append(g.insist(size.equals(g.sizes([dim])), f"axis {axis} of {name} does not fit the other inputs"))
    if not zeros:
        return batch
    zero = functools.reduce(operator.add, zeros)
    g.bind({symbol: size + zero for symbol, size in symbols.items()})
    return {name: g.after(zero, term) for name, term in batch.items()}
