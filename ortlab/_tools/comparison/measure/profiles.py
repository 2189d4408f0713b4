"""Sets the profile of a wrapped step beside that of the plain one, module by module."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ortlab._step.blocks import patterns_of
from ortlab._step.step import Step, StepNode
from ortlab._tools.comparison.findings import ModuleTime

_LEFT = "{} (in PyTorch)"


def by_module(plain: Sequence[Step], wrapped: Step) -> list[ModuleTime]:
    """`plain` is several profiles of one step; as in ORT's, the quickest run of each operator counts.

    ORT's profiler does not see work that was left in PyTorch, which is taken to cost what it does in the plain step.
    """
    alike = [step.nodes for step in plain if len(step.nodes) == len(plain[0].nodes)]
    nodes = tuple(min(runs, key=lambda node: node.seconds or 0) for runs in zip(*alike, strict=True))
    quickest = _seconds(replace(plain[0], nodes=nodes))
    pytorch: dict[str, dict[str, float]] = defaultdict(dict)
    for (module, op), seconds in quickest.items():
        pytorch[module][op] = seconds
    ortlab: dict[str, dict[str, float]] = defaultdict(dict)
    for (module, op), seconds in _seconds(wrapped).items():
        ortlab[module][op] = seconds
    calls = Counter(key for key, node in _keyed(plain[0]) if node.phase == "forward")
    left = Counter(key for key, node in _keyed(wrapped) if node.phase == "forward" and node.seconds is None)
    for (module, op), count in left.items():
        if (module, op) in calls:
            ortlab[module][_LEFT.format(op)] = quickest[module, op] * min(1, count / calls[module, op])
    rows = [ModuleTime(module, pytorch[module], ortlab[module]) for module in {**pytorch, **ortlab}]
    return sorted(rows, key=lambda row: -abs(row.change))


def _seconds(step: Step) -> dict[tuple[str, str], float]:
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for key, node in _keyed(step):
        if node.seconds is not None:
            totals[key] += node.seconds
    return totals


def _keyed(step: Step) -> Iterator[tuple[tuple[str, str], StepNode]]:
    """PyTorch's backward nodes go under the name of their forward operator."""
    forward = {node.id: node.op for node in step.nodes if node.phase == "forward"}
    patterns = patterns_of(step.modules, step.modules)
    for node in step.nodes:
        op = node.op if node.runs_in == "ort" else forward.get(node.counterpart or "", node.op)
        yield (patterns.get(node.module, node.module) or step.model, op), node
