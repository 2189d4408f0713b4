"""Draws cards, and the headings of frames."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from ortlab._step.units import format_bytes, format_seconds

from .captions import ENGINES, card_caption, class_of, main_engine, name_of
from .fonts import text_width
from .layout import Band, Card, Layout
from .outline import Outline
from .shapes import Markup, badge, badge_width, box, chevron, fitted, mark, shortened, tag, text

Color = Literal["engine", "stash", "time"]
COLORS = ("engine", "stash", "time")


@dataclass(frozen=True, slots=True)
class Heat:
    """Shades cards by stashed bytes or by time, as a share of the largest that is visible."""

    color: Color
    largest: float

    @classmethod
    def over(cls, layout: Layout, color: Color) -> "Heat":
        return cls(color, max((cls(color, 0).value(card) for card in layout.cards), default=0))

    def value(self, card: Card) -> float:
        return sum(node.stashed_bytes if self.color == "stash" else node.seconds or 0 for node in card.nodes)

    def words(self, value: float) -> str:
        return format_bytes(value) if self.color == "stash" else format_seconds(value)


def card_id(card: Card) -> str:
    return f"{card.phase}:{card.row.item.key}" if card.row.item.children else f"node:{card.nodes[0].id}"


def draw_card(outline: Outline, card: Card, heat: Heat | None) -> Markup:
    item, engine = card.row.item, main_engine(card.nodes)
    caption = card_caption(outline, card.row, card.phase, card.nodes)
    recomputed = sum(node.recomputed for node in card.nodes)
    is_rebuilt = recomputed > 0 and not item.children
    middle = card.y + 13 if caption.second_line else card.middle
    frame = engine, card.x, card.y, card.width, card.height

    parts = [tag("title", "", " · ".join(filter(None, (item.module, caption.title, caption.note))))]
    if item.kind == "repeat":
        parts.append(box("og-box", engine, card.x + 3, card.y + 3, card.width, card.height))
    parts.append(box("og-box og-face", *frame))
    figure = caption.figure
    if heat:
        figure = heat.words(value) if (value := heat.value(card)) else ""
        if value:
            parts.append(box(f"og-heat-{heat.color}", *frame, opacity=0.06 + 0.84 * value / heat.largest))
    parts.append(mark("recomputed" if is_rebuilt else engine, card.x + 14, middle))

    left, right = card.x + 26, card.x + card.width - 10
    if item.children:
        parts.append(chevron(right - 2, middle, is_open=False))
        right -= 14
        others: Counter[str] = Counter(node.runs_in for node in card.nodes if node.runs_in != engine)
        for kind, count in sorted((others + Counter(recomputed=recomputed)).items(), reverse=True):
            parts.append(text(f"og-count og-mark-{kind}", right, middle - 0.3, str(count), anchor="end"))
            right -= text_width(str(count), 10.5, bold=True) + 19
            parts.append(mark(kind, right + 11, middle))
    if item.kind == "repeat":
        times = f"×{len(item.children)}"
        right -= badge_width(times) + 6
        parts.append(_times(times, right + 6, middle, item.key, "List them all"))

    figure_width = text_width(figure, 11) + 8 if figure else 0
    title = shortened(caption.title, right - left - figure_width * bool(heat), 12, True, keep_end=bool(item.children))
    room = right - left - text_width(title, 12, bold=True) - 6
    # A class name says more than a shape, so the shape gives way first.
    if figure and (heat or figure_width + min(text_width(caption.note, 11), 110) <= room):
        parts.append(fitted("og-muted", right, middle, figure, 11, anchor="end"))
        room -= figure_width
    parts += _titled(left, middle, title, shortened(caption.note, room, 11))
    if caption.second_line:
        parts.append(fitted("og-muted", left, middle + 16, shortened(caption.second_line, card.width - 36, 11), 11))

    flags = {"og-recomputed": recomputed, "og-rebuilt": is_rebuilt, "og-heated": heat, "og-closed": item.children}
    classes = " ".join([f"og-card og-{card.phase} og-{engine}", *(name for name, is_on in flags.items() if is_on)])
    label = f"{caption.title}, {caption.note}, {card.phase}, {ENGINES[engine]}"
    return tag("g", classes, *parts, data_id=card_id(card), data_key=item.key, aria_label=label)


def draw_heading(outline: Outline, layout: Layout, band: Band) -> Markup:
    """The pill on a frame's upper edge, which collapses it."""
    row, middle = band.row, band.top
    title = shortened(name_of(row.item, row.within), 170, 12, bold=True, keep_end=True)
    note = shortened(class_of(outline, row.item), 130, 11)
    width = 33 + text_width(title, 12, bold=True) + (text_width(note, 11) + 6 if note else 0)
    times, hint = "", ""
    if row.repeat is row.item:
        times, hint = "fold", "Fold them into one"
    elif row.repeat:
        times, hint = f"×{len(row.repeat.children)}", "Sizes inside are for this one. Click to list them all"
    # The badges inside a repeat's frame count one member, so its heading gives the sum.
    is_sample = row.repeat and row.repeat is not row.item and row.repeat.stashed_bytes
    total = f"{format_bytes(row.repeat.stashed_bytes)} in all" if row.repeat and is_sample else ""
    whole = width + (badge_width(times) - 2 if times else 0) + (text_width(total, 11) + 12 if total else 0)
    left = (layout.width - whole) / 2
    parts = [
        tag("title", "", row.item.module),
        tag("rect", "og-pill og-face", x=left, y=middle - 10, width=whole, height=20, rx=10),
        chevron(left + 13, middle, is_open=True),
        *_titled(left + 23, middle, title, note),
    ]
    if row.repeat:
        parts.append(_times(times, left + width - 4, middle, row.repeat.key, hint))
    if total:
        parts.append(fitted("og-total", left + width + badge_width(times) + 2, middle, total, 11))
    key = row.item.key
    data = {"data_id": f"frame:{key}", "data_key": key, "data_extent": band.bottom - band.top}
    return tag("g", "og-opened", *parts, **data, aria_label=f"{title}, {note}, expanded")


def _titled(x: float, middle: float, title: str, note: str) -> list[Markup]:
    after = x + text_width(title, 12, bold=True) + 6
    return [fitted("og-title", x, middle, title, 12, bold=True), fitted("og-muted", after, middle, note, 11)]


def _times(words: str, x: float, middle: float, key: str, hint: str) -> Markup:
    return badge("og-times", words, x, middle, tag("title", "", hint), data_repeat=key)
