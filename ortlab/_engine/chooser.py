"""Solves a recompute spec anew whenever a call or a whole step has shown runs that it did not know."""

import warnings
from collections.abc import Sequence

from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._step.plans import Spec

from .recompute.choosing import choose, complaint
from .recording import Recording
from .run.choices import Choices, uses_of

_LONE_STEPS_TOLERATED = 1  # a critic's steps of several calls alternate with the generator's, in which it has one


class Chooser:
    """An engine has one for its present spec."""

    def __init__(self, spec: Spec) -> None:
        self.choices = Choices(spec)
        self._largest: dict[int, Recording] = {}  # by place: the calls for which a shared budget was solved
        self._lone_steps = 0  # in a row
        self._has_complained = False

    def settle(self, calls: Sequence[Recording]) -> str:
        """Solves the spec for these calls together. Returns what is wrong with it for them, or ""."""
        spec = self.choices.spec
        places = {use: call.place for call in calls for use in uses_of(call).values()} if spec != "off" else {}
        if not places:
            return ""
        selection = choose(spec, list(places))
        self.choices = self.choices.settled(places, selection)
        if len(calls) > 1:
            self._largest = {call.place: call for call in calls}
        return complaint(spec, list(places), selection)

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
