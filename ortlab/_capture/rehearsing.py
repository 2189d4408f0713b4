"""Rehearses the steps of a wrapper, on a private wrapper around an understudy's model."""

from ortlab._base.nested import Inputs
from ortlab._base.torch_internals import fakes
from ortlab._engine.fitness import stays_in_pytorch
from ortlab._engine.options import Options
from ortlab._engine.rehearsal.regions import RehearsalEngine
from ortlab._engine.rehearsal.understudy import Resizing, Understudy
from ortlab._engine.tape import Tape

from . import calls
from .state import State
from .tracer import Tracer
from .transitions import TransitionLog


class WrapperRehearsal:
    """Keeps its traces and graphs from one rehearsal to the next. The user's own wrapper is not involved."""

    def __init__(self, understudy: Understudy, options: Options) -> None:
        self._understudy, self._state = understudy, None
        if not stays_in_pytorch(understudy.original):
            model = understudy.new_model()
            engine = RehearsalEngine(model, understudy, options)
            self._state = State(model, engine, Tracer(model, engine), TransitionLog())

    @property
    def runs_in_ort(self) -> bool:
        return self._state is not None

    def rehearse(self, inputs: Inputs, resizing: Resizing | None = None) -> Tape:
        if (state := self._state) is None:  # its operators are PyTorch's, so there is no need to trace it
            with fakes.as_if_traced():
                return self._understudy.rehearse(inputs, resizing)
        return self._understudy.rehearse_call(
            lambda args, kwargs: calls.call_model(state, state.model, args, kwargs), inputs, resizing or {}
        )
