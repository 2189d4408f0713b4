"""Carries the checkpoints of a model in PyTorch from step to step."""

from collections.abc import Hashable, Sequence
from typing import Any

from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import NOTHING
from ortlab._engine.recording import Recording
from ortlab._engine.run.choices import MAX_CHOICES, Choices
from ortlab._engine.run.program import GraphCall
from ortlab._step.plans import Checkpoints, Spec

from .choosing import choose, choose_by_name, complaint
from .modules import ModuleTree
from .recorded import RecordedSavings


class CheckpointChoices(Choices):
    """Which modules each call checkpoints, under one spec. A call that no step has shown yet gets "layers"."""

    def __init__(
        self, spec: Spec, modules: ModuleTree, solved: dict[tuple[int, Hashable], Checkpoints] | None = None
    ) -> None:
        super().__init__(spec)
        self.modules, self._solved = modules, solved or {}
        self._named, self._guess = choose_by_name(spec, modules.classes), choose_by_name("layers", modules.classes)

    @property
    def is_shared(self) -> bool:
        return self.is_budget and any(place for place, _ in self._solved)

    def rebuilt(self, *_: Any) -> Rebuilt:  # type: ignore[override]
        """The few regions of such a model are under the checkpoints with all the rest."""
        return NOTHING

    def _checkpoints(self, call: Recording, first: GraphCall) -> Checkpoints:
        found = self._solved.get(self._key(call, first)) if self._named is None else self._named
        call.has_guessed |= found is None
        return self._guess or {} if found is None else found

    def _key(self, call: Recording, first: GraphCall) -> tuple[int, Hashable]:
        """The call's first graph tells its mode and sizes."""
        return call.place * self.is_budget, (
            first.program,
            first.scope,
            *(first.sizes.values() if self._by_size else ()),
        )

    def solved_for(self, calls: Sequence[Recording]) -> tuple["CheckpointChoices", str]:
        """With the choice for a whole step in place of the guess, and what is wrong with the spec for that step."""
        savings = None if self._named is not None else RecordedSavings(calls, self.modules)
        if savings is None or not savings.tape.saves:
            return self, ""
        checkpoints = choose(self.spec, savings, savings.sizes)
        solved = dict(self._solved) if len(self._solved) < MAX_CHOICES else {}
        for call in calls:
            if first := next((each for each in call.events if isinstance(each, GraphCall)), None):
                solved[self._key(call, first)] = checkpoints
        return CheckpointChoices(self.spec, self.modules, solved), complaint(
            self.spec, savings, savings.sizes, checkpoints
        )

    def unshared(self) -> "CheckpointChoices":
        return CheckpointChoices(self.spec, self.modules)
