"""What the panel says and plots."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from IPython import get_ipython
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from ortlab._step.plans import CurvePoint, Spec
from ortlab._step.units import format_bytes, format_seconds
from ortlab._tools.comparison.show.memory_figures import frame_trade_off, plot_curve, plot_point
from ortlab._tools.comparison.show.style import INK, ORTLAB, PYTORCH, drawing, legend_below

from .trials import Mode, Point, Prediction

MOST_POINTS = 30
_MARKERS = {(True, True): "o", (False, True): "s", (True, False): "D", (False, False): "p"}


def code_line(wrapped: object, spec: Spec) -> str:
    notebook = getattr(get_ipython(), "user_ns", {})
    name = next((name for name, value in list(notebook.items()) if value is wrapped and name[0] != "_"), "model")
    return f"ortlab.set_recompute({name}, {list(spec) if isinstance(spec, tuple) else spec!r})"


def stash_words(mode: Mode, prediction: Prediction) -> tuple[str, str]:
    if (summary := prediction.summary) is None:
        why = "by PyTorch, where recompute does not apply" if mode.gradients else "without gradients"
        return format_bytes(prediction.step.stashed_bytes), f"kept for backward {why}"
    share = f": {summary.stash_bytes / summary.stash_bytes_off:.0%} of {format_bytes(summary.stash_bytes_off)}"
    cost = f", for about {format_seconds(summary.extra_seconds)} more" if summary.extra_seconds else ""
    saves = summary.stash_bytes != summary.stash_bytes_off
    return format_bytes(summary.stash_bytes), "kept for backward, predicted" + (share + cost if saves else "")


def stash_html(mode: Mode, prediction: Prediction) -> str:
    size, words = stash_words(mode, prediction)
    summary = prediction.summary
    kept, whole = (summary.stash_bytes, summary.stash_bytes_off) if summary else [prediction.step.stashed_bytes] * 2
    fill = f"width: {kept / (whole or 1):.1%}; background: {_color(mode)}"
    return f'<b>{size}</b> <span>{words}</span><div class="op-bar"><div style="{fill}"></div></div>'


def point_html(number: int, point: Point) -> str:
    seconds, peak = format_seconds(point.seconds), format_bytes(point.memory.most_activations)
    return f"point {number}: <b>{seconds}</b> a step, <b>{peak}</b> of activations at the peak"


def trail_rows(trail: Sequence[Point]) -> list[tuple[str, ...]]:
    rows = [
        (
            str(number),
            p.label,
            format_seconds(p.seconds),
            format_bytes(p.memory.kept),
            format_bytes(p.memory.most_activations),
        )
        for number, p in enumerate(trail, 1)
    ]
    return [("", "setting", "step", "kept after forward", "peak of activations"), *rows[-MOST_POINTS:]]


def table_html(rows: Iterable[Sequence[str]]) -> str:
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def draw_trail(trail: Sequence[Point], mode: Mode, curve: Sequence[CurvePoint], predicted: int | None) -> Figure:
    """`predicted` is the stash of a setting that has yet to be measured."""
    shown = list(enumerate(trail, 1))[-MOST_POINTS:]
    with drawing("Memory against time, measured", (5.6, 3.3)) as figure:
        axes = figure.subplots()
        if origins := [point.seconds - point.recompute_seconds for point in trail if point.mode == mode]:
            plot_curve(axes, curve, sum(origins) / len(origins))
        path = [point.seconds for _, point in shown], [point.memory.kept for _, point in shown]
        axes.plot(*path, color=INK, linewidth=0.8, alpha=0.45)
        named = set()
        for number, point in shown:
            kind = str(point.mode)
            marker = _MARKERS[point.mode.training, point.mode.gradients]
            plot_point(axes, point.seconds, point.memory, _color(point.mode), marker, None if kind in named else kind)
            named.add(kind)
            _number(axes, point, number, marker, is_current=number == len(trail) and predicted is None)
        if predicted is not None:
            axes.axhline(predicted, color=_color(mode), linestyle=":", linewidth=1.2, label="predicted")
        axes.set_visible(bool(shown))
        if shown:
            frame_trade_off(axes)
            axes.set_ylim(bottom=-0.06 * axes.get_ylim()[1])
            legend_below(figure, axes)
    return figure


def _number(axes: Axes, point: Point, number: int, marker: str, is_current: bool) -> None:
    """Drawn over the earlier points, so that the latest can always be read."""
    place = point.seconds, point.memory.kept
    layer: dict[str, Any] = {"clip_on": False, "zorder": 4 + number}
    if is_current:
        axes.plot(*place, "o", markersize=21, color=_color(point.mode), alpha=0.3, mew=0, **layer)
    axes.plot(*place, marker, markersize=12.5, color=_color(point.mode), mec="white", mew=0.5, **layer)
    axes.text(*place, str(number), color="white", size=7, weight="bold", ha="center", va="center_baseline", **layer)


def stacked(*pictures: bytes) -> str:
    """One PNG on white of these below each other, in base64."""
    images = [Image.open(io.BytesIO(picture)).convert("RGBA") for picture in pictures]
    sheet = Image.new("RGB", (max(image.width for image in images), sum(image.height for image in images)), "white")
    top = 0
    for image in images:
        sheet.paste(image, ((sheet.width - image.width) // 2, top), image)
        top += image.height
    packed = io.BytesIO()
    sheet.quantize(128, Image.Quantize.FASTOCTREE).save(packed, format="png")
    return base64.b64encode(packed.getvalue()).decode()


def _color(mode: Mode) -> str:
    return ORTLAB[0] if mode.ort else PYTORCH
