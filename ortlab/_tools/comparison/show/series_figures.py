"""The contenders over a range of sizes, and over the steps of training."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ortlab._tools.comparison.records import Findings
from ortlab._tools.comparison.speed import typical

from .style import drawing, in_bytes, in_seconds, legend_below, looks, short


def draw_sweep(findings: Findings) -> Figure | None:
    reached = [point for entry in findings.finished for point in entry.sweep if point.error is None]
    if not (swept := sorted({point.axis for point in reached})):
        return None
    columns = 2 if any(point.activations is not None for point in reached) else 1
    with drawing(f"Sweep over {' and '.join(swept)}", (4.9 * columns, 0.7 + 2.4 * len(swept))) as figure:
        grid = figure.subplots(len(swept), columns, squeeze=False)
        for axis, (time_axes, *memory_axes) in zip(swept, grid, strict=True):
            for entry in findings.finished:
                points = [point for point in entry.sweep if point.axis == axis and point.error is None]
                color, marker = looks(findings.entries)[entry.name]
                sizes, line = [point.size for point in points], {"color": color, "marker": marker, "markersize": 5}
                time_axes.plot(sizes, [typical(point.samples) for point in points], label=short(entry.name), **line)
                spread = [np.percentile([each.total for each in point.samples], [25, 75]) for point in points]
                low, high = np.reshape(spread, (-1, 2)).T
                time_axes.fill_between(sizes, low, high, color=color, alpha=0.15, linewidth=0)
                for axes in memory_axes:
                    axes.plot(sizes, [point.activations for point in points], **line)
            kinds = ("time of a step", in_seconds), ("activation memory", in_bytes)
            for axes, (label, units) in zip((time_axes, *memory_axes), kinds, strict=False):
                axes.set(xlabel=axis, ylabel=label, ylim=0)
                axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8, 10]))
                units(axes.yaxis)
        legend_below(figure, grid[0, 0])
    return figure


def draw_training(findings: Findings) -> Figure | None:
    plain, *others = findings.finished
    if not plain.losses:
        return None
    with drawing("Training from the same weights and seed", (9.8, 3.1)) as figure:
        loss_axes, gap_axes = figure.subplots(1, 2)
        steps, style = np.arange(1, len(plain.losses) + 1), looks(findings.entries)
        loss_axes.plot(steps, plain.losses, color=style[plain.name][0], linewidth=5, alpha=0.6, label=plain.name)
        for index, entry in enumerate(each for each in others if each.losses):
            color, marker = style[entry.name]
            # The markers take turns, since the curves should lie on top of each other.
            stride = max(1, len(steps) // (4 * len(others)))
            turns = slice(index * stride, None, len(others) * stride)
            line = {"color": color, "linewidth": 1, "marker": marker, "markersize": 4.5, "markevery": turns}
            loss_axes.plot(steps, entry.losses, label=short(entry.name), **line)
            gap_axes.plot(steps, np.subtract(entry.losses, plain.losses), **line)
        loss_axes.set(xlabel="step", ylabel="loss")
        gap_axes.set(xlabel="step", ylabel="loss minus PyTorch's")
        gap_axes.yaxis.set_major_formatter("{x:.2g}")
        for axes in loss_axes, gap_axes:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        legend_below(figure, loss_axes)
    return figure
