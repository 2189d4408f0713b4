"""Reads from the log of a wrapped call how large each module's output was. It is what the module computed last."""

from collections.abc import Iterator

from ortlab._base.torch_internals.tracing import operator_name
from ortlab._ir.fragment import VIEWS
from ortlab._step.step import Values

from .call_log import CallLog, EagerCall
from .op_log import Detail, OpLog
from .origins import Origin
from .partition.regions import Site
from .run.program import GraphCall
from .run.region import RegionRun


def take_layer_sizes(call_log: CallLog, first_event: int) -> dict[str, float]:
    """The RMS by path. Afterwards the log is like that of a call that was not measured."""
    latest: dict[str, Values | None] = {}
    for event in call_log.events[first_event:]:
        if isinstance(event, GraphCall):
            for origin, values in _results_of(event):
                latest.update({event.scope.path(name): values for name, _ in origin.modules})
        elif isinstance(event, EagerCall) and event.log.values:
            latest[event.module] = _take(event.log)
    call_log.detail &= ~Detail.LAYERS
    return {path: values.rms for path, values in latest.items() if values}


def _results_of(call: GraphCall) -> Iterator[tuple[Origin, Values | None]]:
    """Those of its operators, in order. A view changes no size."""
    for step, run in zip(call.program.steps, call.runs, strict=False):
        if isinstance(step, Site) and isinstance(run, RegionRun):
            if run.variant:
                measured: dict[str, Values] = run.logs[0].node_values or {}
                run.logs[0].node_values = None
                nodes = run.variant.flow.forward
                by_call = {node.place.call: measured[node.outputs[0]] for node in nodes if node.outputs[0] in measured}
            else:
                by_call = {at: values for at, values in enumerate(map(_take, run.logs)) if values}
            for at, (each, origin) in enumerate(zip(step.fragment.calls, step.origins, strict=True)):
                if operator_name(each.target) not in VIEWS:
                    yield origin, by_call.get(at)
        elif isinstance(run, OpLog) and not isinstance(step, Site):
            yield step.origin, _take(run)


def _take(log: OpLog) -> Values | None:
    values = log.values
    log.values = None
    return values
