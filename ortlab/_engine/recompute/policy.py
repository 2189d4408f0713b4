"""Keeps one wrapper's recompute spec in force: when it is solved again, and whether the user hears of a problem."""

from collections.abc import Hashable, Sequence

import torch
from cachetools import LRUCache

from ortlab._base.errors import warn
from ortlab._base.torch_internals.modules import has_its_modules
from ortlab._engine import stopwatch
from ortlab._engine.call_log import CallLog
from ortlab._engine.fitness import misfit_of

from .checkpoint_solver import CheckpointSolver
from .choices import Choices
from .modules import ModuleTree, module_classes
from .past_calls import CallSavings, uses_of
from .region_solver import RegionSolver
from .spec import LAYERS, OFF, Budget, Peak, PlanList, RecomputeSpec, check_patterns

_MOST_SPECS_FOR_A_PEAK = 64
_LONE_STEPS_TOLERATED = 1  # a critic's steps of several calls alternate with the generator's, in which it has one
_LAYERS_THAT_EVAL_MODE_CHANGES = "Dropout", "BatchNorm"


class RecomputePolicy:
    """The spec in force is the user's own or, for a peak, the one that meets it at the present size of call.

    A call guesses where its `choices` have no answer, and the policy then solves the spec for what the call has shown.
    """

    def __init__(self, model: torch.nn.Module, spec: RecomputeSpec, provider: str | None) -> None:
        self._model = model
        self.provider = provider
        self._check_patterns(spec)
        self._current = _SpecProgress(LAYERS if isinstance(spec, Peak) else spec, None, isinstance(spec, Peak))
        self._earlier = LRUCache[RecomputeSpec, _SpecProgress](_MOST_SPECS_FOR_A_PEAK)
        self._last_trained: CallLog | None = None  # the last call in train mode, with gradients
        self._first_weight: Hashable = None  # its device and dtype, and the provider, when the solver was picked

    @property
    def choices(self) -> Choices:
        return self._current.choices

    @property
    def spec(self) -> RecomputeSpec:
        """The spec in force, which is never a peak."""
        return self._current.choices.spec

    def set(self, spec: RecomputeSpec, last_step: Sequence[CallLog], for_peak: RecomputeSpec | None) -> None:
        """Raises, changing nothing, if the spec is wrong for the last step. `for_peak` meets a peak, if it is known."""
        self._check_patterns(spec)
        progress = self._start((for_peak or LAYERS) if isinstance(spec, Peak) else spec, isinstance(spec, Peak))
        if problem := progress.judge(last_step, self._last_trained):
            raise ValueError(problem)
        self._current = progress
        self._first_weight = self._kind_of_first_weight()
        self._earlier.clear()

    def meet_peak_with(self, spec: RecomputeSpec) -> None:
        """Calls of several sizes may alternate, so what was solved for each of their specs is kept."""
        if spec != self.spec:
            self.follow_weights()
            self._earlier[self.spec] = self._current
            self._current = self._earlier.get(spec) or self._start(spec, is_for_peak=True)

    def follow_weights(self) -> None:
        """A model may move to a GPU, or back, after it was wrapped, and then needs the other solver."""
        is_needed = self.spec != OFF or self._current.is_for_peak
        if is_needed and (kind := self._kind_of_first_weight()) != self._first_weight:
            self._current = self._start(self.spec, self._current.is_for_peak)
            self._first_weight = kind
            self._earlier.clear()

    def learn_from_call(self, call: CallLog) -> None:
        if call.context.training and call.grad_enabled and not call.is_rerun:
            self._last_trained = call
        if call.recompute.has_guessed:
            self._current.learn_from_call(call)

    def learn_from_step(self, calls: Sequence[CallLog], next_call: CallLog) -> None:
        self._current.learn_from_step(calls, next_call)
        next_call.recompute.choices = self.choices

    def _start(self, spec: RecomputeSpec, is_for_peak: bool) -> "_SpecProgress":
        misfit = None if spec == OFF else misfit_of(self._model, self.provider)
        modules = ModuleTree.of(self._model) if misfit and misfit.needs_checkpoints else None
        return _SpecProgress(spec, modules, is_for_peak)

    def _kind_of_first_weight(self) -> Hashable:
        first = next(torch.nn.Module.parameters(self._model), None)
        return None if first is None else (first.device, first.dtype, self.provider)

    def _check_patterns(self, spec: RecomputeSpec) -> None:
        if isinstance(spec, PlanList) and has_its_modules(self._model):
            check_patterns(spec, module_classes(self._model))


class _SpecProgress:
    """How far one spec has been solved. A budget holds for a whole step, so the calls of a step are solved together."""

    def __init__(self, spec: RecomputeSpec, modules: ModuleTree | None, is_for_peak: bool) -> None:
        self.choices = self._unsolved = Choices(spec, modules)
        self.is_for_peak = is_for_peak  # then the peak's own problems have been reported
        self._sharing: dict[int, CallLog] = {}  # the calls among which the budget is shared, by their place in a step
        self._lone_steps = 0  # in a row
        self._has_found_its_plans = False  # in some step
        self._has_warned = False

    def judge(self, last_step: Sequence[CallLog], last_trained: CallLog | None) -> str:
        """What is wrong with a new spec, or "". It may name plans of train mode after a step in eval mode."""
        if last_trained and _in_eval_mode(last_step) and not isinstance(self.choices.spec, Budget):
            in_training = self._solve([last_trained])
            self._solve(last_step)
            return "" if self._has_found_its_plans else in_training
        return self._solve(last_step)

    def learn_from_call(self, call: CallLog) -> None:
        """A call may be the whole step, so it is solved at once, unless more calls are known to follow."""
        if call.recompute.choices.spec == self.choices.spec and call.recompute.place == 0 and not self._sharing:
            call.recompute.has_guessed = False
            self._solve_or_warn([call], call)

    def learn_from_step(self, calls: Sequence[CallLog], next_call: CallLog) -> None:
        self._lone_steps = self._lone_steps + 1 if len(calls) == 1 else 0
        if self._sharing and self._lone_steps > _LONE_STEPS_TOLERATED:
            self.choices = self._unsolved
            self._sharing = {}
        if any(call.recompute.has_guessed and call.recompute.choices.spec == self.choices.spec for call in calls):
            # A budget that is solved for the largest calls so far holds for every mixture of smaller ones.
            known = self._sharing if len(calls) > 1 else {}
            largest = [call if call.recompute.has_guessed else known.get(call.recompute.place, call) for call in calls]
            self._solve_or_warn(largest, next_call)

    def _solve(self, calls: Sequence[CallLog]) -> str:
        """Solves the spec for these calls together. Returns what the user should hear of, or ""."""
        if (spec := self.choices.spec) == OFF:
            return ""
        with stopwatch.building():
            self.choices, problem = _solved_for(self.choices, calls)
        if isinstance(spec, Budget) and len(calls) > 1:
            self._sharing = {call.recompute.place: call for call in calls}
        if not isinstance(spec, Budget) and calls:
            self._has_found_its_plans |= not problem
            # Eval mode lacks some plans of train mode. Until a step has shown them, only their names can tell.
            if _in_eval_mode(calls) and (self._has_found_its_plans or _names_plans_of_train_mode(spec)):
                return ""
        return "" if self.is_for_peak else problem

    def _solve_or_warn(self, calls: Sequence[CallLog], noted_in: CallLog) -> None:
        if problem := self._solve(calls):
            noted_in.notes.append(f"Recompute: {problem}.")
            if not self._has_warned:
                self._has_warned = True
                warn(f"ortlab recomputes what it can, but {problem}")


def _solved_for(choices: Choices, calls: Sequence[CallLog]) -> tuple[Choices, str]:
    """The choices with the selection for these calls added, and what is wrong with the spec for them."""
    spec = choices.spec
    if choices.modules is None:
        places = {use: call.recompute.place for call in calls for use in uses_of(call).values()}
        in_ort = RegionSolver(list(places))
        selection = in_ort.choose(spec)
        return choices.with_rebuilt(selection, places), in_ort.problem(spec, selection)
    savings = CallSavings(calls, choices.modules)
    if not savings.tape.saves and choices.modules.checkpoints_for(spec) is None:
        return choices, ""
    in_pytorch = CheckpointSolver(savings, savings.sizes)
    checkpoints = in_pytorch.choose(spec)
    solved = choices.with_checkpoints(checkpoints, [call.recompute for call in calls])
    return solved, in_pytorch.problem(spec, checkpoints)


def _names_plans_of_train_mode(spec: RecomputeSpec) -> bool:
    return isinstance(spec, PlanList) and any(kind in text for text in spec for kind in _LAYERS_THAT_EVAL_MODE_CHANGES)


def _in_eval_mode(calls: Sequence[CallLog]) -> bool:
    return not any(call.context.training for call in calls)
