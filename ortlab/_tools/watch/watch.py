"""`ortlab.watch`, and the run that it gives."""

import contextlib
import sys
import time
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from IPython.display import DisplayHandle, display
from torch import nn

import ortlab
from ortlab._base.errors import OrtlabError, whole_number
from ortlab._base.folders import OWN_FOLDER
from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import dispatch
from ortlab._capture.kept_batch import KeptBatch
from ortlab._capture.loop_recorder import layers_of, watching
from ortlab._capture.sources import error_in_words
from ortlab._capture.tracer import running
from ortlab._step.step import StepNode
from ortlab._tools.notebook.kernel import kernel_shell
from ortlab._tools.record.record import RecordedStep, variables_of
from ortlab._tools.snapshot import Snapshot
from ortlab._tools.views.document import Displayable, Document, paragraph
from ortlab._tools.views.history import RunHistory, history_plot

from .monitor import Monitor

_REDRAW_SECONDS = 1.0
_DRAWING_SHARE = 0.01  # of the run's time, at most
_NOT_REPEATED = (
    "Its replay was finite. So the cause lies in code that is not replayed, such as what changes the gradients "
    "after backward."
)


def watch(model: nn.Module, every: int = 10, stop: bool = True) -> "WatchedRun":
    """Watches a training loop, and stops it before a NaN reaches the weights.

        with ortlab.watch(model) as run:
            trainer.train()
        run.rows  # step, module, activation_rms, gradient_rms, update_ratio

    Each step is checked, and the layers are measured in one step of `every`. At the first loss or gradient that is not
    finite, the step is replayed to find the cause, and an OrtlabError is raised before the optimizer runs.
    `run.stopped_at`, `run.first_nonfinite` and `run.batch` then tell the rest. With `stop=False` the loop goes on.
    """
    return WatchedRun(model, every, stop, variables_of(sys._getframe(1)))


class WatchedRun(Displayable):
    """What `ortlab.watch` returns. It watches one block, and a notebook shows it while that runs."""

    def __init__(self, model: nn.Module, every: int, stop: bool, variables: list[Mapping[str, Any]]) -> None:
        """The model is named after the first of the `variables` that holds it."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
        every = whole_number("every", every)
        if not isinstance(stop, bool):
            raise TypeError(f"stop must be True or False, not {stop!r}")
        names = (name for each in variables for name, value in each.items() if value is model and name[0] != "_")
        self._name = next(names, "model")
        # A replay through it would wait for the other processes.
        self._model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._stops = stop
        self._history = RunHistory(self._name, list(layers_of(self._model)), every)
        self._monitor: Monitor | None = None
        self._closing = contextlib.ExitStack()
        self._output: DisplayHandle | None = None
        self._next_drawing = 0.0
        self._fault = ""
        self._fault_at: int | None = None
        self.stopped_at: int | None = None  # the step, counted from 0
        self.first_nonfinite: StepNode | None = None
        self.replay: RecordedStep | None = None  # the record of that step
        self.batch: Any = None  # what the model was given: a tuple of its arguments, or a dict if all have keywords
        self.targets: list[torch.Tensor] = []  # what else the loss read

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each layer in each measured step. A long run keeps fewer steps, evenly spaced."""
        return self._history.rows()

    def __enter__(self) -> "WatchedRun":
        if self._next_drawing:
            raise OrtlabError("a watch serves one block; call ortlab.watch() again for the next")
        if running.call or (dispatch.is_watching() and not watching()):
            raise OrtlabError("a watch cannot start within a record, or within a call of a wrapped model")
        with contextlib.ExitStack() as closing:
            monitor = Monitor(self._model, self._history, self._redraw, self._on_fault)
            monitor.open(closing)
            self._monitor = monitor
            self._next_drawing = time.monotonic() + _REDRAW_SECONDS
            if kernel_shell():
                self._output = display(self, display_id=True)
            self._closing = closing.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()
        self._monitor = None
        del self._model  # a notebook keeps what it has shown
        if self._output:
            self._output.update(self)
            if self.replay and self.first_nonfinite:
                display(ortlab.graph(self.replay))

    def _redraw(self) -> None:
        if self._output and time.monotonic() >= self._next_drawing:
            start = time.thread_time()
            self._output.update(self)
            self._next_drawing = time.monotonic() + max(_REDRAW_SECONDS, (time.thread_time() - start) / _DRAWING_SHARE)

    def _on_fault(self, step: int, fault: str, batches: list[KeptBatch]) -> None:
        assert self._monitor is not None
        self._fault_at = step
        self.first_nonfinite = self.replay = self.batch = None
        cause = "It did not come from a call of the model that could be kept, so it was not replayed."
        for batch in batches:
            cause = self._replay(batch)
            if self.first_nonfinite:
                break
        if not self._stops:
            self._fault = f"In step {step:,} {fault}. {cause}"
            self._monitor.is_checking = False
            return
        self.stopped_at = step
        self._fault = f"Stopped in step {step:,}, before its update, because {fault}. {cause}"
        self._monitor.undo_step()
        raise OrtlabError(self._fault)

    def _replay(self, batch: KeptBatch) -> str:
        """Runs the batch again under a record, and leaves everything as it is now. Returns the cause, in words."""
        (args, kwargs), self.targets = batch.given()
        self.batch = (*args, kwargs) if args and kwargs else args or kwargs
        others = [(call.module, tensors_in(call.arguments)) for call in batch.calls]
        record = self.replay = RecordedStep(True, [{self._name: self._model}])
        with Snapshot(self._model, others) as snapshot:
            snapshot.clear_gradients()
            batch.restore_buffers()
            replay = batch.replayer()
            try:
                with record:
                    replay()
            except Exception as error:  # the model may keep state of its own, which was not put back
                if traceback.extract_tb(error.__traceback__)[-1].filename.startswith(OWN_FOLDER):
                    raise
                return f"Its replay raised {error_in_words(error)}."
        self.first_nonfinite = record.first_nonfinite
        return repr(self.first_nonfinite) if self.first_nonfinite else _NOT_REPEATED

    def _document(self) -> Document:
        history = self._history
        progress = f"{history.steps:,} step{'s' * (history.steps != 1)}{' so far' * bool(self._monitor)}"
        elements: list[Any] = history.troubles()
        if self._fault:
            elements.insert(0, paragraph(self._fault, is_problem=True))
        elif not history.has_gradients:
            elements = [] if self._monitor else ["No gradient of the model's weights was measured."]
        elif not elements:
            elements = ["No layer vanishes, explodes or has stopped learning."]
        if history.figures:
            elements.append(lambda: history_plot(history, self._fault_at))
        return Document(self._name, f"{progress}, measured every {history.every}", elements)
