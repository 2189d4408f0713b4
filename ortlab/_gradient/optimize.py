"""Optimizes a joint graph, once, before it is cut.

ORT's own optimizer stays off: some of its fusions change results, and it loses track of where nodes came from.
"""

from .._lower.builder import Builder
from .fusions import FUSIONS, drop_copies
from .kernels import replace_slow_kernel
from .rewriting import Rewriter


def optimize(g: Builder) -> dict[str, str]:
    """Returns what became of each value that was replaced."""
    rewriter = Rewriter(g)
    for change in drop_copies, *FUSIONS, replace_slow_kernel, drop_copies:
        rewriter.apply(change)
    return {name: rewriter.current(name) for name in rewriter.aliases}
