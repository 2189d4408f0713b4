"""Meets a spec such as "peak:4GB": rehearses each new size of call, and gives the engine an ordinary spec for it."""

import math
import operator
import warnings
from typing import NamedTuple

import torch

from ortlab._base.errors import OrtlabError, OrtlabWarning, user_stacklevel
from ortlab._base.nested import Inputs, tensors_in
from ortlab._base.torch_internals import dispatch
from ortlab._base.torch_internals.autograd import NO_PASS, running_pass
from ortlab._engine.engine import Engine
from ortlab._engine.recompute.complaints import peak_complaint
from ortlab._engine.recompute.spec import peak_limit_of
from ortlab._engine.rehearsal.forecast import Forecast
from ortlab._engine.rehearsal.optimizers import OptimizerCost, optimizer_cost, optimizers_of
from ortlab._engine.rehearsal.understudy import Understudy
from ortlab._step.plans import Spec
from ortlab._step.units import format_bytes

from .rehearsing import WrapperRehearsal

Shapes = tuple[tuple[int, ...], ...]  # of a call's tensors
_MOST_KNOWN = 256
_NEARLY_AS_LARGE = 0.8  # of the elements of a known call, whose answer then serves


class PeakAnswer(NamedTuple):
    """To a peak, for one size of call."""

    spec: Spec
    shared: Spec  # if other calls share its backward pass: a budget, which holds for their sum
    note: str
    complaint: str = ""


class PeakPlanner:
    """Each wrapper has one. It does nothing unless the spec is a peak."""

    def __init__(self, model: torch.nn.Module, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._kind: object = None  # of the calls that the answers are for
        self._answers: dict[Shapes, PeakAnswer] = {}
        self._rehearsal: WrapperRehearsal | None = None
        self._optimizer = OptimizerCost()
        self._has_shared_steps = False
        self._complained_of: Spec = ""

    def set(self, spec: Spec, last_inputs: Inputs) -> None:
        """Raises, changing nothing, if the last call cannot meet this peak."""
        self._kind = None  # an optimizer may have been made since
        if (answer := self._answer(spec, last_inputs)).complaint:
            raise ValueError(answer.complaint)
        self._engine.set_recompute(spec, self._spec_for_step(answer))

    def before_call(self, inputs: Inputs) -> list[str]:
        """For a call with gradients. Returns the notes for its report: in a running loop, nothing is refused."""
        spec = self._engine.options.recompute
        if peak_limit_of(spec) is None or running_pass() != NO_PASS:
            return []
        with dispatch.out_of_sight():
            if dispatch.foreign_state():
                return []
            answer = self._answer(spec, inputs)
        if answer.complaint and spec != self._complained_of:
            self._complained_of = spec
            message = f"ortlab recomputes what it can, but {answer.complaint}"
            warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())
        self._engine.meet_peak_with(self._spec_for_step(answer))
        return [answer.note]

    def _spec_for_step(self, answer: PeakAnswer) -> Spec:
        self._has_shared_steps |= len(self._engine.steps.current()) > 1
        return answer.shared if self._has_shared_steps else answer.spec

    def _answer(self, spec: Spec, inputs: Inputs) -> PeakAnswer:
        tensors, model = tensors_in(inputs, enters_objects=True), self._model
        weights = [(id(each), each.dtype, each.device, each.requires_grad) for each in model.parameters()]
        modes = model.training, torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        kind = spec, modes, weights, [(each.dim(), each.dtype) for each in tensors], list(inputs[1])
        if kind != self._kind or len(self._answers) >= _MOST_KNOWN:
            self._kind, self._answers, self._rehearsal = kind, {}, None
        shapes = tuple(tuple(each.shape) for each in tensors)
        if (answer := self._answers.get(shapes) or self._of_larger_call(shapes)) is None:
            answer = self._answers[shapes] = self._rehearsed(spec, inputs)
        return answer

    def _of_larger_call(self, shapes: Shapes) -> PeakAnswer | None:
        def elements(each: Shapes) -> int:
            return sum(map(math.prod, each))

        for known in sorted(self._answers, key=elements):
            answer, is_near = self._answers[known], elements(shapes) >= _NEARLY_AS_LARGE * elements(known)
            covers = all(all(map(operator.le, own, other)) for own, other in zip(shapes, known, strict=True))
            if covers and (is_near or answer.spec == "off"):
                return answer
        return None

    def _rehearsed(self, spec: Spec, inputs: Inputs) -> PeakAnswer:
        limit = peak_limit_of(spec)
        assert limit is not None
        try:
            if self._rehearsal is None:
                understudy = Understudy(self._model)
                costs = (optimizer_cost(each, understudy) for each in optimizers_of(self._model))
                self._optimizer, self._rehearsal = (
                    sum(costs, OptimizerCost()),
                    WrapperRehearsal(understudy, self._engine.options),
                )
            tape = self._rehearsal.rehearse(inputs)
        except Exception as error:  # if the call itself is bad, it is about to say so
            cause = str(error) if isinstance(error, OrtlabError) else f"{type(error).__name__}: {error}"
            problem = f"the peak of this call cannot be predicted ({cause.splitlines()[0]})"
            return PeakAnswer("layers", "layers", f'Recompute: {problem}, so "layers" stands in for {spec}.', problem)
        forecast, sizes = Forecast(tape, "traced", self._optimizer), tape.sizes()
        found = forecast.spec_within(limit, sizes)
        outcome = forecast.outcome(found, sizes)
        shared = f"{outcome.stash_bytes + max(0, limit - outcome.peak):.0f}B"
        counted = (
            f"with {format_bytes(self._optimizer.state)} of optimizer state"
            if self._optimizer.state
            else "with no optimizer state"
        )
        note = f"Recompute: for {spec}, this call's peak is predicted at {format_bytes(outcome.peak)}, {counted}."
        return PeakAnswer(found, shared, note, peak_complaint(spec, limit, outcome.peak))
