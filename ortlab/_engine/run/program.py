"""A traced graph, ready to run: its regions in ORT and everything else in PyTorch, in program order."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import sympy
import torch

from ortlab._base.errors import report_own_fault
from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals.autograd import memory_of, running_checkpoint, saved_tensor_hooks
from ortlab._base.torch_internals.tracing import call_in_schema_order
from ortlab._engine import providers
from ortlab._engine.call_log import CallLog, Event, Port, note_outputs, port_of
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import Detail, OpLog, nonfinite_kind
from ortlab._engine.options import Options
from ortlab._engine.origins import Scope
from ortlab._engine.partition.ops import Kind, Op, Storage, Trace, Value
from ortlab._engine.partition.regions import Site, partition
from ortlab._engine.providers import draw_mask
from ortlab._engine.recompute.choices import CallChoices
from ortlab._engine.stopwatch import Lap, count_memory
from ortlab._ir.dims import Bindings, evaluate
from ortlab._ir.fragment import Fragment, failed_call
from ortlab._step.plans import Checkpoints
from ortlab._step.times import Activity

from .eager import EagerRunner
from .lookahead import Lookahead, Outlook
from .region import Region, RegionRun, SiteCall
from .segments import Segment, SegmentRun, chosen_segments, segments_of

_Values = dict[Value, Any]  # what a running program has computed and still needs
_UNDER_HOOKS = "Some regions ran under saved-tensor hooks, which may free the stash counted here."
_UNDER_CHECKPOINT = "Some regions ran under a checkpoint, which keeps only its inputs. Plans are about its second run."


@dataclass(slots=True)
class GraphCall(Event):
    """The event of one run of a program."""

    program: "Program"
    scope: Scope
    sizes: dict[sympy.Symbol, int]
    sources: dict[Value, Port | None]  # what made each activation input
    memory: dict[Storage, int]  # the number of each buffer that crosses the program's edge
    argument_ids: tuple[int, ...]  # by which its weights can be named
    fast: bool
    runs: list[RegionRun | OpLog | None] = field(default_factory=list)  # one a step, as far as it came
    nonfinite: dict[Storage, str] = field(default_factory=dict)  # with values: inputs that held NaN or infinity
    is_checkpointed: bool = False  # by the user, so that its stash is dropped at once
    failure: tuple[int, str] | None = None  # which call of the next step raised, and the class of the error

    @property
    def operators(self) -> int:
        return sum(step.operators if isinstance(step, Site) else 1 for step in self.program.steps)

    def given_nonfinite(self, values: Sequence[Value]) -> str:
        return next((self.nonfinite[each] for value in values for each in value.storages if each in self.nonfinite), "")

    def buffer(self, value: Value) -> Hashable:
        """Tells a value's memory from all other memory of the step."""
        return self.memory.get(value.storages[0], (self.moment, value.storages[0]))

    @property
    def bindings(self) -> Bindings:
        return {symbol: sympy.Integer(size) for symbol, size in self.sizes.items()}

    @property
    def bindings_without_skipping(self) -> Bindings:
        """With each count of needed rows at its total."""
        bindings = self.bindings
        totals = {count: sympy.Integer(evaluate(total, bindings)) for count, total in self.program.row_totals.items()}
        return {**bindings, **totals}


class Program:
    """What Dynamo calls for one of its graphs. It lives as long as that trace."""

    def __init__(
        self,
        trace: Trace,
        region_for: Callable[[Fragment, tuple[bool, ...]], Region],
        options: Callable[[], Options],
    ) -> None:
        self._lookahead = None
        try:
            self._lookahead = None if trace.row_totals else Lookahead(trace, partial(_run_op, fast=False))
        except Exception as error:  # the form with all rows gives the same results
            trace.faults["which rows are needed"] = error
        packing = self._lookahead and self._lookahead.packing
        self._packed = packing and Program(packing.trace, region_for, options)
        self.inputs, self.outputs = trace.inputs, trace.outputs
        self.steps = partition(trace)
        self.row_totals = trace.row_totals
        self._symbols = trace.symbols
        self._faults = trace.faults
        self._options = options
        self._activations = [(at, value) for at, value in enumerate(self.inputs) if value.meta and not value.resident]
        self.regions = {
            step: region_for(step.fragment, tuple(value.resident for value in step.operands))
            for step in self.steps
            if isinstance(step, Site)
        }
        self.left_out = [step for step in self.steps if isinstance(step, Op) and step.kind is Kind.TORCH]
        last_use = {value: step for step in self.steps for value in (step.result, *step.operands)}
        returned = set(leaves(self.outputs, Value))
        self._returned = [value for value in returned if value.meta and not value.resident]
        self._eager = EagerRunner()
        self._segments: dict[Scope, list[Segment]] = {}
        self._spent: dict[Op | Site, list[Value]] = {step: [] for step in self.steps}
        for value, step in last_use.items():
            if value not in returned:
                self._spent[step].append(value)

    def __call__(self, call_log: CallLog, scope: Scope, *args: Any) -> Any:
        options = self._options()
        for provider in providers.PROVIDERS:
            provider.before_program()
        while self._faults:  # a warning given while tracing would be silenced with the tracer's own
            name, error = self._faults.popitem()
            report_own_fault(error, f"reading {name}")
        for op in self.left_out if options.strict else ():
            if any(op.reason in each.by_choice for each in providers.PROVIDERS):
                continue
            where = f"{scope.module_of(op.origin) or 'the model'} ({op.origin.source})"
            complaint = f"strict=True, but {op.name} in {where} would stay in PyTorch"
            Fallback(Cause.UNSUPPORTED, op.reason).permit(options.strict, complaint)
        sizes = {each: args[at] if axis is None else args[at].size(axis) for each, (at, axis) in self._symbols.items()}
        outlook = self._lookahead.look(args, sizes) if self._lookahead else Outlook(sizes)
        form = self._packed if self._packed and outlook.packed else self
        return form._run(call_log, scope, (*args, *outlook.packed), outlook, options)

    def _run(self, call_log: CallLog, scope: Scope, args: Sequence[Any], outlook: Outlook, options: Options) -> Any:
        sizes, _, foresight = outlook
        sources = {value: port_of(args[at]) for at, value in self._activations}
        buffers = {value.storages[0]: memory_of(args[at])[0] for at, value in self._activations}
        call = GraphCall(self, scope, sizes, sources, buffers, tuple(map(id, args)), options.fast)
        call.ports = tuple(sources.values())
        if call_log.grad_enabled and saved_tensor_hooks():
            call.is_checkpointed = running_checkpoint() is not None
            call_log.note(_UNDER_CHECKPOINT if call.is_checkpointed else _UNDER_HOOKS)
        call_log.events.append(call)  # at once, so that what ran before an error can be drawn
        values = dict(zip(self.inputs, args, strict=True))
        if Detail.VALUES in call_log.detail:
            strangers = (value for value in self.inputs if value.meta and sources.get(value) is None)
            call.nonfinite = {value.storages[0]: kind for value in strangers if (kind := nonfinite_kind(values[value]))}

        try:
            checkpoints = call_log.grad_enabled and call_log.recompute.checkpoints_in((self, scope), sizes.values())
            if checkpoints:
                self._run_checkpointed(checkpoints, call, call_log, values)
            else:
                watched: dict[Value, torch.Tensor] = {}
                for at, step in enumerate(self.steps):
                    self._run_step(call, call_log, at, values)
                    if foresight and isinstance(run := call.runs[-1], RegionRun):
                        foresight.attend(step.result, values, bool(run.skipping), watched)
                values.update(watched)
        except Exception as error:
            call.failure = failed_call(error), type(error).__name__
            for step in self.steps[len(call.runs) :][:1]:  # a traceback can show only where the trace began
                origin = step.origins[call.failure[0]] if isinstance(step, Site) else step.origin
                error.add_note(f"It was raised at {origin.source or 'a layer of the model'}.")
            raise
        buffers.update((value.storages[0], memory_of(values[value])[0]) for value in self._returned)
        outputs = substitute(self.outputs, (Value, sympy.Expr), partial(_resolve, call, values))
        note_outputs(call.moment, outputs or ())
        return outputs

    def _run_step(self, call: GraphCall, call_log: CallLog, at: int, values: _Values, is_logged: bool = True) -> None:
        step = self.steps[at]
        run: RegionRun | OpLog | None = None
        with Lap(Activity("forward", (call.moment, at))):
            if isinstance(step, Site):
                values[step.result], run = self._run_site(step, values, call, call_log)
            elif step.kind is Kind.TORCH and is_logged:
                values[step.result], run = self._run_operator(step, values, call, call_log)
            else:
                values[step.result] = _run_op(step, partial(_resolve, call, values), call.fast)
        call.runs.append(run)
        for value in self._spent[step]:
            del values[value]

    def segments(self, scope: Scope) -> list[Segment]:
        if scope not in self._segments:
            self._segments[scope] = segments_of(self.steps, scope)
        return self._segments[scope]

    def _run_checkpointed(self, checkpoints: Checkpoints, call: GraphCall, call_log: CallLog, values: _Values) -> None:
        chosen = chosen_segments(self.segments(call.scope), checkpoints)
        at = 0
        first = partial(self._run_step, call, call_log, values=values)
        # The second run is no part of the log: a description draws it from the checkpoints.
        unlisted = CallLog(recompute=CallChoices(call_log.recompute.choices))
        again = partial(self._run_step, replace(call, runs=[]), unlisted, is_logged=False)
        while at < len(self.steps):
            if (segment := chosen.get(at)) and torch.is_grad_enabled():
                try:
                    call_log.recompute.is_checkpointing = True
                    SegmentRun(segment, self.steps, again).run(first, values, checkpoints[segment.path])
                finally:
                    call_log.recompute.is_checkpointing = False
                at = segment.steps.stop
            else:
                first(at)
                at += 1

    def _run_operator(self, op: Op, values: _Values, call: GraphCall, call_log: CallLog) -> tuple[Any, OpLog]:
        run = partial(_run_op, op, partial(_resolve, call, values), call.fast)
        # The logs of an operator whose size depends on the data serve no other run.
        has_known_sizes = all(value.meta for value in (op.result, *op.operands))
        key = (op, *call.sizes.values()) if has_known_sizes else None
        return self._eager.run_operator(key, run, [values[each] for each in op.operands], call_log)

    def _run_site(self, site: Site, values: _Values, call: GraphCall, call_log: CallLog) -> tuple[Any, RegionRun]:
        inputs = [values[each] for each in site.operands]
        if site.copied and torch.is_grad_enabled():
            inputs = [each.clone() if at in site.copied else each for at, each in enumerate(inputs)]
        sizes = tuple([call.sizes[symbol] for symbol in site.fragment.symbols])
        region = self.regions[site]
        given = SiteCall(inputs, sizes, self._options(), call_log, site, call.scope)
        result, run = region.provider.run_region(region, given)
        return result.permute(site.restore) if site.restore else result, run


def _resolve(call: GraphCall, values: _Values, leaf: Value | sympy.Expr) -> Any:
    return values[leaf] if isinstance(leaf, Value) else call.sizes.get(leaf) or evaluate(leaf, call.bindings)


def _run_op(op: Op, resolve: Callable[[Any], Any], fast: bool) -> Any:
    args = substitute(op.args, (Value, sympy.Expr), resolve)
    if op.target is draw_mask:
        count_memory(mask := draw_mask(*args, fast=fast))
        return mask
    if op.kwargs is None:
        return call_in_schema_order(op.target, args)
    return op.target(*args, **substitute(op.kwargs, (Value, sympy.Expr), resolve))
