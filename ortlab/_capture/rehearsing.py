"""Rehearses the steps of a wrapper, on a private wrapper around a fake copy of the model."""

from typing import Any

from ortlab._base.nested import Inputs
from ortlab._base.torch_internals import fakes
from ortlab._engine.engine import Engine
from ortlab._engine.fitness import stays_in_pytorch
from ortlab._engine.options import Options
from ortlab._engine.providers.rehearsal import RehearsalProvider
from ortlab._engine.rehearsal.fake_model import FakeModel, Resizing
from ortlab._engine.tape import Tape

from . import calls
from .state import State


class WrapperRehearsal:
    """Keeps its traces and graphs from one rehearsal to the next. The user's own wrapper is not involved."""

    def __init__(self, fake_model: FakeModel, options: Options) -> None:
        self._fake_model = fake_model
        self.runs_in_ort = not stays_in_pytorch(fake_model.original)
        if self.runs_in_ort:
            model = fake_model.new_model()
            self._provider = RehearsalProvider(fake_model, options.provider)
            self._engine = Engine(model, self._provider, gradients=options.gradients, strict=options.strict)
            self._state = State(model, self._engine)

    def trace(self, inputs: Inputs, resizing: Resizing) -> None:
        """Makes the resized axes symbolic in the traces that later rehearsals share."""
        if self.runs_in_ort:
            self._in_wrapper(inputs, resizing)

    def rehearse(self, inputs: Inputs, resizing: Resizing) -> Tape:
        if not self.runs_in_ort:  # its operators are PyTorch's, so there is no need to trace it
            with fakes.as_if_traced():
                return self._fake_model.rehearse(inputs, resizing)
        before = self._engine.graphs_traced
        tape = self._in_wrapper(inputs, resizing)
        # The tracer holds on to tensors that a later step frees at once.
        return tape if self._engine.graphs_traced == before else self._in_wrapper(inputs, resizing)

    def _in_wrapper(self, inputs: Inputs, resizing: Resizing) -> Tape:
        def call(args: Any, kwargs: Any) -> Any:
            state = self._state
            return self._provider.follow(self._engine, lambda: calls.call_model(state, state.model, args, kwargs))

        return self._fake_model.rehearse_call(call, inputs, resizing)
