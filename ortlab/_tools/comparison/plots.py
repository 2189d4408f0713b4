"""The figures of a comparison: time, memory, modules, sweeps and training."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import CARETRIGHT
from matplotlib.ticker import MaxNLocator

from ortlab._step.plans import CurvePoint
from ortlab._step.units import format_bytes, format_seconds
from ortlab._tools.views.plotting import INK, ORTLAB, PYTORCH, drawing, in_units, short

from .findings import Entry, Findings, Memory, SweepPoint, typical

_SHADES: tuple[dict[str, Any], ...] = (
    {"alpha": 1.0},
    {"alpha": 0.55},
    {"alpha": 0.25},
    {"alpha": 0.8, "fill": False, "hatch": "/////"},
)
_MOST_MODULES = 6
_PEERS = {"pytorch": (PYTORCH, "s"), "checkpoint": ("#c4920e", "^"), "compile": ("#8b949e", "v")}


def draw_all(findings: Findings) -> dict[str, Figure]:
    """Every figure that the findings have data for."""
    figures = {"time": _draw_time(findings)}
    if memories := {entry.name: entry.memory for entry in findings.finished if entry.memory}:
        figures |= {"memory": _draw_memory(findings, memories), "timeline": _draw_timeline(findings, memories)}
    if memories or len(findings.curve) > 1:
        figures["recompute"] = _draw_recompute(findings)
    if profiled := [entry for entry in findings.finished if entry.modules]:
        figures["modules"] = _draw_modules(findings, profiled[0])
    if reached := [point for entry in findings.finished for point in entry.sweep if point.error is None]:
        figures["sweep"] = _draw_sweep(findings, reached)
    if findings.finished[0].losses:
        figures["training"] = _draw_training(findings)
    return figures


def looks(entries: Sequence[Entry]) -> dict[str, tuple[str, str]]:
    """A colour and a marker for each contender, the same in every figure."""
    own = zip(cycle(ORTLAB), cycle("oDPXph"))
    return {entry.name: _PEERS.get(entry.kind) or next(own) for entry in entries}


def _bar_size(count: int) -> tuple[float, float]:
    return 4.9, max(1.9, 1.0 + 0.4 * count)


def _stacked_bars(axes: Axes, findings: Findings, totals: dict[str, str], parts: dict[str, list[float]]) -> None:
    """A bar for each contender that has a total, in shades of its colour."""
    rows = range(len(totals))
    colors = [looks(findings.entries)[name][0] for name in totals]
    left = np.zeros(len(totals))
    for (name, sizes), shade in zip(parts.items(), _SHADES, strict=False):
        if sum(sizes) > 0.005 * sum(map(sum, parts.values())):
            axes.barh(rows, sizes, 0.58, left, color=colors, edgecolor=colors, linewidth=0, **shade)
            axes.fill([], [], color=INK, linewidth=0, label=name, **shade)  # in the legend it has no one's colour
        left += sizes
    for row, total in enumerate(totals.values()):
        axes.annotate(total, (1, row), (6, 0), axes.get_yaxis_transform(), "offset points", va="center", weight="bold")
    axes.set_yticks(rows, [_two_lines(name) for name in totals])
    axes.invert_yaxis()
    axes.grid(False, axis="y")


def _two_lines(name: str) -> str:
    return "\n".join(short(line, 22) for line in name.split(" ", 1)) if len(name) > 14 else name


def _draw_time(findings: Findings) -> Figure:
    entries = findings.finished
    parts = {part: [typical(entry.samples, part) for entry in entries] for part in ("forward", "backward", "rest")}
    samples = [[sample.total for sample in entry.samples] for entry in entries]
    # One stall would squeeze the bars into a corner, so what lies far out is marked at the edge.
    edge = min(1.04 * max(map(max, samples)), 2 * max(typical(entry.samples) for entry in entries))
    with drawing("Time of a step", _bar_size(len(entries)), x="s") as (figure, axes):
        _stacked_bars(axes, findings, {entry.name: format_seconds(typical(entry.samples)) for entry in entries}, parts)
        for row, values in enumerate(samples):
            heights = row + np.linspace(-0.2, 0.2, len(values))
            axes.plot(values, heights, ".", color=INK, markersize=5, mew=0, label=None if row else "each sample")
            if max(values) > edge:
                axes.plot(edge, row, marker=CARETRIGHT, color=INK, markersize=4, clip_on=False)
        axes.set_xlim(0, edge)
    return figure


def _draw_modules(findings: Findings, entry: Entry) -> Figure:
    rows = entry.modules[:_MOST_MODULES]
    size = 9.8, 1.0 + 0.42 * len(rows)
    with drawing("Where the time differs most, with the longest operators (profiled)", size, x="s") as (figure, axes):
        sides = (
            ("PyTorch", PYTORCH, -0.19, [row.pytorch for row in rows]),
            (short(entry.name), looks(findings.entries)[entry.name][0], 0.19, [row.ortlab for row in rows]),
        )
        for name, color, offset, times in sides:
            totals = [sum(each.values()) for each in times]
            bars = axes.barh(np.arange(len(rows)) + offset, totals, 0.34, color=color, label=name)
            longest = [Counter(each).most_common(2) for each in times]
            labels = [", ".join(f"{short(op)} {format_seconds(seconds)}" for op, seconds in each) for each in longest]
            for label in axes.bar_label(bars, labels, padding=4, fontsize=8.5):
                label.set_in_layout(False)
        axes.set_yticks(range(len(rows)), [short(row.module, 42) for row in rows])
        axes.set_xlim(0, 1.7 * axes.dataLim.x1)
        axes.invert_yaxis()
        axes.grid(False, axis="y")
    return figure


def _draw_memory(findings: Findings, memories: dict[str, Memory]) -> Figure:
    parts: dict[str, list[float]] = {
        "activations": [memory.at_peak.activations for memory in memories.values()],
        "gradients": [memory.at_peak.gradients for memory in memories.values()],
        "weights": [memory.weights for memory in memories.values()],
        "ORT's arena": [memory.pool or 0 for memory in memories.values()],
    }
    with drawing("Memory at the peak", _bar_size(len(memories)), x="B") as (figure, axes):
        _stacked_bars(axes, findings, {name: format_bytes(memory.peak) for name, memory in memories.items()}, parts)
    return figure


def _draw_timeline(findings: Findings, memories: dict[str, Memory]) -> Figure:
    with drawing("Activations and gradients through the step", (4.9, 3.2), x="s", y="B") as (figure, axes):
        for name, memory in memories.items():
            color, marker = looks(findings.entries)[name]
            seconds = [moment.seconds for moment in memory.timeline]
            used = [moment.activations + moment.gradients for moment in memory.timeline]
            axes.plot(seconds, used, color=color, linewidth=1.3)
            axes.fill_between(seconds, used, color=color, alpha=0.06, linewidth=0)
            axes.plot(memory.forward_seconds, memory.kept, marker, color=color, zorder=3, label=short(name))
        axes.set(xlim=0, ylim=0, xlabel="time; a marker is the end of forward")
    return figure


def _draw_recompute(findings: Findings) -> Figure:
    style = looks(findings.entries)
    with drawing("Memory against time", (4.9, 3.2), x="s", y="B") as (figure, axes):
        plot_curve(axes, findings.curve, findings.curve_origin)
        for entry in findings.finished:
            if memory := entry.memory:
                plot_point(axes, typical(entry.samples), memory, *style[entry.name], short(entry.name))
        frame_trade_off(axes)
    return figure


def plot_curve(axes: Axes, curve: Sequence[CurvePoint], origin: float) -> None:
    if len(points := sorted((origin + point.extra_seconds, point.stash_bytes) for point in curve)) > 1:
        axes.plot(*zip(*points, strict=True), ".--", color=INK, linewidth=1, markersize=4, label="recompute, estimated")


def plot_point(axes: Axes, seconds: float, memory: Memory, color: str, marker: str, label: str | None) -> None:
    whisker = [seconds] * 2, [memory.kept, memory.most_activations]
    axes.plot(*whisker, "_-", color=color, linewidth=1, alpha=0.7, markevery=[1])
    axes.plot(seconds, memory.kept, marker, color=color, markersize=7, zorder=3, clip_on=False, label=label)


def frame_trade_off(axes: Axes) -> None:
    """The time axis spans at least a fifth of the step, so that noise does not look like a difference."""
    box = axes.dataLim
    middle = (box.x0 + box.x1) / 2
    reach = max(0.6 * box.width, 0.1 * box.x1)
    axes.set(xlim=(max(0, middle - reach), middle + reach), ylim=(0, 1.1 * box.y1 or 1))
    axes.set(xlabel="time of a step; a whisker reaches the peak of activations", ylabel="kept after forward")


def _draw_sweep(findings: Findings, reached: list[SweepPoint]) -> Figure:
    swept = sorted({point.axis for point in reached})
    columns = 2 if any(point.activations is not None for point in reached) else 1
    size = 4.9 * columns, 0.7 + 2.4 * len(swept)
    with drawing(f"Sweep over {' and '.join(swept)}", size, grid=(len(swept), columns)) as (figure, _):
        for row, axis in enumerate(swept):
            time_axes, *memory_axes = figure.axes[row * columns : (row + 1) * columns]
            for entry in findings.finished:
                points = [point for point in entry.sweep if point.axis == axis and point.error is None]
                color, marker = looks(findings.entries)[entry.name]
                sizes = [point.size for point in points]
                line: dict[str, Any] = {"color": color, "marker": marker, "markersize": 5}
                time_axes.plot(sizes, [typical(point.samples) for point in points], label=short(entry.name), **line)
                spread = [np.percentile([each.total for each in point.samples], [25, 75]) for point in points]
                low, high = np.reshape(spread, (-1, 2)).T
                time_axes.fill_between(sizes, low, high, color=color, alpha=0.15, linewidth=0)
                for axes in memory_axes:
                    axes.plot(sizes, np.array([point.activations for point in points]), **line)
            kinds = ("time of a step", "s"), ("memory per batch", "B")
            for axes, (label, unit) in zip((time_axes, *memory_axes), kinds, strict=False):
                axes.set(xlabel=axis, ylabel=label, ylim=0)
                axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8, 10]))
                in_units(axes, y=unit)
    return figure


def _draw_training(findings: Findings) -> Figure:
    plain, *others = findings.finished
    with drawing("Training from the same weights and seed", (9.8, 3.1), grid=(1, 2)) as (figure, _):
        loss_axes, gap_axes = figure.axes
        steps = np.arange(1, len(plain.losses) + 1)
        style = looks(findings.entries)
        loss_axes.plot(steps, plain.losses, color=style[plain.name][0], linewidth=5, alpha=0.6, label=plain.name)
        for index, entry in enumerate(each for each in others if each.losses):
            color, marker = style[entry.name]
            # The markers take turns, since the curves should lie on top of each other.
            stride = max(1, len(steps) // (4 * len(others)))
            turns = slice(index * stride, None, len(others) * stride)
            line: dict[str, Any] = {"color": color, "lw": 1, "marker": marker, "markersize": 4.5, "markevery": turns}
            loss_axes.plot(steps, entry.losses, label=short(entry.name), **line)
            gap_axes.plot(steps, np.subtract(entry.losses, plain.losses), **line)
        loss_axes.set(xlabel="step", ylabel="loss")
        gap_axes.set(xlabel="step", ylabel="loss minus PyTorch's")
        gap_axes.yaxis.set_major_formatter("{x:.2g}")
        for axes in loss_axes, gap_axes:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure
