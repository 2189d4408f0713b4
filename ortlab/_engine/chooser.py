"""Solves a recompute spec anew whenever a call or a whole step has shown runs that it did not know."""

import warnings
from collections.abc import Sequence

from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._step.plans import Spec

from .checkpoints.choices import CheckpointChoices
from .checkpoints.modules import ModuleTree
from .recompute.spec import entries_of
from .recording import Recording
from .run.choices import Choices

_ONLY_IN_TRAINING = "Dropout", "BatchNorm"
_LONE_STEPS_TOLERATED = 1  # a critic's steps of several calls alternate with the generator's, in which it has one


class Chooser:
    """An engine has one for its present spec."""

    def __init__(self, spec: Spec, in_pytorch: ModuleTree | None, is_for_peak: bool) -> None:
        """`in_pytorch` is given for a model that ORT cannot run. A spec that stands for a peak was judged as that."""
        self.choices = CheckpointChoices(spec, in_pytorch) if in_pytorch else Choices(spec)
        self._largest: dict[int, Recording] = {}  # by place: the calls for which a shared budget was solved
        self._lone_steps = 0  # in a row
        self._has_complained, self._is_for_peak = False, is_for_peak
        self._has_met_its_plans = False  # in some step
        self._names_training_plans = any(word in each.name for each in entries_of(spec) for word in _ONLY_IN_TRAINING)

    def settle(self, calls: Sequence[Recording]) -> str:
        """Solves the spec for these calls together. Returns what is wrong with it for them, or ""."""
        self.choices, problem = self.choices.solved_for(calls)
        if len(calls) > 1:
            self._largest = {call.place: call for call in calls}
        return "" if self._is_for_peak else self._unless_of_other_mode(problem, calls)

    def judge(self, last_step: Sequence[Recording], last_trained: Recording | None) -> str:
        """For a new spec. Its plans may be those of train mode, though the last step was in eval mode."""
        if last_trained and not any(call.training for call in last_step) and not self.choices.is_budget:
            in_training = self.settle([last_trained])
            self.settle(last_step)
            return "" if self._has_met_its_plans else in_training
        return self.settle(last_step)

    def _unless_of_other_mode(self, problem: str, calls: Sequence[Recording]) -> str:
        """Eval mode lacks some plans of train mode, so there an unknown plan need not be a mistake."""
        if self.choices.is_budget or not calls:
            return problem
        self._has_met_its_plans |= not problem
        may_be_of_training = self._has_met_its_plans or self._names_training_plans
        return "" if may_be_of_training and not any(call.training for call in calls) else problem

    def learn_from_call(self, call: Recording) -> None:
        """A call may be the whole step, so it is solved at once, unless more calls are known to follow."""
        if call.choices.spec == self.choices.spec and call.place == 0 and not self.choices.is_shared:
            call.has_guessed = False
            self._settle_or_warn([call], call)

    def learn_from_step(self, calls: Sequence[Recording], next_call: Recording) -> None:
        self._lone_steps = self._lone_steps + 1 if len(calls) == 1 else 0
        if self.choices.is_shared and self._lone_steps > _LONE_STEPS_TOLERATED:
            self.choices, self._largest = self.choices.unshared(), {}
        if any(call.has_guessed and call.choices.spec == self.choices.spec for call in calls):
            # A budget that is solved for the largest calls so far holds for every mixture of smaller ones.
            known = self._largest if len(calls) > 1 else {}
            self._settle_or_warn(
                [call if call.has_guessed else known.get(call.place, call) for call in calls], next_call
            )

    def _settle_or_warn(self, calls: Sequence[Recording], noted_in: Recording) -> None:
        if problem := self.settle(calls):
            noted_in.notes.append(f"Recompute: {problem}.")
            if not self._has_complained:
                self._has_complained = True
                message = f"ortlab recomputes what it can, but {problem}"
                warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())
