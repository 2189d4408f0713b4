"""The peak against batch and length, and the memory through one step."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ortlab._step.units import format_bytes
from ortlab._tools.views.plotting import INK, ORTLAB, PYTORCH, drawing, short

from .peaks import PredictedPeaks, holders_of, moment_of_peak
from .prediction import PLAIN_SETTINGS

_POINTS = 7
_REACH = 8  # times the call's size, where there is no limit to reach for
_GOLD = "#c4920e"
_COLORS = {"pytorch": PYTORCH, "checkpoint": _GOLD, "weights": "#8b949e", "optimizer": _GOLD}  # of settings and parts
_COLORS |= zip(("off", "cheap", "50%", "layers"), ORTLAB, strict=False)
_COLORS |= zip(("activations", "gradients", "scratch"), ORTLAB, strict=False)


def draw_growth(estimate: PredictedPeaks, axis: str) -> Figure:
    most = estimate.predictor.call.longest if axis == "length" else None
    size = getattr(estimate, axis)
    largest = {row.setting: getattr(row, f"largest_{axis}") for row in estimate.rows}
    end = max(1.1 * max(size, *largest.values()), 2) if any(largest.values()) else _REACH * size
    sizes = np.unique(np.linspace(1, min(end, most or end), _POINTS).round().astype(int)).tolist()
    other = "length" if axis == "batch" else "batch"
    shown = "Peak and gaps" if estimate.has_gaps else "Peak"
    title = f"{shown} against {axis}" + (f", at {other} {fixed:,}" if (fixed := getattr(estimate, other)) else "")
    with drawing(title, (4.4, 3.0), y="B") as (figure, axes):
        for setting, reach in largest.items():
            points = sorted({*sizes, size, reach or size})
            outcomes = [estimate.predictor.outcome(setting, **{axis: each}) for each in points]
            peaks = [each.peak + estimate.gaps_of(each) for each in outcomes]
            marked = [points.index(reach)] if reach else []
            (line,) = axes.plot(points, peaks, "o-", ms=4, markevery=marked, color=_COLORS[setting], label=setting)
            if setting in PLAIN_SETTINGS:  # dashed and on top, since it may lie on another line
                line.set(linestyle="--", zorder=3)
        axes.axvline(size, color=INK, linewidth=0.8, linestyle=":")
        axes.set(xlim=0, ylim=0, xlabel=f"{axis}; the dotted line is this call")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        lowest = min(row.peak for row in estimate.rows)
        _draw_limit(axes, estimate, top=1.3 * max(estimate.within, lowest) if estimate.within else None)
    return figure


def _draw_limit(axes: Axes, estimate: PredictedPeaks, top: float | None) -> None:
    if estimate.within and estimate.room is not None and top and estimate.within < top:
        axes.axhline(estimate.within, color=INK, linewidth=1.2, label=f"limit {format_bytes(estimate.within)}")
        axes.axhspan(estimate.room, estimate.within, color=INK, alpha=0.13, linewidth=0, label="not counted")
    axes.set_ylim(0, top)


def draw_timeline(estimate: PredictedPeaks) -> Figure:
    footprint = estimate.footprint(setting := estimate.shown.setting)
    shown = {kind: sizes for kind, sizes in footprint.course.items() if any(sizes)}
    parts = [np.pad(sizes, (0, len(sizes) // 40 + 1), "edge") for sizes in shown.values()]  # so that the update shows
    total = np.sum(parts, axis=0)
    with drawing(f"Memory through a step, with {estimate.label(setting)}", (8.8, 2.7), y="B") as (figure, axes):
        colors = [_COLORS[kind] for kind in shown]
        axes.stackplot(range(len(total)), parts, labels=shown, colors=colors, alpha=0.75, step="post", linewidth=0)
        axes.axvline(footprint.forward_end, color=INK, linewidth=0.8, linestyle=":")
        middles = footprint.forward_end / 2, (footprint.forward_end + len(total)) / 2
        axes.set_xticks(middles, ["forward", "backward"])
        axes.grid(False, axis="x")
        axes.plot(footprint.peak_at, total[footprint.peak_at], "v", color=PYTORCH, markersize=7, zorder=3)
        lines = [f"▼ peak {format_bytes(footprint.peak)}", f"in {short(moment_of_peak(footprint), 48)}", ""]
        lines += [f"{format_bytes(size)}  {short(module, 40)}" for module, size in holders_of(footprint)]
        axes.text(1.02, 1, "\n".join(lines), transform=axes.transAxes, va="top", fontsize=8.5, linespacing=1.5)
        axes.set_xlim(0, len(total) - 1)
        highest = total.max()
        if estimate.within and highest < estimate.within < 2 * highest:  # a limit further up would flatten the step
            highest = estimate.within
        _draw_limit(axes, estimate, top=1.15 * highest)
    return figure
