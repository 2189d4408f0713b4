"""Meets a spec such as "peak:4GB": rehearses each new size of call, and gives the engine an ordinary spec for it."""

import math
import operator
from typing import NamedTuple

import torch
from cachetools import LRUCache

from ortlab._base.errors import OrtlabError, first_line, warn
from ortlab._base.nested import Inputs, tensors_in
from ortlab._base.torch_internals import dispatch
from ortlab._base.torch_internals.autograd import NO_PASS, running_pass
from ortlab._engine import stopwatch
from ortlab._engine.engine import Engine
from ortlab._engine.forecast.forecast import Forecast
from ortlab._engine.forecast.timeline import UpdateCost
from ortlab._engine.recompute.solver import peak_problem
from ortlab._engine.recompute.spec import LAYERS, OFF, Budget, Peak, RecomputeSpec
from ortlab._step.units import format_bytes

from .fake_kernels import is_models_error, own_fault
from .fake_model import FakeModel
from .optimizers import optimizer_cost, optimizers_of
from .wrapper import Capture, WrapperRehearsal

Shapes = tuple[tuple[int, ...], ...]  # of a call's tensors
_MOST_KNOWN = 256
_NEARLY_AS_LARGE = 0.8  # of the elements of a known call, whose answer then serves


class PeakAnswer(NamedTuple):
    """How one size of call can stay within a peak."""

    spec: RecomputeSpec
    shared: RecomputeSpec  # if other calls share its backward pass: a budget, which holds for their sum
    note: str  # for the report
    problem: str  # why the peak cannot be met, or ""
    warning: str  # the same, for a call that runs all the same


class PeakPlanner:
    """Tells a wrapper's recompute policy which spec meets its peak. It does nothing under any other kind of spec."""

    def __init__(self, model: torch.nn.Module, engine: Engine, capture: Capture) -> None:
        self._model = model
        self._engine = engine
        self._capture = capture
        self._kind: object = None  # of the calls that the answers are for
        self._answers = LRUCache[Shapes, PeakAnswer](_MOST_KNOWN)
        self._rehearsal: WrapperRehearsal | None = None
        self._optimizer: UpdateCost | None = None
        self._has_shared_steps = False
        self._warned_of: Peak | None = None

    def set(self, spec: Peak, last_inputs: Inputs) -> None:
        """Raises, changing nothing, if the last call cannot meet this peak."""
        self._kind = None  # an optimizer may have been made since
        if (answer := self._answer(spec, last_inputs)).problem:
            raise ValueError(answer.problem)
        self._engine.set_recompute(spec, self._spec_for_step(answer))

    def before_call(self, inputs: Inputs, called_by_method: torch.nn.Module | None = None) -> list[str]:
        """For a call with gradients. Returns the notes for its report: in a running loop, nothing is refused.

        `called_by_method` is the module that gets the inputs, if a method such as `training_step` calls it.
        """
        spec = self._engine.options.recompute
        if not isinstance(spec, Peak) or running_pass() != NO_PASS:
            return []
        with dispatch.out_of_sight():
            if dispatch.foreign_state():
                return []
            if called_by_method is None or called_by_method is self._model:
                answer = self._answer(spec, inputs)
            else:  # the method itself is not rehearsed, since it may do anything, such as write a file
                answer = _unpredictable(spec, "a method calls the model's layers, and not the model itself")
        if answer.warning and spec != self._warned_of:
            self._warned_of = spec
            warn(answer.warning)
        # A method may go on to call more, so it gets the budget that holds for a sum.
        in_force = self._spec_for_step(answer) if called_by_method is None else answer.shared
        self._engine.recompute.meet_peak_with(in_force)
        return [answer.note]

    def _spec_for_step(self, answer: PeakAnswer) -> RecomputeSpec:
        self._has_shared_steps |= len(self._engine.steps.current()) > 1
        return answer.shared if self._has_shared_steps else answer.spec

    def _answer(self, spec: Peak, inputs: Inputs) -> PeakAnswer:
        tensors = tensors_in(inputs, enters_objects=True)
        model = self._model
        weights = [(id(each), each.dtype, each.device, each.requires_grad) for each in model.parameters()]
        devices = {each.device.type for each in (*model.parameters(), *tensors) if not each.is_meta}
        autocast = {each: torch.get_autocast_dtype(each) for each in devices if torch.is_autocast_enabled(each)}
        kind = spec, model.training, autocast, weights, [(each.dim(), each.dtype) for each in tensors], list(inputs[1])
        if kind != self._kind:
            self._kind = kind
            self._rehearsal = None
            self._answers.clear()
        shapes = tuple(tuple(each.shape) for each in tensors)
        if (answer := self._answers.get(shapes) or self._of_larger_call(shapes)) is None:
            with stopwatch.building():
                answer = self._answers[shapes] = self._rehearsed(spec, inputs)
        return answer

    def _of_larger_call(self, shapes: Shapes) -> PeakAnswer | None:
        elements = {each: sum(map(math.prod, each)) for each in (*self._answers, shapes)}
        for known in sorted(self._answers, key=elements.__getitem__):
            answer = self._answers[known]
            covers = all(all(map(operator.le, own, other)) for own, other in zip(shapes, known, strict=True))
            if covers and (elements[shapes] >= _NEARLY_AS_LARGE * elements[known] or answer.spec == OFF):
                return answer
        return None

    def _rehearsed(self, spec: Peak, inputs: Inputs) -> PeakAnswer:
        try:
            if self._rehearsal is None:
                self._rehearsal = WrapperRehearsal(FakeModel(self._model), self._engine.options, self._capture)
                self._optimizer = None
            if self._rehearsal.fake_model.quantized:
                return _unpredictable(spec, "quantized layers split each checkpoint")
            tape = self._rehearsal.rehearse(inputs)
            self._optimizer = self._optimizer or optimizer_cost(optimizers_of(self._model), self._rehearsal.fake_model)
        except OrtlabError as error:
            return _unpredictable(spec, first_line(error))
        except Exception as error:
            return _unpredictable(spec, self._models_error(inputs) or own_fault(error))
        forecast = Forecast(tape, "traced", self._optimizer)
        sizes = tape.sizes()
        found = forecast.spec_within(spec.limit, sizes)
        outcome = forecast.outcome(found, sizes)
        shared = Budget.of_bytes(outcome.stash_bytes + max(0, spec.limit - outcome.peak))
        state = f"{format_bytes(self._optimizer.state)} of" if self._optimizer.state else "no"
        peak = f"{format_bytes(outcome.peak)}, with {state} optimizer state"
        note = f"Recompute: for {spec}, this call's peak is predicted at {peak}."
        problem = peak_problem(spec, outcome.peak)
        warning = f"ortlab recomputes what it can, but {problem}" if problem else ""
        return PeakAnswer(found, shared, note, problem, warning)

    def _models_error(self, inputs: Inputs) -> str:
        """Why the plain model cannot be rehearsed either, or "". If the call itself is bad, it is about to say so."""
        try:
            FakeModel(self._model).rehearse(inputs)
        except Exception as error:
            return f"{type(error).__name__}: {first_line(error)}" if is_models_error(error) else ""
        return ""


def _unpredictable(spec: Peak, cause: str) -> PeakAnswer:
    problem = f"the peak of this call cannot be predicted ({cause})"
    text = f'{problem}, so "layers" stands in for {spec}, which may be exceeded'
    return PeakAnswer(LAYERS, LAYERS, f"Recompute: {text}.", problem, text)
