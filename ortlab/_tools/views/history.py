"""What was measured of each layer over a watched run, which layers it shows to be in trouble, and its picture.

That is written as SVG, since it is redrawn while the user's loop runs, and matplotlib would take most of a second.
"""

import io
import math
from base64 import b64encode
from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ortlab._step.units import first_few

from .document import dot, joined, png_url
from .plotting import INK, ORTLAB, PYTORCH, short

ACTIVATION, GRADIENT, UPDATE = range(3)
_COLUMNS = "activation_rms", "gradient_rms", "update_ratio"
_MOST_STEPS = 500
_RECENT = 3  # measured steps, which are never thinned out, and by which a layer is judged
_VANISHED = 1e-6
_EXPLODED = 1e3
_STILL = 1e-8  # an update that float32 all but rounds away
_TITLES = "activations, RMS", "gradients, RMS", "update / weight"
_WIDTH, _HEIGHT = 170, 180  # of one panel
_GAP = 52
_MOST_LABELS = 14


class RunHistory:
    """Once it is full, every other step goes, so it always spans the whole run."""

    def __init__(self, model: str, layers: list[str], every: int) -> None:
        self.layers = {path: at for at, path in enumerate(layers)}
        # A bare number says little.
        self.names = [path if path[:1].isalpha() else f"{model}.{path}".removesuffix(".") for path in layers]
        self.every = every
        self.steps = 0  # that have ended
        self.losses: dict[int, float] = {}  # by measured step
        self.figures: dict[int, np.ndarray] = {}  # likewise: layers by columns, with NaN where there is no figure
        self._spacing = every

    @property
    def has_gradients(self) -> bool:
        return any(np.isfinite(table[:, GRADIENT]).any() for table in self.figures.values())

    def begin(self, step: int, loss: float | None) -> None:
        """`note` now writes to this step."""
        if step not in self.figures:
            self.figures[step] = np.full((len(self.layers), len(_COLUMNS)), math.nan)
            if len(self.figures) > _MOST_STEPS:
                self._spacing *= 2
            for old in [each for each in list(self.figures)[:-_RECENT] if each % self._spacing]:
                del self.figures[old]
                self.losses.pop(old, None)
        if loss is not None:
            self.losses[step] = loss

    def note(self, path: str, column: int, figure: float | None) -> None:
        if figure is not None and path in self.layers:
            next(reversed(self.figures.values()))[self.layers[path], column] = figure

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"step": step, "module": path}
            | {name: None if math.isnan(each) else each for name, each in zip(_COLUMNS, own, strict=True)}
            for step, table in self.figures.items()
            for path, own in zip(self.layers, table.tolist(), strict=True)
        ]

    def troubles(self) -> list[str]:
        """A sentence for each kind of trouble that the latest measured steps show."""
        tables = list(self.figures.values())
        if not (tables and self.layers):
            return []
        found = []
        for column, name in (ACTIVATION, "Activations"), (GRADIENT, "Gradients"):
            at_first = tables[0][np.isfinite(tables[0][:, column]), column]
            usual = max(1.0, float(np.median(at_first))) if at_first.size else 1.0
            latest = tables[-1][:, column]
            found.append(self._naming(f"{name} explode", latest > _EXPLODED * usual, -latest, "up to an RMS of {}"))
        activation, gradient, update = np.fmax.reduce(tables[-_RECENT:]).T  # so that one quiet step does not count
        largest = np.fmax.reduce(np.fmin.reduce(tables[-_RECENT:])[:, GRADIENT])  # nor one wild step
        for name, sizes, usual in ("Activations", activation, 1), ("Gradients", gradient, largest):
            is_faint = (sizes > 0) & (sizes < _VANISHED * usual)
            found.append(self._naming(f"{name} vanish", is_faint, sizes, "down to an RMS of {}"))
        if len(tables) > 1:  # a first step may have no learning rate yet, and an adapter starts from zero
            found.append(self._naming("Learning has stopped", gradient == 0, gradient, "where the gradient is 0"))
            is_still = (update < _STILL) & (gradient != 0)
            found.append(self._naming("Learning has stopped", is_still, update, "where the weights hardly change"))
        return list(filter(None, found))

    def _naming(self, trouble: str, mask: np.ndarray, figures: np.ndarray, detail: str) -> str:
        """The layer with the lowest figure comes first."""
        found = sorted(np.flatnonzero(mask), key=figures.__getitem__)
        if not found:
            return ""
        names = first_few([self.names[at] for at in found], 3)
        return f"{trouble} in {names}, {detail.format(f'{abs(figures[found[0]]):.2g}')}."


def history_plot(history: RunHistory, fault_at: int | None) -> str:
    """As HTML: a line for each layer, or a row of colours if there are many. Layers without any figure are left out."""
    steps = np.array(list(history.figures))
    table = np.stack(list(history.figures.values()))
    shown = np.flatnonzero(np.isfinite(table).any(axis=(0, 2)))
    names = [history.names[at] for at in shown]
    has_lines = len(names) <= len(ORTLAB)
    end = max(history.steps, steps[-1], fault_at or 0, 1)
    draw = _lines if has_lines else _colors
    panels = [draw(steps / end, table[:, shown, column]) for column in range(len(_TITLES))]
    losses = np.array([[history.losses.get(step, np.nan)] for step in steps])
    panels.append(_lines(steps / end, losses, is_loss=True))
    labels = [] if has_lines else list(enumerate(map(short, names)))[:: -(-len(names) // _MOST_LABELS)]
    left = max([_GAP, *(10 + 6.3 * len(name) for _, name in labels)])
    parts = [_label(left - 6, 24 + (at + 0.5) * _HEIGHT / len(names), name, "end") for at, name in labels]
    ticks = [each for each in MaxNLocator(4, integer=True).tick_values(0, end) if each <= end]
    steps_axis = "".join(_label(each / end * _WIDTH, _HEIGHT + 14, f"{each:,.0f}", "middle") for each in ticks)
    if fault_at is not None:
        x = fault_at / end * _WIDTH
        steps_axis += f'<path d="M{x:.1f} 0v{_HEIGHT}" stroke="{PYTORCH}" stroke-width="2" stroke-dasharray="2 3"/>'
    for at, (title, panel) in enumerate(zip((*_TITLES, "loss"), panels, strict=True)):
        content = f"{_label(0, -8, title, 'start')}{''.join(panel)}{steps_axis}"
        parts.append(f'<g transform="translate({left + at * (_WIDTH + _GAP)} 20)">{content}</g>')
    size = f'width="{left + 4 * _WIDTH + 3 * _GAP + 24:.0f}" height="{_HEIGHT + (40 if has_lines else 68)}"'
    style = f'font-family="sans-serif" font-size="11.5" fill="{INK}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(parts)}</svg>'
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    legend = [[dot(color), f"{name}\u2003"] for name, color in zip(names, ORTLAB, strict=False) if has_lines]
    image = f'<img src="{source}" alt="Each layer over the steps" style="max-width:100%;margin-top:12px">'
    return f'{image}<div style="text-align:center">{joined(legend).html}</div>'


def _label(x: float, y: float, words: str, anchor: str) -> str:
    words = "".join(filter(str.isprintable, words))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _decades(figures: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Their logarithms, and whole decades around those. There are two at least, so that equal layers look alike."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.log10(figures)
    finite = logs[np.isfinite(logs)]
    high = np.ceil(finite.max()) if finite.size else 0
    return logs, min(np.floor(finite.min(initial=high)), high - 2), high


def _lines(places: np.ndarray, figures: np.ndarray, is_loss: bool = False) -> Iterator[str]:
    heights, low, high = _decades(figures)
    marks = {each: f"{10.0**each:g}" for each in MaxNLocator(4, integer=True).tick_values(low, high)}
    finite = figures[np.isfinite(figures)]
    if is_loss and finite.size and not 0 < 30 * finite.min() < finite.max():
        top = max(finite.max(), finite.min() + abs(finite.min()) / 50)  # so that the marks differ
        marks = {each: f"{each:.4g}" for each in MaxNLocator(4).tick_values(finite.min(), top)}
        heights = figures
    low, high = min(marks), max(marks)
    for mark, words in marks.items():
        y = (high - mark) / (high - low) * _HEIGHT
        yield f'<path d="M0 {y:.1f}h{_WIDTH}" stroke="{INK}" opacity="0.2"/>{_label(-5, y + 4, words, "end")}'
    for line, color in zip((high - heights.T) / (high - low) * _HEIGHT, [INK] if is_loss else ORTLAB, strict=False):
        points = [f"{x * _WIDTH:.1f},{y:.0f}" for x, y in zip(places, line, strict=True) if np.isfinite(y)]
        style = f'stroke-width="{1.4 if len(points) > 1 else 5}" stroke-linecap="round" stroke-linejoin="round"'
        yield f'<polyline points="{" ".join(points[:1] + points)}" fill="none" stroke="{color}" {style}/>'


def _colors(places: np.ndarray, figures: np.ndarray) -> Iterator[str]:
    logs, low, high = _decades(figures)
    columns = (np.searchsorted(places, np.linspace(0, 1, _WIDTH), "right") - 1).clip(0)
    yield _image(((logs[columns].T - low) / (high - low)).clip(0, 1), 0, _HEIGHT)
    yield _image(np.linspace(0, 1, 32)[None], _HEIGHT + 24, 7)
    yield _label(0, _HEIGHT + 44, f"{10.0**low:g}", "start") + _label(_WIDTH, _HEIGHT + 44, f"{10.0**high:g}", "end")


def _image(shares: np.ndarray, y: float, height: float) -> str:
    """NaN is left blank."""
    png = io.BytesIO()
    Image.fromarray(colormaps["viridis"].resampled(48)(shares, bytes=True)).save(png, format="png")
    box = f'y="{y}" width="{_WIDTH}" height="{height}" preserveAspectRatio="none"'
    return f'<image href="{png_url(png.getvalue())}" {box} style="image-rendering:pixelated"/>'
