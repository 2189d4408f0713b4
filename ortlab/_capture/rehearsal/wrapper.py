"""Rehearses the steps of a wrapper, on a private wrapper around a fake copy of the model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from ortlab._base.nested import Inputs
from ortlab._base.torch_internals import fakes
from ortlab._capture.memory_recorder import MemoryRecorder
from ortlab._engine.engine import Engine
from ortlab._engine.fitness import stays_in_pytorch
from ortlab._engine.options import Options
from ortlab._engine.providers.rehearsal import RehearsalProvider, running_module, skips_rows
from ortlab._engine.tape import Tape

from .fake_model import FakeModel, Resizing

# Gives a function of args and kwargs that traces the model, and runs its graphs on the engine.
Capture = Callable[[nn.Module, Engine], Callable[[Any, Any], Any]]


class WrapperRehearsal:
    """Keeps its traces and graphs from one rehearsal to the next. The user's own wrapper is not involved."""

    def __init__(self, fake_model: FakeModel, options: Options, capture: Capture) -> None:
        self.fake_model = fake_model
        is_here = fake_model.device == fake_model.host and not fake_model.is_meta
        self.runs_in_ort = is_here and not stays_in_pytorch(fake_model.template, options.provider)
        if self.runs_in_ort:
            model = fake_model.new_model()
            self._provider = RehearsalProvider(fake_model.faker, options.provider)
            self._engine = Engine(
                model, self._provider, gradients=options.gradients, strict=options.strict, provider=options.provider
            )
            self._call = capture(model, self._engine)

    def rehearse(self, inputs: Inputs, resizing: Resizing = (), heeds_handicaps: bool = False) -> Tape:
        if not self.runs_in_ort:  # its operators are PyTorch's, so there is no need to trace it
            with fakes.as_if_traced():
                return self.fake_model.rehearse(inputs, resizing)
        self._provider.heeds_handicaps = heeds_handicaps
        before = self._engine.graphs_traced
        tape = self.run(inputs, resizing)
        # The tracer holds on to tensors that a later step frees at once.
        return tape if self._engine.graphs_traced == before else self.run(inputs, resizing)

    def run(self, inputs: Inputs, resizing: Resizing) -> Tape:
        """One step in the private wrapper, which may have to trace."""

        def forward(recorder: MemoryRecorder, args: Any, kwargs: Any) -> Any:
            self._provider.tape = recorder.tape
            recorder.running_module = lambda: running_module(self._engine.last)
            return self._call(args, kwargs)

        return replace(self.fake_model.rehearse(inputs, resizing, forward), skips_rows=skips_rows(self._engine.last))
