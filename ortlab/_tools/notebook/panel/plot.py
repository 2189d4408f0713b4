"""The panel's plot of measured memory against time."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from ortlab._engine import providers
from ortlab._step.plans import CurvePoint
from ortlab._tools.comparison.plots import frame_trade_off, plot_curve, plot_point
from ortlab._tools.views.plotting import INK, ORTLAB, PYTORCH, drawing, png

from .trials import Mode, Point

MOST_POINTS = 30
_MARKERS = {(True, True): "o", (False, True): "s", (True, False): "D", (False, False): "^"}
_SIGNS = {"o": "●", "s": "■", "D": "◆", "^": "▲"}
_SIZE = 2.96, 2.1  # inches, which panel.css shows at 96 pixels each


def trail_png(trail: Sequence[Point], mode: Mode, curve: Sequence[CurvePoint], predicted: int | None) -> bytes:
    """`predicted` is the stash of a setting that has yet to be measured."""
    shown = list(enumerate(trail, 1))[-MOST_POINTS:]
    with drawing("Kept after forward, measured", _SIZE) as figure:
        axes = figure.subplots()
        if origins := [point.seconds - point.recompute_seconds for point in trail if point.mode == mode]:
            plot_curve(axes, curve, sum(origins) / len(origins))
        path = [point.seconds for _, point in shown], [point.memory.kept for _, point in shown]
        axes.plot(*path, color=INK, linewidth=0.8, alpha=0.45)
        for number, point in shown:
            marker = _MARKERS[point.mode.training, point.mode.gradients]
            plot_point(axes, point.seconds, point.memory, color_of(point.mode), marker, None)
            _number(axes, point, number, marker, is_current=number == len(trail) and predicted is None)
        if predicted is not None:
            axes.axhline(predicted, color=color_of(mode), linestyle=":", linewidth=1.2)
        frame_trade_off(axes)
        axes.set(xlabel="time of a step", ylabel="")
        axes.set_ylim(bottom=-0.08 * axes.get_ylim()[1])
        axes.locator_params(axis="x", nbins=3)
    return png(figure)


def key_of(trail: Sequence[Point]) -> list[tuple[str, str, str]]:
    """The legend, as a sign, its colour and its meaning. The page sets it, since it wraps better than matplotlib."""
    kinds = {point.kind: point.mode for point in trail[-MOST_POINTS:]}
    key = [(_SIGNS[_MARKERS[mode.training, mode.gradients]], color_of(mode), kind) for kind, mode in kinds.items()]
    return [*key, ("⊤", INK, "peak of activations"), ("--", INK, "recompute, estimated")] if key else []


def _number(axes: Axes, point: Point, number: int, marker: str, is_current: bool) -> None:
    """Drawn over the earlier points, so that the latest can always be read."""
    place = point.seconds, point.memory.kept
    layer: dict[str, Any] = {"clip_on": False, "zorder": 4 + number}
    if is_current:
        axes.plot(*place, "o", markersize=21, color=color_of(point.mode), alpha=0.3, mew=0, **layer)
    axes.plot(*place, marker, markersize=14, color=color_of(point.mode), mec="white", mew=0.5, **layer)
    axes.text(*place, str(number), color="white", size=8.5, weight="bold", ha="center", va="center_baseline", **layer)


def color_of(mode: Mode) -> str:
    return ORTLAB[[None, *(each.name for each in providers.PROVIDERS)].index(mode.provider)] if mode.ort else PYTORCH
