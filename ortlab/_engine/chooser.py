"""Decides when a recompute spec is solved again, for which calls, and whether the user hears what is wrong with it."""

import warnings
from collections.abc import Sequence

from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._step.plans import Spec

from .checkpoints.choices import CheckpointChoices
from .checkpoints.modules import ModuleTree
from .recompute.spec import entries_of
from .recording import Recording
from .run.choices import Choices, RegionChoices

_LONE_STEPS_TOLERATED = 1  # a critic's steps of several calls alternate with the generator's, in which it has one
_LAYERS_THAT_EVAL_MODE_CHANGES = "Dropout", "BatchNorm"


class Chooser:
    """An engine has one for its present spec.

    Its `choices` answer a running call, and guess for what they do not know. After a guess, the chooser has them solved
    again. A budget holds for a whole step, so if that has several calls, they are solved together and share it.
    """

    def __init__(self, spec: Spec, in_pytorch: ModuleTree | None, is_for_peak: bool) -> None:
        """`in_pytorch` is given for a model that ORT cannot run. A spec that stands for a peak was judged as that."""
        self._spec, self._in_pytorch, self._is_for_peak = spec, in_pytorch, is_for_peak
        self.choices = self._unsolved()
        self._sharing: dict[int, Recording] = {}  # the calls among which the budget is shared, by their place in a step
        self._lone_steps = 0  # in a row
        self._has_found_its_plans = False  # in some step
        self._has_warned = False

    def _unsolved(self) -> Choices:
        return CheckpointChoices(self._spec, self._in_pytorch) if self._in_pytorch else RegionChoices(self._spec)

    def judge(self, last_step: Sequence[Recording], last_trained: Recording | None) -> str:
        """Solves a new spec for the last step. Returns what is wrong with it, or "".

        Its plans may be those of train mode, though the last step was in eval mode.
        """
        if last_trained and _in_eval_mode(last_step) and not self.choices.is_budget:
            in_training = self._solve([last_trained])
            self._solve(last_step)
            return "" if self._has_found_its_plans else in_training
        return self._solve(last_step)

    def learn_from_call(self, call: Recording) -> None:
        """A call may be the whole step, so it is solved at once, unless more calls are known to follow."""
        if call.choices.spec == self._spec and call.place == 0 and not self._sharing:
            call.has_guessed = False
            self._solve_or_warn([call], call)

    def learn_from_step(self, calls: Sequence[Recording], next_call: Recording) -> None:
        self._lone_steps = self._lone_steps + 1 if len(calls) == 1 else 0
        if self._sharing and self._lone_steps > _LONE_STEPS_TOLERATED:
            self.choices, self._sharing = self._unsolved(), {}
        if any(call.has_guessed and call.choices.spec == self._spec for call in calls):
            # A budget that is solved for the largest calls so far holds for every mixture of smaller ones.
            known = self._sharing if len(calls) > 1 else {}
            largest = [call if call.has_guessed else known.get(call.place, call) for call in calls]
            self._solve_or_warn(largest, next_call)

    def _solve(self, calls: Sequence[Recording]) -> str:
        """Solves the spec for these calls together. Returns what is wrong with it for them, or ""."""
        self.choices, problem = self.choices.solved_for(calls)
        if self.choices.is_budget:
            if len(calls) > 1:
                self._sharing = {call.place: call for call in calls}
        elif calls:
            self._has_found_its_plans |= not problem
            if _in_eval_mode(calls) and self._may_have_its_plans_in_training():
                return ""
        return "" if self._is_for_peak else problem

    def _may_have_its_plans_in_training(self) -> bool:
        """Eval mode lacks some plans of train mode. Until a step has shown them, only their names can tell."""
        names = [entry.name for entry in entries_of(self._spec)]
        return self._has_found_its_plans or any(
            layer in name for name in names for layer in _LAYERS_THAT_EVAL_MODE_CHANGES
        )

    def _solve_or_warn(self, calls: Sequence[Recording], noted_in: Recording) -> None:
        if problem := self._solve(calls):
            noted_in.notes.append(f"Recompute: {problem}.")
            if not self._has_warned:
                self._has_warned = True
                message = f"ortlab recomputes what it can, but {problem}"
                warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())


def _in_eval_mode(calls: Sequence[Recording]) -> bool:
    return not any(call.training for call in calls)
