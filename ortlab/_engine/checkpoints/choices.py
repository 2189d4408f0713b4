"""Carries the checkpoints of a model in PyTorch from step to step."""

from collections.abc import Hashable, Sequence

from ortlab._engine.recording import Recording
from ortlab._engine.run.choices import MAX_CHOICES, Choices
from ortlab._engine.run.program import GraphCall
from ortlab._step.plans import Checkpoints, Spec

from .choosing import choose, choose_by_name, choose_layers, complaint
from .modules import ModuleTree
from .recorded import RecordedSavings


class CheckpointChoices(Choices):
    """For a model in PyTorch: which modules each call checkpoints. Its few regions, if it has any, rebuild nothing."""

    def __init__(self, spec: Spec, modules: ModuleTree, solved: dict[Hashable, Checkpoints] | None = None) -> None:
        super().__init__(spec)
        self._modules, self._solved = modules, solved or {}
        self._named = choose_by_name(spec, modules.classes)  # None for a spec that needs solving
        self._guess = choose_layers(modules.classes)

    def _checkpoints(self, call: Recording, first: GraphCall) -> Checkpoints:
        if self._named is not None:
            return self._named
        if (solved := self._solved.get(self._key(call, first))) is not None:
            return solved
        call.has_guessed = True
        return self._guess

    def _key(self, call: Recording, first: GraphCall) -> Hashable:
        """The call's first graph tells its mode and sizes."""
        place = call.place if self.is_budget else 0
        sizes = tuple(first.sizes.values()) if self._depends_on_sizes else ()
        return place, first.program, first.scope, sizes

    def solved_for(self, calls: Sequence[Recording]) -> tuple["CheckpointChoices", str]:
        savings = RecordedSavings(calls, self._modules) if self._named is None else None
        if savings is None or not savings.tape.saves:
            return self, ""
        checkpoints = choose(self.spec, savings, savings.sizes)
        solved = dict(self._solved) if len(self._solved) < MAX_CHOICES else {}
        for call in calls:
            if first := next((each for each in call.events if isinstance(each, GraphCall)), None):
                solved[self._key(call, first)] = checkpoints
        problem = complaint(self.spec, savings, savings.sizes, checkpoints)
        return CheckpointChoices(self.spec, self._modules, solved), problem
