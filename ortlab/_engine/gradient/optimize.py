"""Optimizes a joint graph, once, before it is cut.

ORT's own optimizer stays off: some of its fusions change results, and it loses track of where nodes came from.
"""

from ortlab._ir.builder import Builder
from ortlab._ir.precision import HALF

from .fusions import drop_copies, drop_spare_results
from .kernels import write_out_kernels
from .rewriting import Rewriter
from .storage import convert_just_in_time, move_conversions


def optimize(g: Builder, writes_out_kernels: bool) -> dict[str, str]:
    """Returns what became of each value that was replaced."""
    rewriter = Rewriter(g)
    changes = [drop_copies, *g.regime.provider.passes]
    if any(each.dtype in HALF for each in g.graph.types.values()):
        changes.append(move_conversions)
    for change in *changes, drop_copies, drop_spare_results:
        rewriter.apply(change)
    if writes_out_kernels:
        write_out_kernels(rewriter)
    convert_just_in_time(g.graph)
    return {name: rewriter.current(name) for name in rewriter.aliases}
