"""How much of a step was spared by leaving out rows that change nothing."""

from collections import Counter
from collections.abc import Sequence

from .blocks import patterns_of
from .step import Phase, Step, StepNode

_MOST_MODULES = 3


def skipped_share(nodes: Sequence[StepNode], phase: Phase | None = None) -> float:
    """Of the FLOPs that these nodes would have had on all rows."""
    own = [node for node in nodes if phase in (None, node.phase)]
    skipped = sum(node.skipped_flops for node in own)
    return skipped / (skipped + sum(node.flops for node in own)) if skipped else 0.0


def shares_in_words(nodes: Sequence[StepNode]) -> str:
    """Such as "51% of forward and 48% of backward", or "" if nothing was skipped."""
    phases: tuple[Phase, ...] = "forward", "backward"
    shares = {phase: skipped_share(nodes, phase) for phase in phases}
    return " and ".join(f"{share:.0%} of {phase}" for phase, share in shares.items() if share >= 0.005)


def skipping_in_words(step: Step) -> str:
    """A sentence that says how much was skipped and where, or ""."""
    if not (shares := shares_in_words(step.nodes)):
        return ""
    patterns, by_module = patterns_of(step.modules, step.modules), Counter[str]()
    for node in step.nodes:
        by_module[patterns.get(node.module, node.module) or step.model] += node.skipped_flops
    places = ", ".join(module for module, flops in by_module.most_common(_MOST_MODULES) if flops)
    return f"Rows that change nothing, such as padding, were skipped: {shares} FLOPs, most of them in {places}."
