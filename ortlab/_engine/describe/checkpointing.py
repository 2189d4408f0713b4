"""Puts PyTorch's checkpoints into a described step: what they keep in place of the stash, and what runs again."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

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


def with_checkpoints(
    nodes: Sequence[StepNode], groups: Sequence[NodeGroup], savings: CallSavings, checkpoints: Checkpoints
) -> tuple[StepNode, ...]:
    by_step: dict[Work, list[StepNode]] = {}
    for group in groups:
        by_step.setdefault(group.at.work, []).extend(group.forward)
    held = Counter[Work]()
    for at, size in savings.held_by_operation(checkpoints, savings.sizes).items():
        held[savings.steps[at]] += size
    stashed = {node.id: 0 if at else held[key] for key in savings.steps for at, node in enumerate(by_step.get(key, ()))}
    again: dict[str, list[StepNode]] = {}  # for each forward node, all that its checkpoint repeats
    for call, keeps_products in savings.calls_under(checkpoints):
        operations = savings.tape.operations
        steps = (savings.steps[at] for at in savings.repeated_in(call) if not (keeps_products and operations[at].flops))
        own = [node for key in dict.fromkeys(steps) for node in by_step.get(key, ())]
        again |= dict.fromkeys((node.id for at in call.operations for node in by_step.get(savings.steps[at], ())), own)
    result = []
    for node in nodes:
        if node.phase == "backward" and (due := again.get(node.counterpart or "")):
            result += _second_run(due, node.backward_pass)
            due.clear()
        result.append(replace(node, stashed_bytes=stashed[node.id]) if node.id in stashed else node)
    return tuple(result)


def _second_run(nodes: Sequence[StepNode], backward_pass: int) -> list[StepNode]:
    ids = {node.id: f"{node.id}/again" for node in nodes}
    found = []
    for node in nodes:
        inputs = tuple(ids[each] for each in node.inputs if each in ids)
        found.append(repeated(node, id=ids[node.id], inputs=inputs, backward_pass=backward_pass))
    return found


def checkpoints_in_words(checkpoints: Checkpoints) -> str:
    """For the report."""
    patterns = fold_own_numbers(checkpoints)
    parts = []
    for keeps, how in (False, ""), (True, ", keeping the results of their products"):
        counts = Counter(patterns[path] or "the whole model" for path, own in checkpoints.items() if own == keeps)
        names = [name if count == 1 else f"{name} ({count})" for name, count in counts.items()]
        if names:
            parts.append(first_few(names, 4) + how)
    return f"PyTorch ran the recompute, not ORT: torch.utils.checkpoint is around {'; and '.join(parts)}."
