"""What a step holds at its peak, over its course, and what recompute trades it for."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ortlab._step.plans import CurvePoint
from ortlab._step.units import format_bytes
from ortlab._tools.comparison.records import Findings, Memory
from ortlab._tools.comparison.speed import typical

from .style import INK, drawing, in_bytes, in_seconds, legend_below, looks, short
from .time_figures import bar_size, label_ends, stacked_bars


def draw_memory(findings: Findings) -> Figure | None:
    entries = [entry for entry in findings.finished if entry.memory]
    if not (memories := [entry.memory for entry in entries if entry.memory]):
        return None
    with drawing("Memory at the peak", bar_size(len(entries))) as figure:
        axes = figure.subplots()
        parts: dict[str, list[float]] = {
            "activations": [memory.at_peak.activations for memory in memories],
            "gradients": [memory.at_peak.gradients for memory in memories],
            "weights": [memory.weights for memory in memories],
            "ORT's arena": [memory.pool or 0 for memory in memories],
        }
        handles = stacked_bars(axes, findings, entries, parts)
        label_ends(axes, [format_bytes(memory.peak) for memory in memories])
        in_bytes(axes.xaxis)
        figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


def draw_timeline(findings: Findings) -> Figure | None:
    if not (measured := [(entry.name, entry.memory) for entry in findings.finished if entry.memory]):
        return None
    with drawing("Activations and gradients through the step", (4.9, 3.2)) as figure:
        axes = figure.subplots()
        for name, memory in measured:
            color, marker = looks(findings.entries)[name]
            seconds = [moment.seconds for moment in memory.timeline]
            used = [moment.activations + moment.gradients for moment in memory.timeline]
            axes.plot(seconds, used, color=color, linewidth=1.3)
            axes.fill_between(seconds, used, color=color, alpha=0.06, linewidth=0)
            axes.plot(memory.forward_seconds, memory.kept, marker, color=color, zorder=3, label=short(name))
        axes.set(xlim=0, ylim=0, xlabel="time; a marker is the end of forward")
        in_seconds(axes.xaxis)
        in_bytes(axes.yaxis)
        legend_below(figure, axes)
    return figure


def draw_recompute(findings: Findings) -> Figure | None:
    measured = [(entry, entry.memory) for entry in findings.finished if entry.memory]
    if not measured and len(findings.curve) < 2:
        return None
    with drawing("Memory against time", (4.9, 3.2)) as figure:
        axes = figure.subplots()
        plot_curve(axes, findings.curve, findings.curve_origin)
        for entry, memory in measured:
            color, marker = looks(findings.entries)[entry.name]
            plot_point(axes, typical(entry.samples), memory, color, marker, short(entry.name))
        frame_trade_off(axes)
        legend_below(figure, axes)
    return figure


def plot_curve(axes: Axes, curve: Sequence[CurvePoint], origin: float) -> None:
    if len(points := sorted((origin + point.extra_seconds, point.stash_bytes) for point in curve)) > 1:
        axes.plot(*zip(*points, strict=True), ".--", color=INK, linewidth=1, markersize=4, label="recompute, estimated")


def plot_point(axes: Axes, seconds: float, memory: Memory, color: str, marker: str, label: str | None) -> None:
    axes.plot(
        [seconds] * 2, [memory.kept, memory.most_activations], "_-", color=color, linewidth=1, alpha=0.7, markevery=[1]
    )
    axes.plot(seconds, memory.kept, marker, color=color, markersize=7, zorder=3, clip_on=False, label=label)


def frame_trade_off(axes: Axes) -> None:
    """The time axis spans at least a fifth of the step, so that noise does not look like a difference."""
    box = axes.dataLim
    middle, reach = (box.x0 + box.x1) / 2, max(0.6 * box.width, 0.1 * box.x1)
    axes.set(xlim=(max(0, middle - reach), middle + reach), ylim=(0, 1.1 * box.y1 or 1))
    axes.set(xlabel="time of a step; a whisker reaches the peak of activations", ylabel="kept after forward")
    in_seconds(axes.xaxis)
    in_bytes(axes.yaxis)
