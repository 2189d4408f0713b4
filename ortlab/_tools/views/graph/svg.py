"""The picture as SVG: bare for the widget, or whole with heading, legend and styles."""

import math

from ortlab._step.step import RunsIn
from ortlab._step.units import format_bytes

from .captions import heading, summary
from .cards import Color, Heat, card_id, draw_card, draw_heading
from .fonts import text_width
from .layout import CARD_WIDTH, GUTTER, MARGIN, Band, Wire, lay_out
from .outline import Outline
from .shapes import Markup, badge, badge_width, box, fitted, mark, shortened, tag, text
from .style import Theme, stylesheet

_LEGEND: dict[RunsIn, str] = {"ort": "ONNX Runtime", "pythonop": "PythonOp", "torch": "left in PyTorch"}
_HEAD, _LINE = 50, 30


class Picture:
    """One drawing of an outline as it is expanded now."""

    def __init__(self, outline: Outline, color: Color = "engine") -> None:
        self._outline, self._layout = outline, lay_out(outline)
        self._heat = None if color == "engine" else Heat.over(self._layout, color)
        self.width, self.height = self._layout.width, self._layout.height + 4

    def document(self, theme: Theme) -> str:
        """One self-contained element, which can be saved or put into a page."""
        outline, (legend, legend_width) = self._outline, self._legend()
        width = max(self.width, legend_width + 32)
        height = _HEAD + self.height + _LINE * (2 if outline.notice else 1)
        parts = [
            tag("style", "", Markup(stylesheet(theme))),
            tag("rect", "og-paper", width=width, height=height, rx=8),
            fitted("og-heading", 16, 20, shortened(heading(outline), width - 32, 16, bold=True), 16, bold=True),
            text("og-muted", 16, 39, summary(outline)),
            tag("g", "", self.body(), transform=f"translate({(width - self.width) / 2:g} {_HEAD})"),
            tag("g", "", legend, transform=f"translate({(width - legend_width) / 2:g} {_HEAD + self.height:g})"),
        ]
        if outline.notice:
            parts.append(fitted("og-notice", 16, height - 18, shortened(outline.notice, width - 32, 12), 12))
        label = f"{heading(outline)}: {summary(outline)}"
        return _svg(
            f"og-{theme}", width, height, *parts, role="img", aria_label=label, style="max-width:100%;height:auto"
        )

    def legend(self) -> Markup:
        legend, width = self._legend()
        return _svg("", width, 24, legend)

    def body(self) -> Markup:
        outline, layout = self._outline, self._layout
        if not layout.cards:
            return text("og-muted", self.width / 2, 20, "No operator ran in this step.", anchor="middle")
        frames = sorted((band for band in layout.bands if band.row.rows), key=lambda band: band.top)
        leaves = [band for band in layout.bands if not band.row.rows and layout.two_sided]
        largest = max((band.row.item.stashed_bytes for band in leaves), default=0)
        return tag(
            "g",
            "",
            *self._column_names(),
            *map(self._frame, frames),
            *(_bridge(band, largest) for band in leaves),
            *(draw_card(outline, card, self._heat) for card in layout.cards),
            *(_wire(wire, layout.two_sided) for wire in layout.wires),
            *(draw_heading(outline, layout, band) for band in frames),
        )

    def _column_names(self) -> list[Markup]:
        layout = self._layout
        names = {layout.left("forward") + layout.card_width / 2: "FORWARD ↓"}
        if layout.two_sided:
            names |= {self.width / 2: "STASH", layout.left("backward") + CARD_WIDTH / 2: "BACKWARD ↑"}
        return [text("og-column", x, 16, name, anchor="middle") for x, name in names.items()]

    def _frame(self, band: Band) -> Markup:
        x = 8 + 6 * min(band.level, 4)
        return tag("rect", "og-frame", x=x, y=band.top, width=self.width - 2 * x, height=band.bottom - band.top, rx=9)

    def _legend(self) -> tuple[Markup, float]:
        parts: list[Markup] = []
        x = 2.0

        def add(sample: Markup, sample_width: float, words: str) -> None:
            nonlocal x
            parts.extend((sample, fitted("og-muted", x + sample_width + 6, 12, words, 11)))
            x += sample_width + text_width(words, 11) + 22

        for engine, words in _LEGEND.items():
            add(tag("g", f"og-{engine}", box("og-box", engine, x, 3, 28, 18), mark(engine, x + 14, 12)), 28, words)
        if self._layout.two_sided:
            add(
                tag("g", "og-rebuilt", box("og-box", "ort", x, 3, 28, 18), mark("recomputed", x + 14, 12)),
                28,
                "recomputed",
            )
            add(badge("og-badge", "MB", x, 12), badge_width("MB"), "stashed")
        if heat := self._heat:
            shades = (
                tag(
                    "rect", f"og-heat-{heat.color}", x=x + 10 * index, y=6, width=10, height=12, opacity=0.1 + index / 5
                )
                for index in range(5)
            )
            add(tag("g", "", *shades), 50, f"up to {heat.words(heat.largest)}" + " in ORT" * (heat.color == "time"))
        return tag("g", "", *parts), x - 14


def _svg(classes: str, width: float, height: float, *parts: str, **attributes: object) -> Markup:
    width, height = math.ceil(width), math.ceil(height)
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return tag("svg", classes, *parts, xmlns="http://www.w3.org/2000/svg", **size, **attributes)


def _bridge(band: Band, largest: int) -> Markup:
    """What joins the two passes of a row: a ribbon as thick as its stash, or else a line."""
    item, left, middle = band.row.item, MARGIN + CARD_WIDTH, (band.top + band.bottom) / 2
    parts = []
    if not item.children and len(item.backward) > 1:
        top, bottom, centre, right = band.top - 2, band.bottom + 2, left + GUTTER / 2, left + GUTTER
        outline = (
            f"M{left} {middle - 8}C{centre} {middle - 8} {centre} {top} {right} {top}h{CARD_WIDTH - 4}"
            f"V{bottom}H{right}C{centre} {bottom} {centre} {middle + 8} {left} {middle + 8}z"
        )
        parts.append(tag("path", "og-band", d=outline))
    if stashed := item.stashed_bytes:
        thickness = 2 + 16 * math.sqrt(stashed / largest)
        length = GUTTER if item.backward else GUTTER / 2
        parts.append(tag("rect", "og-ribbon", x=left, y=middle - thickness / 2, width=length, height=thickness))
    is_python_op = not item.children and item.nodes[0].runs_in == "pythonop"
    if item.forward and item.backward and (is_python_op or not parts):
        parts.append(tag("path", "og-boundary" if is_python_op else "og-pairing", d=f"M{left} {middle}h{GUTTER}"))
    if stashed:
        words = format_bytes(stashed)
        parts.append(badge("og-badge og-stash", words, left + (GUTTER - badge_width(words)) / 2, middle))
    return Markup("".join(parts))


def _wire(wire: Wire, two_sided: bool) -> Markup:
    source, target = wire.source, wire.target
    way = 1 if source.phase == "forward" else -1
    if wire.lane is None:
        x = source.x + (source.width / 2 if two_sided else 14)
        start, end = source.middle + way * source.height / 2, target.middle - way * (target.height / 2 + 0.5)
        line, arrow = f"M{x:g} {start:g}V{end - way * 3:g}", f"M{x:g} {end:g}l-3.2 {-way * 5}h6.4z"
    else:
        x = source.x if way == 1 else source.x + source.width
        start, end = source.middle + way * 4, target.middle - way * 4
        bend = 6 if end > start else -6
        corner = wire.lane + way * 6
        line = (
            f"M{x:g} {start:g}H{corner:g}Q{wire.lane:g} {start:g} {wire.lane:g} {start + bend:g}"
            f"V{end - bend:g}Q{wire.lane:g} {end:g} {corner:g} {end:g}H{x - way * 4:g}"
        )
        arrow = f"M{x - way * 0.5:g} {end:g}l{-way * 5} -3.2v6.4z"
    shapes = tag("path", "og-line", d=line), tag("path", "og-arrow", d=arrow)
    classes = "og-wire og-rebuilt" if wire.recomputed else "og-wire"
    return tag("g", classes, *shapes, data_from=card_id(source), data_to=card_id(target))
