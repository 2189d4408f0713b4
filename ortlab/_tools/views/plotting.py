"""The look of every figure: no background, and inks that read on a light page and on a dark one."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

INK = "#757e8a"
PYTORCH = "#e8663d"
ORTLAB = "#2f81f7", "#14a68b", "#a371f7", "#d9549d", "#1ba7d0", "#6e9f2a"
_SCALE = 2  # pixels to a CSS pixel
_DPI = 96
_GUTTER = 0.2  # inches, between figures that stand side by side
_SETTINGS: dict[Any, Any] = {
    "figure.facecolor": "none",
    "figure.dpi": _DPI,
    "font.size": 9,
    "text.parse_math": False,  # a "$" in a module's name is only a "$"
    "axes.facecolor": "none",
    "axes.edgecolor": (INK, 0.5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.color": INK,
    "grid.alpha": 0.16,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 1.3,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "lines.linewidth": 1.7,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


class Picture(Figure):
    """A figure that a notebook can show though pyplot was never imported."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return png(self), {"width": width(self)}


@contextmanager
def drawing(
    title: str, size: tuple[float, float], x: str = "", y: str = "", grid: tuple[int, int] = (1, 1), legend: bool = True
) -> Iterator[tuple[Figure, Axes]]:
    """Yields a figure and its first axes, which has the units `x` and `y` and gives the legend."""
    with matplotlib.style.context(["default", _SETTINGS]):
        layout = ConstrainedLayoutEngine(rect=(0, 0, 1 - _GUTTER / size[0], 1), wspace=0.06)
        figure = Picture(figsize=size, layout=layout)
        figure.suptitle(title, x=0.01, ha="left", fontsize=10.5, fontweight="bold")
        first = figure.subplots(*grid, squeeze=False)[0, 0]
        in_units(first, x, y)
        yield figure, first
        if legend:
            _legend_below(figure, first)
        for axes in figure.axes:  # ticks are made lazily, and would take the settings of the time they are drawn
            axes.tick_params(colors=INK, labelsize=9, length=0, grid_color=INK, grid_alpha=0.16)


def short(name: str, most: int = 28) -> str:
    """A long name loses its middle."""
    head = most // 3
    tail = most - head - 1
    return name if len(name) <= most else f"{name[:head]}…{name[-tail:]}"


def _legend_below(figure: Figure, axes: Axes) -> None:
    """In as many columns as fit."""
    handles, labels = axes.get_legend_handles_labels()
    for columns in range(min(len(labels), int(0.85 * figure.get_figwidth())), 0, -1):
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        if columns == 1 or legend.get_window_extent().width < 0.98 * figure.bbox.width:
            return
        legend.remove()


def in_units(axes: Axes, x: str = "", y: str = "") -> None:
    """Labels an axis in "B" or "s", as in "20 MB" or "5 ms"."""
    for axis, unit in (axes.xaxis, x), (axes.yaxis, y):
        if unit:
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
            axis.set_major_formatter(EngFormatter(unit))


def width(figure: Figure) -> int:
    return round(figure.get_figwidth() * _DPI)


def png(figure: Figure) -> bytes:
    """With a palette, which takes a third of the room in a saved notebook."""
    raw, packed = io.BytesIO(), io.BytesIO()
    figure.savefig(raw, format="png", dpi=_SCALE * _DPI, transparent=True, pil_kwargs={"compress_level": 0})
    Image.open(raw).quantize(128, Image.Quantize.FASTOCTREE).save(packed, format="png")
    return packed.getvalue()
