"""Optimizes a joint graph, once, before it is cut.

ORT's own optimizer stays off: some of its fusions change results, and it loses track of where nodes came from.
"""

from ortlab._ir.builder import Builder
from ortlab._ir.precision import HALF

from .convolutions import speed_up_convolution
from .fusions import FUSIONS, drop_copies, drop_spare_results
from .kernels import replace_slow_kernel
from .portable import make_portable
from .rewriting import Rewriter
from .storage import convert_just_in_time, move_conversions


def optimize(g: Builder, portable: bool, for_file: bool) -> dict[str, str]:
    """Returns what became of each value that was replaced."""
    rewriter = Rewriter(g)
    changes = [drop_copies, *FUSIONS, replace_slow_kernel]
    if not for_file:  # blocked channels suit only this processor
        changes.append(speed_up_convolution)
    if any(each.dtype in HALF for each in g.graph.types.values()):
        changes.append(move_conversions)
    for change in *changes, drop_copies, drop_spare_results:
        rewriter.apply(change)
    if portable:
        make_portable(rewriter)
    convert_just_in_time(g.graph)
    return {name: rewriter.current(name) for name in rewriter.aliases}
