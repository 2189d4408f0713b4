"""A watched run as a figure: the loss, and three sizes of each layer over the steps."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ortlab._step.history import RunHistory

from .plotting import INK, ORTLAB, PYTORCH, drawing, legend_below, short

_TITLES = "activations, RMS", "gradients, RMS", "update / weight"
_MOST_LABELS = 14


def history_figure(history: RunHistory, fault_at: int | None) -> Figure:
    """A line for each layer, or a row of colours if there are many. Layers without any figure are left out."""
    steps = list(history.figures)
    table = np.ma.masked_invalid(np.stack(list(history.figures.values())))
    table = np.ma.masked_less_equal(table, 0)
    shown = np.flatnonzero(table.count(axis=(0, 2)))
    names = [short(list(history.layers)[at] or "the model") for at in shown]
    has_lines = len(shown) <= len(ORTLAB)
    with drawing("Layers over the steps", (9.6, 2.7 if has_lines else 3.7)) as figure:
        *panels, loss = figure.subplots(1, 4, sharex=True)
        for column, (axes, title) in enumerate(zip(panels, _TITLES, strict=True)):
            figures = table[:, shown, column]
            axes.set_title(title, loc="left", fontsize=9)
            if has_lines:
                for line, name, color in zip(figures.T, names, ORTLAB, strict=False):
                    axes.plot(steps, line, color=color, label=name, linewidth=1.2, marker="." * (len(steps) < 20))
                axes.set_yscale("log" if figures.count() else "linear")
            else:
                _rows_of_colors(figure, axes, [*steps, steps[-1] + history.every], figures, [] if column else names)
        losses = list(history.losses.values())
        loss.plot(list(history.losses), losses, color=INK, linewidth=1.2, marker="." * (len(steps) < 20))
        loss.set_title("loss", loc="left", fontsize=9)
        loss.set_yscale("log" if losses and 0 < 30 * min(losses) < max(losses) else "linear")
        loss.xaxis.set_major_locator(MaxNLocator(3, integer=True))
        for axes in *panels, loss:
            axes.tick_params(which="minor", left=False, labelleft=False)
            if fault_at is not None:
                axes.axvline(fault_at, color=PYTORCH, linestyle=":", linewidth=1.4)
        if has_lines and names:
            legend_below(figure, panels[0])
    return figure


def _rows_of_colors(figure: Figure, axes: Axes, edges: list[int], figures: np.ma.MaskedArray, names: list[str]) -> None:
    count = figures.shape[1]
    labelled = range(0, len(names), -(-count // _MOST_LABELS))
    axes.set_yticks(labelled, [names[at] for at in labelled])
    axes.set_ylim(count - 0.5, -0.5)
    axes.grid(False)
    if figures.count():
        high = figures.max()
        scale = LogNorm(min(figures.min(), high / 100), high)  # two decades, so that layers of one size look alike
        colors = axes.pcolormesh(edges, np.arange(count + 1) - 0.5, figures.T, norm=scale, cmap="viridis")
        bar = figure.colorbar(colors, location="bottom", aspect=25, pad=0.02)
        bar.minorticks_off()
        bar.outline.set_visible(False)  # type: ignore[operator]
