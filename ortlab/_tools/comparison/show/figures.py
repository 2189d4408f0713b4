"""Every figure that the findings have data for."""

from matplotlib.figure import Figure

from ortlab._tools.comparison.records import Findings

from .memory_figures import draw_memory, draw_recompute, draw_timeline
from .series_figures import draw_sweep, draw_training
from .time_figures import draw_modules, draw_time

_DRAWERS = {
    "time": draw_time,
    "memory": draw_memory,
    "timeline": draw_timeline,
    "recompute": draw_recompute,
    "modules": draw_modules,
    "sweep": draw_sweep,
    "training": draw_training,
}


def draw_all(findings: Findings) -> dict[str, Figure]:
    return {name: figure for name, draw in _DRAWERS.items() if (figure := draw(findings))}
