"""Puts PyTorch's checkpoints into a described step: what they keep in place of the stash, and what runs again."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ortlab._base.lists import added_up
from ortlab._engine.call_log import CallLog
from ortlab._engine.recompute.checkpoint_solver import CheckpointSolver
from ortlab._engine.recompute.past_calls import CallSavings
from ortlab._engine.recompute.spec import OFF, RecomputeSpec
from ortlab._step.blocks import fold_own_numbers
from ortlab._step.plans import Checkpoints
from ortlab._step.step import StepNode
from ortlab._step.times import Work
from ortlab._step.units import first_few

from .facts import ModelFacts
from .groups import NodeGroup, repeated


class CheckpointedCalls:
    """The calls of one model in PyTorch that share a spec. Made for one description or one plan table."""

    def __init__(self, model: ModelFacts, calls: Sequence[CallLog], spec: RecomputeSpec | None) -> None:
        """Without a spec, their checkpoints are those that they ran under."""
        self.model = model
        self._calls = calls
        if spec is None:
            self.checkpoints: Checkpoints = {
                path: keeps for call in calls for path, keeps in (call.recompute.checkpoints or {}).items()
            }
        else:
            self.checkpoints = {} if spec == OFF else self.solver.choose(spec)

    @functools.cached_property
    def savings(self) -> CallSavings:
        assert self.model.tree is not None
        return CallSavings(self._calls, self.model.tree)

    @functools.cached_property
    def solver(self) -> CheckpointSolver:
        return CheckpointSolver(self.savings, self.savings.sizes)

    def drawn_into(self, nodes: Sequence[StepNode], groups: Sequence[NodeGroup]) -> tuple[StepNode, ...]:
        savings = self.savings
        by_step: dict[Work, list[StepNode]] = defaultdict(list)
        for group in groups:
            by_step[group.at.work] += group.forward
        by_operation = savings.held_by_operation(self.checkpoints, savings.sizes)
        held = added_up((savings.steps[at], size) for at, size in by_operation.items())
        stashed = {node.id: 0 if at else held[key] for key in savings.steps for at, node in enumerate(by_step[key])}
        again: dict[str, list[StepNode]] = {}  # for each forward node, all that its checkpoint repeats
        for call, keeps_products in savings.calls_under(self.checkpoints):
            run = (at for at in savings.repeated_in(call) if not (keeps_products and savings.tape.operations[at].flops))
            own = [node for key in dict.fromkeys(savings.steps[at] for at in run) for node in by_step[key]]
            again |= dict.fromkeys((node.id for at in call.operations for node in by_step[savings.steps[at]]), own)
        result = []
        for node in nodes:
            if node.phase == "backward" and (due := again.get(node.counterpart or "")):
                ids = {each.id: f"{each.id}/again" for each in due}
                for each in due:
                    inputs = tuple(ids[name] for name in each.inputs if name in ids)
                    result.append(repeated(each, id=ids[each.id], inputs=inputs, backward_pass=node.backward_pass))
                due.clear()
            result.append(replace(node, stashed_bytes=stashed[node.id]) if node.id in stashed else node)
        return tuple(result)

    def note(self) -> str:
        """For the report, or "" if nothing runs again."""
        rebuilt = self.savings.calls_under(self.checkpoints) if self.checkpoints else []
        paths = {self.model.path(call.path): keeps for call, keeps in rebuilt}
        patterns = fold_own_numbers(paths)
        parts = []
        for keeps, how in (False, ""), (True, ", keeping the results of their products"):
            counts = Counter(patterns[path] or "the whole model" for path, own in paths.items() if own == keeps)
            if names := [name if count == 1 else f"{name} ({count})" for name, count in counts.items()]:
                parts.append(first_few(names, 4) + how)
        places = "; and ".join(parts)
        return places and f"PyTorch ran the recompute, not ORT: torch.utils.checkpoint is around {places}."
