"""`ortlab.record`, and the step that it gives."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from ortlab._base.errors import OrtlabError
from ortlab._base.files import Destination, starts_with
from ortlab._base.torch_internals import dispatch
from ortlab._capture.loop_recorder import watching
from ortlab._capture.sources import error_in_words
from ortlab._capture.step_recorder import MAX_OPERATORS, StepRecorder
from ortlab._capture.timed_recorder import TimedRecorder
from ortlab._capture.tracer import running
from ortlab._engine.call_log import Samples
from ortlab._engine.describe.facts import StepPart
from ortlab._engine.op_log import Detail
from ortlab._engine.recompute.spec import RecomputeSpec
from ortlab._step.nonfinite import in_words, operator_of
from ortlab._step.step import Step, StepNode
from ortlab._step.times import Times
from ortlab._tools.inspection import HeldStep
from ortlab._tools.views.document import Displayable
from ortlab._tools.views.report import Report
from ortlab._tools.views.times import TRACE_START, ModuleCosts, ModuleRows, PartSeconds, costs_by_module, trace_of

from .gradcheck import CheckTable, check_backward

_TOO_LONG = f"The block ran more than {MAX_OPERATORS:,} operators, so "


def record(values: bool = False, *, times: bool = False) -> "RecordedStep":
    """Records all that a block does: wrapped and plain models, the loss, backward passes and optimizers.

        with ortlab.record(values=True) as step:
            loss_of(critic(maker(z))).backward()
        ortlab.graph(step)  # also report, plans and save_page
        step.first_nonfinite

    With `values`, each node of both passes gets the range, RMS and non-finite count of its output, and
    `step.check_python_ops()` can test the backward of custom Functions. With `times`, `step.seconds` and
    `step.rows` say where the time went, and the graph has a timeline. Recording changes no number.
    """
    for name, flag in ("values", values), ("times", times):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not a {type(flag).__name__}; record() takes no model")
    return RecordedStep(values, has_times=times)


def variables_of(frame: FrameType) -> list[Mapping[str, Any]]:
    """Its locals and globals. Outside a function these are live, so a model that the block makes gets its name too."""
    variables = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return [variables, frame.f_globals]
    own = dict(variables)
    if sys.version_info < (3, 13):
        variables.clear()  # a snapshot, which would keep what the function deletes alive
    return [own, frame.f_globals]


class FirstNonfinite(StepNode):
    """A node whose `op` is the operator that the user wrote, also where ORT ran it as others."""

    def __repr__(self) -> str:
        return in_words(self)


class RecordedStep(HeldStep):
    """What `ortlab.record` returns. It records one block, and displays its times, or else its report."""

    def __init__(
        self, has_values: bool, variables: list[Mapping[str, Any]] | None = None, has_times: bool = False
    ) -> None:
        """Models are named after the `variables` that hold them; by default, those around the block."""
        super().__init__((), is_recorded=True)
        self._has_values = has_values
        self._has_times = has_times
        self._timed: Step | None = None  # kept, since it takes a profile of each region
        self._variables = variables
        self._recorder: StepRecorder | None = None
        self._samples = Samples()
        self._notes: list[str] = []
        self._error = ""
        self.is_finished = False

    def __enter__(self) -> "RecordedStep":
        if self._recorder or self.is_finished:
            raise OrtlabError("a record serves one block; call ortlab.record() again for the next")
        if dispatch.is_watching() or running.call or ((loop := watching()) and not loop.is_busy):
            raise OrtlabError("a record cannot start within another record, a watch, or a call of a wrapped model")
        variables = self._variables or variables_of(sys._getframe(1))
        detail = Detail.GRADIENTS | Detail.VALUES if self._has_values else Detail.GRADIENTS
        if self._has_times:
            self._recorder = TimedRecorder(detail | Detail.TIMES, variables, self._may_drop)
        else:
            self._recorder = StepRecorder(detail, variables, self._may_drop)
        self._variables = None
        self._parts = self._recorder.parts
        self._samples = self._recorder.samples
        self._recorder.open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recorder, self._recorder = self._recorder, None
        assert recorder is not None
        recorder.close()
        self.is_finished = True
        if isinstance(recorder, TimedRecorder):
            self._times = recorder.times
        self._error = error_in_words(error) if error else ""
        if recorder.has_dropped_earlier:
            self._notes.append(f"{_TOO_LONG}its earliest steps were dropped.")
        if recorder.has_dropped_later:
            self._notes.append(f"{_TOO_LONG}recording ended some time after the first non-finite value.")

    def _may_drop(self, parts: list[StepPart]) -> bool:
        """Not if a NaN or an infinity was first made in these parts of the block."""
        return not self._has_values or HeldStep(parts, is_recorded=True).describe().first_nonfinite is None

    @property
    def has_wrapped_call(self) -> bool:
        return any(part.model.options for part in self._parts)

    @property
    def has_model_call(self) -> bool:
        return any(part.model.modules for part in self._parts)

    @property
    def parts(self) -> Sequence[StepPart]:
        if not self.is_finished:
            raise OrtlabError("this record is not finished; look at it after its `with` block")
        return self._parts

    def describe(self, spec: RecomputeSpec | None = None, timed: bool = False) -> Step:
        if self._times and spec is None:
            step = self._timed = self._timed or super().describe(timed=True)
        else:
            step = super().describe(spec, timed)
        return dataclasses.replace(step, notes=(*step.notes, *self._notes), error=step.error or self._error)

    @property
    def seconds(self) -> PartSeconds:
        """A dict of forward, backward, optimizer and other, which add up to the block's time."""
        return PartSeconds(self._measured("seconds"))

    @property
    def rows(self) -> ModuleRows:
        """A dict for each module, with its own work and not that of its children. The costliest is first."""
        return ModuleRows(self.module_costs(), self._has_times)

    def module_costs(self) -> list[ModuleCosts]:
        parameters = {model.path(path): count for _, model in self.parts for path, count in model.parameters.items()}
        return costs_by_module(self.describe(), parameters)

    def save_trace(self, path: str | PathLike[str], *, force: bool = False) -> Path:
        """Writes the timeline for Perfetto. A file that is no such trace is replaced only with `force=True`."""
        destination = Destination(path, "save_trace", starts_with(TRACE_START), force=force, suffixes=[".json"])
        return destination.write(trace_of(self._measured("save_trace")))

    def _measured(self, name: str) -> Times:
        if not self._has_times or not (times := self.describe().times):
            raise OrtlabError(f"{name} needs times: use ortlab.record(times=True), or %%ort_record --times")
        return times

    @property
    def first_nonfinite(self) -> StepNode | None:
        """The first node whose NaN or infinity reaches the loss or a gradient.

        It has `op`, `phase`, `module`, `source`, `values` and, in a loop, `step`.
        """
        self._require_values("first_nonfinite")
        step = self.describe()
        for node in step.nodes:
            if node.id == step.first_nonfinite:
                fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
                return dataclasses.replace(FirstNonfinite(**fields), op=operator_of(node))
        return None

    @property
    def harmless_nonfinite(self) -> list[StepNode]:
        """The nodes whose NaN or infinity reaches neither, as under a `where`. Masks are left out."""
        self._require_values("harmless_nonfinite")
        step = self.describe()
        harmless = (node for node in step.nodes if node.id in step.harmless_nonfinite)
        return [dataclasses.replace(node, op=operator_of(node)) for node in harmless]

    def check_python_ops(self) -> CheckTable:
        """Compares the backward of each custom Function with finite differences, on inputs that it was given."""
        self._require_values("check_python_ops")
        checks = [check for sample in self._samples.calls for check in check_backward(sample)]
        return CheckTable(checks, self._samples.left_out)

    def _require_values(self, name: str) -> None:
        if not self._has_values:
            raise OrtlabError(f"{name} needs values: use ortlab.record(values=True), or %%ort_record --values")

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._shown())) or "<a record that is not finished>"

    def _repr_html_(self) -> str | None:
        return "<br>".join(each._repr_html_() for each in self._shown()) or None

    def _shown(self) -> list[Displayable]:
        if not self.is_finished:
            return []
        return [self.seconds, self.rows] if self._has_times else [Report(self.describe())]
