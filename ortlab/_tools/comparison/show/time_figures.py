"""How long a step takes, and in which modules."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import CARETRIGHT
from matplotlib.patches import Patch

from ortlab._step.units import format_seconds
from ortlab._tools.comparison.records import Entry, Findings
from ortlab._tools.comparison.speed import typical

from .style import INK, PYTORCH, drawing, in_seconds, looks, short
from .summary import largest

_SHADES: tuple[dict[str, Any], ...] = (
    {"alpha": 1.0},
    {"alpha": 0.55},
    {"alpha": 0.25},
    {"alpha": 0.8, "fill": False, "hatch": "/////"},
)
_MOST_MODULES = 6


def bar_size(count: int) -> tuple[float, float]:
    return 4.9, max(1.9, 1.0 + 0.4 * count)


def stacked_bars(
    axes: Axes, findings: Findings, entries: list[Entry], parts: dict[str, list[float]]
) -> list[Patch | Line2D]:
    """One bar a contender, in shades of its colour. Returns the handles for a legend."""
    colors = [looks(findings.entries)[entry.name][0] for entry in entries]
    left = np.zeros(len(entries))
    handles: list[Patch | Line2D] = []
    for (name, sizes), shade in zip(parts.items(), _SHADES, strict=False):
        if sum(sizes) > 0.005 * sum(map(sum, parts.values())):
            axes.barh(range(len(entries)), sizes, 0.58, left, color=colors, edgecolor=colors, linewidth=0, **shade)
            handles.append(Patch(color=INK, linewidth=0, label=name, **shade))
        left += sizes
    axes.set_yticks(range(len(entries)), [_two_lines(entry.name) for entry in entries])
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    return handles


def _two_lines(name: str) -> str:
    return "\n".join(short(line, 22) for line in name.split(" ", 1)) if len(name) > 14 else name


def label_ends(axes: Axes, labels: list[str]) -> None:
    for row, label in enumerate(labels):
        axes.annotate(label, (1, row), (6, 0), axes.get_yaxis_transform(), "offset points", va="center", weight="bold")


def draw_time(findings: Findings) -> Figure:
    entries = findings.finished
    with drawing("Time of a step", bar_size(len(entries))) as figure:
        axes = figure.subplots()
        parts = {part: [typical(entry.samples, part) for entry in entries] for part in ("forward", "backward", "rest")}
        handles = stacked_bars(axes, findings, entries, parts)
        totals = [[sample.total for sample in entry.samples] for entry in entries]
        for row, values in enumerate(totals):
            heights = row + np.linspace(-0.2, 0.2, len(values))
            (dots,) = axes.plot(values, heights, ".", color=INK, markersize=5, mew=0, label="each sample")
        # One stall would squeeze the bars into a corner, so what lies far out is marked at the edge.
        edge = min(1.04 * max(map(max, totals)), 2 * max(typical(entry.samples) for entry in entries))
        for row, values in enumerate(totals):
            if max(values) > edge:
                axes.plot(edge, row, marker=CARETRIGHT, color=INK, markersize=4, clip_on=False)
        axes.set_xlim(0, edge)
        label_ends(axes, [format_seconds(typical(entry.samples)) for entry in entries])
        in_seconds(axes.xaxis)
        figure.legend(handles=[*handles, dots], loc="outside lower center", ncols=4)
    return figure


def draw_modules(findings: Findings) -> Figure | None:
    if (entry := next((entry for entry in findings.finished if entry.modules), None)) is None:
        return None
    rows = entry.modules[:_MOST_MODULES]
    size = 9.8, 1.0 + 0.42 * len(rows)
    with drawing("Where the time differs most, with the longest operators (profiled)", size) as figure:
        axes = figure.subplots()
        sides = (
            ("PyTorch", PYTORCH, -0.19, [row.pytorch for row in rows]),
            (short(entry.name), looks(findings.entries)[entry.name][0], 0.19, [row.ortlab for row in rows]),
        )
        for name, color, offset, times in sides:
            totals = [sum(each.values()) for each in times]
            bars = axes.barh(np.arange(len(rows)) + offset, totals, 0.34, color=color, label=name)
            labels = [", ".join(f"{short(op)} {format_seconds(t)}" for op, t in largest(each, 2)) for each in times]
            for label in axes.bar_label(bars, labels, padding=4, fontsize=8.5):
                label.set_in_layout(False)
        axes.set_yticks(range(len(rows)), [short(row.module, 42) for row in rows])
        axes.set_xlim(0, 1.7 * axes.dataLim.x1)
        axes.invert_yaxis()
        axes.grid(False, axis="y")
        in_seconds(axes.xaxis)
        figure.legend(loc="outside lower center", ncols=2)
    return figure
