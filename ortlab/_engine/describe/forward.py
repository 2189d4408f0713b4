"""The forward nodes of a step, in groups, from the events of its calls."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from ortlab._base.nested import leaves
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.call_log import DETACH, CallLog, EagerOp, Event, Port, PythonOpCall, Update
from ortlab._engine.op_log import Detail, OpLog, Visit
from ortlab._engine.origins import Origin
from ortlab._engine.partition.ops import Kind, Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.past_calls import region_runs
from ortlab._engine.recompute.uses import NOTHING, Selection, Use, holdings
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import RegionRun
from ortlab._ir.dims import evaluate
from ortlab._ir.fragment import Slot, constants_in
from ortlab._step.step import RegionInfo, StepNode

from .facts import ModelFacts, StepPart
from .groups import Ids, NodeGroup, all_of, gradient_in_pytorch, result_ids
from .profiling import kept_profile, time_nodes
from .region_nodes import RegionNodes

UsesByRun = Mapping[tuple[int, Site], Use]
Feeders = Sequence[Sequence[NodeGroup]]  # for each operand
_PYTHON_OP = "a custom autograd Function runs its own Python"


class ForwardNodes:
    """Reads the events of a step once, in the order in which they ran."""

    def __init__(
        self, parts: Sequence[StepPart], uses: UsesByRun, selection: Selection | None, timed: bool, is_measured: bool
    ) -> None:
        self.groups: list[NodeGroup] = []
        self.updates: list[tuple[int, StepNode]] = []  # each with its moment
        self.regions: dict[str, RegionInfo] = {}
        self.ort_operators = 0
        self._uses = uses
        self._timed = timed
        self._cut = functools.cache(lambda variant, rebuilt: variant.flow.cut(rebuilt))
        self._time = kept_profile if is_measured else functools.cache(time_nodes)
        if selection is None:
            runs = region_runs(*(each for part in parts for each in part.call_log.runs_with_stash))
            selection = {uses[key]: run.rebuilt for call, site, run in runs if (key := (call.moment, site)) in uses}
        events = _events_of(parts)
        dropped = {each.moment for *_, each in events if isinstance(each, GraphCall) and each.is_checkpointed}
        holding = [use for (moment, _), use in uses.items() if moment not in dropped]
        self._selection = selection
        self._held = holdings(holding, selection)
        self._counted: set[Hashable] = {use.buffer(name)[0] for use, name in self._held}
        self._outputs: dict[
            int, list[Sequence[NodeGroup]]
        ] = {}  # by moment; an eager call has one entry for all outputs
        self._latest_runs: dict[Site, RegionRun | None] = {}
        # The moments of the events whose outputs a later event reads.
        self._read = {port[0] for *_, event in events for port in event.ports if port}
        for index, (call_log, model, call_number, event) in enumerate(events):
            # The methods below read these, as the place of the event that they are given.
            self._call_log = call_log
            self._model = model
            self._call = call_number
            self._moment = event.moment
            self._step = 0
            if isinstance(event, GraphCall):
                self._graph_call(str(index), event)
            elif isinstance(event, Update):
                self._update(str(index), event)
            else:
                assert isinstance(event, PythonOpCall | EagerOp)
                self._eager_call(str(index), event)
        self._count_checkpoint_inputs(parts)

    def _count_checkpoint_inputs(self, parts: Sequence[StepPart]) -> None:
        """What a checkpoint keeps is counted at the first node that runs under it."""
        for call_log, _ in parts:
            for moment, saved in call_log.checkpoint_inputs:
                later = (group for group in self.groups if group.call_log is call_log and group.moment > moment)
                if (group := next(later, None)) and group.forward:
                    first = group.forward[0]
                    self._call_log = call_log
                    kept = first.stashed_bytes + self._stashed(OpLog(saved=saved))
                    group.forward[0] = replace(first, stashed_bytes=kept)

    @property
    def _placed(self) -> Callable[[StepNode], StepNode]:
        return functools.partial(_place, self._model, self._call, self._call_log.source)

    def _single(self, node: StepNode, feeders: Feeders, log: OpLog, stashed: int = 0) -> list[NodeGroup]:
        """Adds a group of one node, whose backward runs in PyTorch."""
        node = replace(self._placed(node), inputs=result_ids(all_of(feeders)), stashed_bytes=stashed)
        node = replace(node, values=log.values, seconds=log.seconds)

        def differentiate(visit: Visit, tag: str, seeds: Ids) -> tuple[list[StepNode], Sequence[Ids]]:
            flops = 2 * node.flops if visit.is_assumed else visit.flops
            gradient = gradient_in_pytorch(node, visit, tag, seeds, flops)
            return [gradient], [(gradient.id,)] * len(feeders)

        group = NodeGroup(
            [node], (node.id,), feeders, log, differentiate, self._call_log, self._moment, (node.id,), self._step
        )
        self.groups.append(group)
        return [group]

    def _stashed(self, log: OpLog, visible: Sequence[Value] = (), call: GraphCall | None = None) -> int:
        """The bytes that PyTorch saved for a group, and that no region or earlier group holds."""
        if self._call_log.is_rerun:
            return 0
        total = 0
        for buffer, size in log.saved:
            if call and isinstance(buffer, Slot):
                if visible[buffer.index].resident:
                    continue
                buffer = call.buffer(visible[buffer.index])
            elif call:  # its logs may be those of an equal run
                buffer = call.moment, visible[-1], buffer
            if buffer not in self._counted:
                self._counted.add(buffer)
                total += size
        return total

    def _made_at(self, port: Port | None) -> Sequence[NodeGroup]:
        outputs = self._outputs.get(port[0]) if port else None
        return outputs[min(port[1], len(outputs) - 1)] if port and outputs else ()

    def _detach(self, node: StepNode, feeders: Feeders) -> list[NodeGroup]:
        if not any(group.log.differentiable for group in all_of(feeders)):
            return all_of(feeders)
        node = replace(node, op=DETACH, gradient="stops", reason="no gradient passes a detach")
        return self._single(node, feeders, OpLog())

    def _eager_call(self, name: str, event: PythonOpCall | EagerOp) -> None:
        feeders = list(map(self._made_at, event.ports))
        node = StepNode(
            name, _users_name(event), "forward", "torch", event.module, shapes=event.outputs, source=event.source
        )
        node = replace(node, flops=event.flops)
        if isinstance(event, PythonOpCall):
            tensors = tuple(each for each in event.info.arguments if not isinstance(each, str))
            node = replace(node, runs_in="pythonop", reason=_PYTHON_OP, input_shapes=tensors, python_op=event.info)
        elif event.name == DETACH:
            self._outputs[event.moment] = [self._detach(node, feeders) if event.moment in self._read else ()]
            return
        elif not event.reason:
            self._outputs[event.moment] = [all_of(feeders)]
            return
        else:
            node = replace(node, reason=event.reason, input_shapes=event.input_shapes)
            node = replace(node, given_nonfinite=event.given_nonfinite, constants=event.constants)
        self._outputs[event.moment] = [self._single(node, feeders, event.log, self._stashed(event.log))]

    def _update(self, name: str, event: Update) -> None:
        node = StepNode(name, event.name, "backward", "torch", "", "optimizers run in PyTorch", source=event.source)
        attributes = {"weights": str(event.weights), "optimizer": event.variable, "modules": event.modules}
        node = replace(node, is_update=True, attributes=attributes, values=event.log.values, step=event.step)
        self.updates.append((event.moment, node))

    def _graph_call(self, name: str, call: GraphCall) -> None:
        made: dict[Value, Sequence[NodeGroup]] = {value: self._made_at(port) for value, port in call.sources.items()}
        runs = [*call.runs, self._interrupted_run(call)] if call.failure else call.runs
        for at, (step, run) in enumerate(zip(call.program.steps, runs, strict=False)):
            self._step = at
            feeders = [made.get(value, ()) for value in step.operands]
            own_name = f"{name}.{at}"
            if isinstance(step, Site):
                assert not isinstance(run, OpLog)
                self._latest_runs[step] = run
                if run and run.variant:
                    made[step.result] = self._region(call, step, run, feeders)
                else:
                    made[step.result] = self._region_in_pytorch(own_name, call, step, run, feeders)
            elif step.kind is Kind.TORCH or at == len(call.runs):
                assert not isinstance(run, RegionRun)
                made[step.result] = self._operator(own_name, call, step, run, feeders)
                written = [value for value in step.operands if set(value.storages) & set(step.writes)]
                made.update(dict.fromkeys(written, made[step.result]))
            elif step.name == DETACH and self._call_log.detail is not Detail.NOTHING:
                made[step.result] = self._detach(_node(own_name, DETACH, "", step.origin, call), feeders)
            else:
                made[step.result] = all_of(feeders)
        returned = [leaves(output, Value) for output in call.program.outputs or ()]
        self._outputs[call.moment] = [all_of(made.get(value, ()) for value in values) for values in returned]

    def _interrupted_run(self, call: GraphCall) -> RegionRun | OpLog | None:
        """A checkpoint ends its second run by an error, once the step that saves the last tensor has run."""
        step = call.program.steps[len(call.runs)]
        if not self._call_log.is_rerun:
            return None
        if isinstance(step, Op):
            return OpLog()
        first = self._latest_runs.get(step)
        return first and first._replace(logs=tuple(OpLog() for _ in first.logs))

    def _operator(self, name: str, call: GraphCall, op: Op, log: OpLog | None, feeders: Feeders) -> list[NodeGroup]:
        """Without a log, it is the one that raised."""
        node = replace(
            _node(name, op.name, op.reason if log else _raised(call), op.origin, call),
            is_counted=op.is_counted,
            constants=constants_in(op.name, (op.args, op.kwargs)),
            input_shapes=tuple(value.meta.info(call.bindings) for value in op.operands if value.meta),
            shapes=log.shapes if log else (),
            flops=evaluate(op.flops, call.bindings) if log else 0,
            given_nonfinite=call.given_nonfinite(op.operands),
        )
        log = log or OpLog()
        return self._single(node, feeders, log, self._stashed(log, [*op.operands, op.result], call))

    def _region_in_pytorch(
        self, name: str, call: GraphCall, site: Site, run: RegionRun | None, feeders: Feeders
    ) -> Sequence[NodeGroup]:
        """A group for each of its operators. Without a run it raised, and is drawn up to that operator."""
        fragment = site.fragment
        made = list(feeders)
        logs = run.logs if run else [OpLog() for _ in range(call.failure[0] + 1 if call.failure else 0)]
        for at, (each, origin, log) in enumerate(zip(fragment.calls, site.origins, logs, strict=False)):
            own = [made[slot.index] for slot in each.slots]
            has_raised = not run and at == len(logs) - 1
            flops = evaluate(site.flops[at], call.bindings)
            if not flops and not has_raised:
                made.append(all_of(own))
                continue
            if run:
                reason = run.reason
            elif has_raised:
                reason = _raised(call)
            else:
                reason = "its region could not run to its end"
            given = [site.operands[slot.index] for slot in each.slots if slot.index < len(site.operands)]
            node = replace(
                _node(f"{name}.{at}", operator_name(each.target), reason, origin, call),
                input_shapes=tuple(fragment.metas[slot.index].info(call.bindings) for slot in each.slots),
                shapes=(each.meta.info(call.bindings),),
                constants=constants_in(operator_name(each.target), each.args),
                flops=flops,
                given_nonfinite=call.given_nonfinite(given),
            )
            made.append(self._single(node, own, log, self._stashed(log, [*site.operands, site.result], call)))
        return made[-1]

    def _region(self, call: GraphCall, site: Site, run: RegionRun, feeders: Feeders) -> list[NodeGroup]:
        variant = run.variant
        use = self._uses.get((call.moment, site))
        assert variant is not None
        if not self._call_log.is_rerun:
            self.ort_operators += site.operators - sum(bool(node.handover) for node in variant.flow.forward)
        rebuilt = self._selection.get(use, NOTHING) if use else run.rebuilt
        view = RegionNodes(
            f"region {len(self.regions) + 1}", self._cut(variant, rebuilt), site, call, run, self._placed
        )
        if self._timed:
            sizes = tuple(call.sizes[symbol] for symbol in site.fragment.symbols)
            view.times = self._time(variant, rebuilt, sizes, call.fast, view.skips_in_backward)
        if use:
            view.held = {name: self._held.get((use, name), 0) for name in use.stash(rebuilt)}
        self.regions[view.id] = view.region(self._model)
        nodes, result = view.forward(dict(zip(variant.flow.inputs, map(result_ids, feeders), strict=True)))
        group = NodeGroup(
            nodes, result, feeders, run.logs[0], view.backward, self._call_log, self._moment, view.flowing, self._step
        )
        self.groups.append(group)
        return [group]


def _events_of(parts: Sequence[StepPart]) -> list[tuple[CallLog, ModelFacts, int, Event]]:
    """Each with its call's log, its model, and the number of its call. Second runs come after all first ones."""
    firsts, seconds, calls = [], [], 0
    for call_log, model in parts:
        if model.options:
            calls += 1
        number = calls if model.options else 0  # plain code between the calls has none
        firsts += [(call_log, model, number, event) for event in (call_log.stands_for or call_log).events]
        seconds += [(again, model, number, event) for again in call_log.reruns for event in again.events]
    # The body of a wrapper's method runs between the events of one call.
    return sorted(firsts, key=lambda each: max(each[0].moment, each[3].moment)) + seconds


def _place(model: ModelFacts, call: int, caller: str, node: StepNode) -> StepNode:
    if caller and node.source.startswith("torch/"):  # a model of PyTorch's own layers has no line of the user's
        node = replace(node, source=caller)
    own = node.module
    return replace(
        node, module=model.path(own), call=call, is_frozen=own in model.frozen, is_trained=own in model.trained
    )


def _users_name(event: PythonOpCall | EagerOp) -> str:
    """ATen's `_softmax` and `nll_loss_forward` are the user's `softmax` and `nll_loss`."""
    if isinstance(event, PythonOpCall) or event.name.startswith("__"):
        return event.name
    return event.name.removeprefix("_").removesuffix("_forward")


def _node(name: str, op: str, reason: str, origin: Origin, call: GraphCall) -> StepNode:
    return StepNode(name, op, "forward", "torch", call.scope.module_of(origin), reason, source=origin.source)


def _raised(call: GraphCall) -> str:
    return f"it raised {call.failure[1]}" if call.failure else ""
