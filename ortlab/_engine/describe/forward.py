"""The forward nodes of a step, in groups, from the events of its calls."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ortlab._base.nested import leaves
from ortlab._engine.call_log import DETACH, EagerOp, Event, Port, PythonOpCall, Update
from ortlab._engine.op_log import Detail, OpLog
from ortlab._engine.origins import Origin
from ortlab._engine.partition.ops import Kind, Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.past_calls import UsesByRun, activations_in, region_runs
from ortlab._engine.recompute.uses import NOTHING, Selection, holdings
from ortlab._engine.run.program import GraphCall
from ortlab._engine.run.region import RegionRun
from ortlab._ir.dims import evaluate
from ortlab._ir.fragment import constants_in
from ortlab._step.step import RegionInfo, StepNode
from ortlab._step.times import Work

from .facts import StepPart
from .groups import Feeders, NodeGroup, Position, all_of, result_ids
from .region_nodes import Profiler, RegionNodes

_Label = tuple[str, str, str, str]  # a node's id, operator, module and source line
_Held = Iterable[tuple[Hashable, int]]  # buffers, with their bytes
_PYTHON_OP = "a custom autograd Function runs its own Python"


class ForwardNodes:
    """Reads the events of a step once, in the order in which they ran."""

    def __init__(
        self, parts: Sequence[StepPart], uses: UsesByRun, selection: Selection | None, profiler: Profiler | None
    ) -> None:
        self.groups: list[NodeGroup] = []
        self.updates: list[tuple[int, StepNode]] = []  # each with its moment
        self.regions: dict[str, RegionInfo] = {}
        self.ort_operators = 0
        self.modules: dict[Work | None, str] = {}  # also of work that has no node, such as a view or a dropout mask
        self._uses = uses
        self._profiler = profiler
        self._cut = functools.cache(lambda variant, rebuilt: variant.flow.cut(rebuilt))
        if selection is None:
            runs = region_runs(*(each for part in parts for each in part.call_log.runs_with_stash))
            selection = {uses[key]: run.rebuilt for call, site, run in runs if (key := (call.moment, site)) in uses}
        events = _events_of(parts)
        dropped = {each.moment for _, each in events if isinstance(each, GraphCall) and each.is_checkpointed}
        holding = [use for (moment, _), use in uses.items() if moment not in dropped]
        self._selection = selection
        self._held = holdings(holding, selection)
        self._counted: set[Hashable] = {use.buffer(name)[0] for use, name in self._held}
        self._outputs: dict[int, Feeders] = {}  # by moment; an eager call has one entry for all outputs
        self._latest_runs: dict[Site, RegionRun | None] = {}
        # The moments of the events whose outputs a later event reads.
        self._read = {port[0] for _, event in events for port in event.ports if port}
        for index, (at, event) in enumerate(events):
            self._at = at  # of the event that the methods below are given
            if isinstance(event, GraphCall):
                self._graph_call(str(index), event)
            elif isinstance(event, Update):
                self.updates.append((event.moment, replace(event.node, id=str(index))))
            else:
                assert isinstance(event, PythonOpCall | EagerOp)
                self.modules[at.work] = at.model.path(event.module)
                self._outputs[event.moment] = [self._eager_call(str(index), event)]
        self._count_checkpoint_inputs(parts)

    def _count_checkpoint_inputs(self, parts: Sequence[StepPart]) -> None:
        """What a checkpoint keeps is counted at the first node that runs under it."""
        for call_log, _ in parts:
            for moment, saved in call_log.checkpoint_inputs:
                later = (group for group in self.groups if group.at.call_log is call_log and group.at.moment > moment)
                if (group := next(later, None)) and group.forward:
                    first = group.forward[0]
                    kept = first.stashed_bytes + self._stashed(saved, group.at)
                    group.forward[0] = replace(first, stashed_bytes=kept)

    def _stashed(self, saved: _Held, at: Position) -> int:
        """The bytes of those saved buffers that no region or earlier group holds."""
        total = 0
        for buffer, size in saved:
            if buffer not in self._counted and not at.call_log.is_rerun:
                self._counted.add(buffer)
                total += size
        return total

    def _single(self, label: _Label, feeders: Feeders, log: OpLog, saved: _Held = (), **facts: Any) -> list[NodeGroup]:
        """Adds a group of one node, whose backward runs in PyTorch. What `facts` leave open, its log says."""
        known: dict[str, Any] = {"runs_in": "torch", "shapes": log.shapes, "flops": log.flops, **facts}
        known |= {"inputs": result_ids(all_of(feeders)), "stashed_bytes": self._stashed(saved, self._at)}
        node = self._at.node(*label, phase="forward", values=log.values, seconds=log.seconds, **known)
        self.groups.append(NodeGroup(self._at, feeders, log, [node], (node.id,), (node.id,)))
        return self.groups[-1:]

    def _made_at(self, port: Port | None) -> Sequence[NodeGroup]:
        outputs = self._outputs.get(port[0]) if port else None
        return outputs[min(port[1], len(outputs) - 1)] if port and outputs else ()

    def _detach(self, label: _Label, feeders: Feeders, log: OpLog) -> list[NodeGroup]:
        if not any(group.log.differentiable for group in all_of(feeders)):
            return all_of(feeders)
        return self._single(label, feeders, log, gradient="stops", reason="no gradient passes a detach")

    def _eager_call(self, name: str, event: PythonOpCall | EagerOp) -> list[NodeGroup]:
        feeders = list(map(self._made_at, event.ports))
        label = name, _users_name(event), event.module, event.source
        facts: dict[str, Any]
        if isinstance(event, PythonOpCall):
            facts = {"runs_in": "pythonop", "reason": _PYTHON_OP, "python_op": event.info}
        elif event.name == DETACH:
            return self._detach(label, feeders, event.log) if event.moment in self._read else []
        elif not event.reason:
            return all_of(feeders)
        else:
            facts = {"reason": event.reason, "constants": event.constants, "given_nonfinite": event.given_nonfinite}
        return self._single(label, feeders, event.log, event.log.saved, input_shapes=event.input_shapes, **facts)

    def _graph_call(self, name: str, call: GraphCall) -> None:
        made: dict[Value, Sequence[NodeGroup]] = {value: self._made_at(port) for value, port in call.sources.items()}
        runs = [*call.runs, self._interrupted_run(call)] if call.failure else call.runs
        for at, (step, run) in enumerate(zip(call.program.steps, runs, strict=False)):
            self._at = self._at._replace(step=at)
            feeders = [made.get(value, ()) for value in step.operands]
            own_name = f"{name}.{at}"
            if isinstance(step, Op):
                self.modules[self._at.work] = self._at.model.path(call.scope.module_of(step.origin))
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
            elif step.name == DETACH and self._at.call_log.detail is not Detail.NOTHING:
                made[step.result] = self._detach(_traced(own_name, DETACH, step.origin, call), feeders, OpLog())
            else:
                made[step.result] = all_of(feeders)
        returned = [leaves(output, Value) for output in call.program.outputs or ()]
        self._outputs[call.moment] = [all_of(made.get(value, ()) for value in values) for values in returned]

    def _interrupted_run(self, call: GraphCall) -> RegionRun | OpLog | None:
        """A checkpoint ends its second run by an error, once the step that saves the last tensor has run."""
        step = call.program.steps[len(call.runs)]
        if not self._at.call_log.is_rerun:
            return None
        if isinstance(step, Op):
            return OpLog()
        first = self._latest_runs.get(step)
        return first and first._replace(logs=tuple(OpLog() for _ in first.logs))

    def _operator(self, name: str, call: GraphCall, op: Op, log: OpLog | None, feeders: Feeders) -> list[NodeGroup]:
        """Without a log, it is the one that raised."""
        return self._single(
            _traced(name, op.name, op.origin, call),
            feeders,
            log or OpLog(),
            activations_in(log.saved, op, call) if log else (),
            reason=op.reason if log else _raised(call),
            is_counted=op.is_counted,
            constants=constants_in(op.name, (op.args, op.kwargs)),
            input_shapes=tuple(value.meta.info(call.bindings) for value in op.operands if value.meta),
            flops=evaluate(op.flops, call.bindings) if log else 0,
            given_nonfinite=call.given_nonfinite(op.operands),
        )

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
            failure = _raised(call) if has_raised else "its region could not run to its end"
            given = [site.operands[slot.index] for slot in each.slots if slot.index < len(site.operands)]
            facts = {
                "reason": run.fallback.reason if run and run.fallback else failure,
                "input_shapes": tuple(fragment.metas[slot.index].info(call.bindings) for slot in each.slots),
                "shapes": (each.meta.info(call.bindings),),
                "constants": constants_in(each.name, each.args),
                "given_nonfinite": call.given_nonfinite(given),
            }
            label = _traced(f"{name}.{at}", each.name, origin, call)
            made.append(self._single(label, own, log, activations_in(log.saved, site, call), flops=flops, **facts))
        return made[-1]

    def _region(self, call: GraphCall, site: Site, run: RegionRun, feeders: Feeders) -> list[NodeGroup]:
        variant = run.variant
        use = self._uses.get((call.moment, site))
        assert variant is not None
        if not self._at.call_log.is_rerun:
            self.ort_operators += site.operators - sum(bool(node.handover) for node in variant.flow.forward)
        rebuilt = self._selection.get(use, NOTHING) if use else run.rebuilt
        group = RegionNodes(self._at, feeders, call, run, self._cut(variant, rebuilt), self._profiler)
        held = {name: self._held.get((use, name), 0) for name in use.stash(rebuilt)} if use else {}
        info = group.describe(f"region {len(self.regions) + 1}", held)
        self.regions[info.id] = info
        self.groups.append(group)
        return [group]


def _events_of(parts: Sequence[StepPart]) -> list[tuple[Position, Event]]:
    """Second runs come after all first ones."""
    firsts = []
    seconds = []
    calls = 0
    for log, model in parts:
        if model.options:
            calls += 1
        number = calls if model.options else 0  # plain code between the calls has none
        firsts += [(Position(log, model, number, each.moment), each) for each in (log.stands_for or log).events]
        seconds += [(Position(own, model, number, each.moment), each) for own in log.reruns for each in own.events]
    # The body of a wrapper's method runs between the events of one call.
    return sorted(firsts, key=lambda each: max(each[0].call_log.moment, each[0].moment)) + seconds


def _traced(name: str, op: str, origin: Origin, call: GraphCall) -> _Label:
    return name, op, call.scope.module_of(origin), origin.source


def _users_name(event: PythonOpCall | EagerOp) -> str:
    """ATen's `_softmax` and `nll_loss_forward` are the user's `softmax` and `nll_loss`."""
    if isinstance(event, PythonOpCall) or event.name.startswith("__"):
        return event.name
    return event.name.removeprefix("_").removesuffix("_forward")


def _raised(call: GraphCall) -> str:
    return f"it raised {call.failure[1]}" if call.failure else ""
