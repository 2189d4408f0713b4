"""What a wrapper holds beside the model's own state."""

from torch import nn

from ortlab._base.nested import Inputs
from ortlab._base.weak_table import WeakTable
from ortlab._engine.engine import Engine

from .boundaries import handler_for
from .rehearsal.peak_planner import PeakPlanner
from .second_derivatives import SecondDerivatives
from .tracer import Tracer
from .transitions import TransitionLog

STATE_SLOT = "_ortlab_state"
WRAPPER_MARK = "_is_ortlab_wrapper"  # a member of each wrapper's class


class State:
    """All that a wrapper has and its plain model has not. `wrap` makes it, and the wrapper holds it in a slot."""

    def __init__(self, model: nn.Module, engine: Engine) -> None:
        self.model = model
        self.engine = engine
        self.transitions = TransitionLog()
        self.tracer = Tracer(model, engine, handler_for, self.transitions, "first call")
        self.second_derivatives = SecondDerivatives()
        self.peaks: PeakPlanner | None = None  # the private wrapper of a rehearsal has none
        self.last_inputs: Inputs | None = None  # detached
        self.inputs = WeakTable[Inputs]()  # of a step's calls, by their logs

    def drop_traces(self) -> None:
        self.tracer = Tracer(self.model, self.engine, handler_for, self.transitions, "the model was wrapped again")


def is_wrapped(value: object) -> bool:
    return isinstance(value, nn.Module) and WRAPPER_MARK in vars(type(value))


def wrapped_part(model: nn.Module) -> str:
    """Python for the first wrapper inside it, such as `.base_model.model` or `[0]`, or "" if there is none."""
    path = next((path for path, module in model.named_modules() if is_wrapped(module)), "")
    return "".join(f"[{name}]" if name.isdigit() else f".{name}" for name in path.split(".") if name)


def state_of(wrapped: object) -> State:
    if not is_wrapped(wrapped):
        hint = "; call ortlab.wrap(model) first and use its result" if isinstance(wrapped, nn.Module) else ""
        if isinstance(wrapped, nn.Module) and (part := wrapped_part(wrapped)):
            hint = f"; give its part {part}, which is wrapped"
        raise TypeError(f"expected a wrapped model, got a plain {type(wrapped).__name__}{hint}")
    return getattr(wrapped, STATE_SLOT)
