"""From one traced call to the graph of a file: an inference model, a loss with its gradients, or a training step."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Mapping

import sympy
import torch
from torch import Tensor, nn

from ortlab._base.errors import OrtlabError
from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import modules
from ortlab._engine.gradient.joint import SEED, Joint
from ortlab._engine.lower.lowering import index_checks
from ortlab._engine.lower.table import Unsupported
from ortlab._engine.origins import Origin
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.providers.file import FILE
from ortlab._engine.recompute.region_solver import RegionSolver
from ortlab._engine.recompute.spec import RecomputeSpec
from ortlab._engine.recompute.stash import Dataflow
from ortlab._engine.recompute.uses import NOTHING, Use
from ortlab._ir.builder import Term
from ortlab._ir.dims import Bindings
from ortlab._ir.graph import RESHAPES, Graph, ancestors, dependents
from ortlab._ir.precision import INPUT_TYPES, computed_in, dtype_name
from ortlab._ir.regime import Regime

from .builder import FileBuilder, NodeSource, splice
from .example import Job, tensors_of
from .files import GRAD_NORM, GRADIENT, LOSS, NEXT, SEED_KEY
from .functionalize import PureCall
from .optimizers import Updates, total_norm
from .randomness import Draw
from .tracing import unless_own


class Assembly:
    """What a file takes and gives. Making it derives the regions' gradients, or refuses; `write` joins them."""

    def __init__(self, job: Job, call: PureCall, example: Bindings) -> None:
        self.job = job
        self.call = call
        weights = tensors_of(job.model)
        groups = job.optimizer.param_groups if job.optimizer else [{"params": weights.values()}]
        listed = {id(each) for group in groups for each in group["params"] if each.requires_grad}
        if any(id(each) in listed for each in call.constants.values()):
            raise OrtlabError("the optimizer trains a tensor that is no weight of the model; move it into the model")
        if call.writes_elsewhere:
            raise OrtlabError("the call changes a tensor that is not the model's; keep it there with register_buffer")
        if not job.is_step and (key := next(iter(call.final), None)):
            raise OrtlabError(f"an inference model cannot change {key}; do that only `if self.training`")
        self.outside_constants = _outside_constants(job, call)
        trainable = {key: call.state[key] for key in call.state if job.is_step and id(weights.get(key)) in listed}
        self.passes = Passes(call, set(trainable.values()), example, job.recompute)
        reached = self.passes.reached_from(call.results[LOSS]) if trainable else set()
        self._first_keys = {value: key for key, value in reversed(call.state.items())}
        # Each key that gets a gradient, with the first key of that weight, under which tied weights count once.
        self.trained = {key: self._first_keys[value] for key, value in trainable.items() if value in reached}
        if job.is_step and not self.trained:
            whose = "weight of the optimizer" if job.optimizer else "weight"
            raise OrtlabError(f"there is nothing to train: the loss depends on no {whose} that requires a gradient")
        for key in self.trained:
            if modules.has_gradient_hooks(weights[key]):
                raise OrtlabError(f"cannot export the gradient hook of {key}; remove it for the export")
            if key in call.final:
                raise OrtlabError(f"cannot export a call that changes {key}, which is also trained")
        distinct = {key: weights[key] for key in self.trained.values()}
        self.updates = Updates(job.optimizer, distinct) if job.optimizer else None
        self._seed = torch.randint(2**31 - 1, (1,))

    def state(self) -> dict[str, Tensor]:
        """What a step takes beside the batch, or what an inference model stores."""
        self.job.rewind()
        keys = {*self.call.state, *self.call.final}
        tensors = tensors_of(self.job.model)
        more = self.updates.state() if self.updates else {}
        if self.job.is_step:  # and all that it does not use, but for dtypes that a browser lacks, such as float64
            listed = self.job.model.state_dict(keep_vars=True)
            keys.update(key for key, each in tensors.items() if key in listed and each.dtype in INPUT_TYPES)
            more[SEED_KEY] = self._seed
        state = {key: each for key, each in tensors.items() if key in keys}
        for key, each in state.items():
            if each.dtype not in INPUT_TYPES:
                dtype = dtype_name(each.dtype)
                raise OrtlabError(f"cannot export {key}, which is {dtype}; convert it to float32 or int64")
        for name, count in Counter([*self.call.batch, *state, *more]).items():
            if count > 1:
                cure = "rename the argument or the model's tensor"
                raise OrtlabError(f"two inputs of the file would be called {name!r}; {cure}")
        return state | more

    def write(self, conditions: Mapping[sympy.Basic, str]) -> FileBuilder:
        """A step takes its state as inputs, and an inference model stores it. Each condition comes with its message."""
        g = FileBuilder()
        call = self.call
        state = self.state()
        batch = {name: g.input(name, value.dtype, value.shape) for name, value in call.batch.items()}
        held = {key: g.input(key, tensor.dtype, tensor.shape) for key, tensor in state.items()}
        terms = {value: held[key] for value, key in self._first_keys.items()}
        for at, (value, tensor) in enumerate(call.constants.items()):
            name = f"/constant.{at}"  # no argument or key begins with a slash
            g.stored[name] = tensor.to(computed_in(value.dtype))
            terms[value] = g.input(name, g.stored[name].dtype, tensor.shape).cast(value.dtype)
        terms |= {call.batch[name]: term for name, term in _checked(g, batch, conditions).items()}

        self.passes.forward(g, terms, held[SEED_KEY] if self.job.is_step else None)
        results = {name: terms[value].cast(computed_in(value.dtype)) for name, value in call.results.items()}
        if self.job.is_step:
            g.outputs = {LOSS: results.pop(LOSS).reshape()} | self._rest_of_step(g, terms, held)
        else:
            g.stored |= state
        g.outputs |= results
        if twice := g.outputs.keys() & g.inputs:
            raise OrtlabError(f"an input and an output would both be called {twice.pop()!r}; rename one of them")
        return g

    def _rest_of_step(self, g: FileBuilder, terms: dict[Value, Term], state: dict[str, Term]) -> dict[str, Term]:
        """The outputs after the loss, by backward and the optimizer if there is one."""
        call = self.call
        changed = {key: terms[value].cast(state[key].dtype) for key, value in call.final.items()}
        if any(isinstance(each, Op) and isinstance(each.target, Draw) for each in call.steps):
            g.write_as(NodeSource("seed"))
            changed[SEED_KEY] = state[SEED_KEY] + 1
        by_value = self.passes.backward(g, call.results[LOSS], terms[call.results[LOSS]])
        gradients = {key: by_value[call.state[key]] for key in self.trained}
        # ORT works back from the last node of a file. So the gradient that is ready first is used last, and its
        # layer's activations are freed before the next layer's gradient is made.
        position = {node.outputs[0]: at for at, node in enumerate(g.graph.nodes)}
        keys = sorted(self.trained.values(), key=lambda key: position.get(gradients[key].name, 0), reverse=True)
        in_order = {key: gradients[key] for key in keys}  # a tied weight counts once
        g.write_as(NodeSource("optimizer"))
        norm = total_norm(list(in_order.values()))
        if self.updates:
            changed |= self.updates.write(g, state, in_order, norm)
            changed |= {key: changed[first] for key, first in self.trained.items()}
        outputs = {} if self.updates else {GRADIENT + key: term for key, term in gradients.items()}
        outputs |= {NEXT + key: changed[key] for key in state if key in changed}
        return outputs | ({GRAD_NORM: norm} if self.job.gives_norm else {})


def _outside_constants(job: Job, call: PureCall) -> list[Tensor]:
    """Tensors that the file stores and the model does not hold. Refuses one that looks like a part of the batch."""
    held = set(map(id, tensors_in([vars(each) for each in nn.Module.modules(job.model)], enters_objects=True)))
    constants = [each for each in call.constants.values() if id(each) not in held]
    batch = next((value.shape[0] for value in call.batch.values() if value.shape), None)
    for each in constants:  # one that is as long as the batch has fixed the batch's size, or it would be symbolic
        if job.is_step and each.shape[:1] == (batch,):
            raise OrtlabError(
                f"the step reads a tensor of shape {list(each.shape)} from outside its arguments, so every batch would "
                "meet the same one. Pass it in the call, and name it in the loss: kwargs={'target': y}, "
                "loss=lambda output, target: ..."
            )
    return constants


def _checked(g: FileBuilder, batch: dict[str, Term], conditions: Mapping[sympy.Basic, str]) -> dict[str, Term]:
    """Reads the sizes off the batch. Nothing else runs until they are found to meet every condition."""
    axes = []
    for name, term in batch.items():
        for axis, dim in enumerate(term.shape):
            if not isinstance(dim, int):
                size = term.apply("Shape", start=axis, end=axis + 1, dtype=torch.int64, shape=(1,))
                axes.append((name, axis, dim, size))
    symbols = {dim: size for _, _, dim, size in reversed(axes) if dim.is_Symbol}  # from the first axis of each
    g.bind(symbols)
    zeros = [g.assert_true(g.value_of(formula), message) for formula, message in conditions.items()]
    for name, axis, dim, size in axes:
        if symbols.get(dim) is not size:
            fits = size.equals(g.sizes([dim]))
            zeros.append(g.assert_true(fits, f"axis {axis} of {name} does not fit the other inputs"))
    if not zeros:
        return batch
    zero = functools.reduce(operator.add, zeros)
    g.bind({symbol: size + zero for symbol, size in symbols.items()})
    return {name: g.after(zero, term) for name, term in batch.items()}


class Passes:
    """Writes the forward pass of every region into a file's graph, and then their backward passes in reverse.

    Where a rule has several forms, and where recompute has a choice, the example's sizes decide.
    """

    def __init__(self, call: PureCall, trainable: set[Value], example: Bindings, recompute: RecomputeSpec) -> None:
        self._call = call
        self.regime = Regime(FILE, example, is_strict=True)
        self._flows = self._derive(trainable)
        uses = {site: self._use(site, flow, example) for site, flow in self._flows.items() if flow.joint.receivers}
        solver = RegionSolver(list(uses.values()))
        selection = solver.choose(recompute)
        self.recompute_problem = solver.problem(recompute, selection)
        rebuilt = {site: selection[use] for site, use in uses.items() if use in selection}
        cut = functools.cache(Dataflow.cut)
        self._halves = {site: cut(flow, rebuilt.get(site, NOTHING)) for site, flow in self._flows.items()}
        self._stashes: dict[Site, dict[str, Term]] = {}  # what each forward pass has left for its backward pass

    def _derive(self, with_gradient: set[Value]) -> dict[Site, Dataflow]:
        """PyTorch's formulas are the source of gradients on every runtime, so that each writes the same file."""
        derived: dict[Hashable, Dataflow] = {}
        flows = {}
        for site in (each for each in self._call.steps if isinstance(each, Site)):
            wanted = tuple(at for at, value in enumerate(site.operands) if value in with_gradient)
            if (key := (site.fragment.key, wanted)) not in derived:
                try:
                    derived[key] = Dataflow(Joint(site.fragment, wanted, "torch", self.regime))
                except Unsupported as reason:
                    raise self._call.traced.refusal("a region", site.origins[-1], reason) from None
            flows[site] = derived[key]
            if flows[site].joint.receivers:
                with_gradient.add(site.result)
        return flows

    def _source_of(self, origin: Origin) -> NodeSource:
        return NodeSource(self._call.traced.scope.module_of(origin), unless_own(origin.source))

    def _use(self, site: Site, flow: Dataflow, example: Bindings) -> Use:
        sizes = tuple(int(example[symbol]) for symbol in site.fragment.symbols)
        use = Use.of(site, self._call.traced.scope, sizes, flow)
        values = dict(zip(flow.inputs, site.operands, strict=True))
        values[flow.result] = site.result
        activations = (name for name in values if name not in use.weights)
        use.buffers = {name: (values[name].storages, use.costs.nbytes(name)) for name in activations}
        return use

    def reached_from(self, loss: Value) -> set[Value]:
        """The values that the loss's gradient arrives at."""
        reached = {loss}
        for site, flow in reversed(self._flows.items()):
            if site.result in reached:
                reached.update(site.operands[at] for at in flow.joint.receivers)
        return reached

    def forward(self, g: FileBuilder, terms: dict[Value, Term], seed: Term | None) -> None:
        """Adds each result to `terms`. Running statistics get their new values there."""
        for each in self._call.steps:
            origin = each.origins[-1] if isinstance(each, Site) else each.origin
            g.write_as(self._source_of(origin))
            try:
                if isinstance(each, Site):
                    self._forward_of(g, each, terms)
                elif not isinstance(each.target, Draw):
                    terms[each.result] = g.value_of(each.args[0]).cast(each.result.dtype).reshape()
                elif seed is None:
                    raise self._call.traced.refusal(each.name, origin, "it draws random numbers in eval mode")
                else:
                    terms[each.result] = each.target.in_onnx(seed, each.result.shape).cast(each.result.dtype)
            except Unsupported as reason:
                raise self._call.traced.refusal("a size", origin, reason, may_be_sizes=True) from None

    def _forward_of(self, g: FileBuilder, site: Site, terms: dict[Value, Term]) -> None:
        flow = self._flows[site]
        graph = self._halves[site].forward
        sources = list(map(self._source_of, site.origins))
        operands = _with_indices_checked(g, site, [terms[value] for value in site.operands], sources)
        made = splice(g, graph, dict(zip(flow.inputs, operands, strict=True)), sources)
        changed = [site.result, *(site.operands[at] for at in flow.joint.updated)]
        for value, name in zip(changed, graph.outputs, strict=False):
            terms[value] = made[name].reshape(*value.shape)
        # Where a wrapped model would leave a call to PyTorch, since ORT's result could differ, a file fails.
        for name in graph.outputs[len(changed) : len(flow.joint.forward_outputs)]:
            at = flow.producer[name].place.call if name in flow.producer else -1
            g.write_as(sources[at])
            op = site.fragment.calls[at].name
            what = "a value outside 0 to 1" if op == "binary_cross_entropy" else "a NaN or an infinity"
            message = f"{what} reaches {op} in {sources[at].module or 'the step'}"
            terms[site.result] = g.after(g.assert_true(made[name].apply("Abs") < math.inf, message), terms[site.result])
        self._stashes[site] = {name: made[name] for name in self._halves[site].stash}

    def backward(self, g: FileBuilder, loss: Value, computed: Term) -> dict[Value, Term]:
        """The gradient of each trainable input that the loss depends on."""
        # The loss's own gradient is 1. Were that a constant, ORT would fuse `1 / n * x`, and lose axes in doing so.
        gradients = {loss: (g.zero_from(computed) + 1).reshape(*loss.shape).cast(loss.dtype)}
        for site, flow in reversed(self._flows.items()):
            gradient = gradients.pop(site.result, None)
            if gradient is None or not flow.joint.receivers:
                continue
            graph = self._halves[site].backward
            sources = list(map(self._source_of, site.origins))
            g.write_as(sources[-1], graph.nodes[0].place)
            arrival = g.zero_from(gradient)
            stash = self._stashes[site]
            stash |= {name: g.after(arrival, stash[name]) for name in _sources_of_repeated_work(graph) if name in stash}
            made = splice(g, graph, stash | {SEED: gradient.reshape(*graph.types[SEED].shape)}, sources)
            for at, name in zip(flow.joint.receivers, graph.outputs, strict=True):
                value = site.operands[at]
                share = made[name].reshape(*value.shape)
                if value in gradients:
                    wide = computed_in(value.dtype)
                    share = (gradients[value].cast(wide) + share.cast(wide)).cast(value.dtype)
                gradients[value] = share
        return gradients


def _sources_of_repeated_work(backward: Graph) -> list[str]:
    """What the nodes that repeat forward work start from.

    These values are made to wait for the gradient. Otherwise a runtime's optimizer would merge each repeated node with
    its original, or run it early, and so keep what recompute is there to drop.
    """
    after_gradient = dependents(backward.nodes, [SEED])
    work = (node for node in backward.nodes if node.op not in RESHAPES)
    repeated = [name for node in work for name in node.outputs if name not in after_gradient]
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
