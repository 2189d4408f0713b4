"""Small pieces of SVG. All text passes through here, and is escaped here."""

from html import escape

from ortlab._step.step import RunsIn

from .captions import printable
from .fonts import text_width


class Markup(str):
    """Text that is already SVG or HTML."""


def tag(name: str, classes: str = "", *children: str, **attributes: object) -> Markup:
    """An element. Attributes that are None are left out, and children that are not Markup are escaped."""
    attributes = {"class": classes or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{_escaped(f"{round(value, 2):.10g}" if isinstance(value, float) else str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    inside = "".join(child if isinstance(child, Markup) else _escaped(child) for child in children)
    return Markup(f"<{name}{written}>{inside}</{name}>")


def _escaped(text: str) -> str:
    return escape(printable(text))


def text(classes: str, x: float, middle: float, *children: str, anchor: str | None = None) -> Markup:
    return tag("text", classes, *children, x=x, y=middle + 4, text_anchor=anchor)


def fitted(
    classes: str, x: float, middle: float, words: str, size: float, bold: bool = False, anchor: str | None = None
) -> Markup:
    """Text that takes exactly its `text_width`, also for a reader who has only wider fonts."""
    width = {"textLength": text_width(words, size, bold), "lengthAdjust": "spacingAndGlyphs"}
    return tag("text", classes, words, x=x, y=middle + 4, text_anchor=anchor, **width) if words else Markup()


def shortened(words: str, width: float, size: float, bold: bool = False, keep_end: bool = False) -> str:
    if text_width(words, size, bold) <= width:
        return words
    room = width - text_width(", …" if "," in words else "…", size, bold)
    kept = ""
    for char in reversed(words) if keep_end else words:
        room -= text_width(char, size, bold)
        if room < 0:
            break
        kept += char
    if len(kept) < 3:
        return ""
    if keep_end:
        return f"…{kept[::-1]}"
    return f"{kept.rpartition(',')[0]}, …" if "," in kept else f"{kept}…"


def box(classes: str, engine: RunsIn, x: float, y: float, width: float, height: float, **attributes: object) -> Markup:
    """Each engine has its own outline: round for ORT, cut corners for a PythonOp, square for PyTorch."""
    if engine != "pythonop":
        radius = min(7, height / 3) if engine == "ort" else None
        return tag("rect", classes, x=x, y=y, width=width, height=height, rx=radius, **attributes)
    cut = min(9, height / 3)
    across, down = width - 2 * cut, height - 2 * cut
    outline = f"h{across:g}l{cut:g} {cut:g}v{down:g}l{-cut:g} {cut:g}h{-across:g}l{-cut:g} {-cut:g}v{-down:g}z"
    return tag("path", classes, d=f"M{x + cut:g} {y:g}{outline}", **attributes)


def mark(kind: str, x: float, y: float) -> Markup:
    """A dot for ORT, a diamond for a PythonOp, a triangle for PyTorch, and a turning arrow for recompute."""
    classes = f"og-mark-{kind}"
    if kind == "ort":
        return tag("circle", classes, cx=x, cy=y, r=3.5)
    if kind == "recomputed":
        turn = tag("path", "og-turn", d=f"M{x + 3.6:g} {y + 1.8:g}a4 4 0 1 1 -1 -4.8")
        return tag("g", "", turn, tag("path", classes, d=f"M{x + 5.2:g} {y - 5.4:g}v4.8h-4.8z"))
    outline = "l5.2 5.2l-5.2 5.2l-5.2 -5.2z" if kind == "pythonop" else "l5.2 9.4h-10.4z"
    return tag("path", classes, d=f"M{x:g} {y - 5.2:g}{outline}")


def chevron(x: float, y: float, is_open: bool) -> Markup:
    outline = f"M{x - 3.5:g} {y - 1.5:g}l3.5 3.5l3.5 -3.5" if is_open else f"M{x - 1.5:g} {y - 3.5:g}l3.5 3.5l-3.5 3.5"
    return tag("path", "og-chevron", d=outline)


def badge(classes: str, words: str, x: float, middle: float, *children: str, **attributes: object) -> Markup:
    """A pill that starts at x, and is `badge_width` wide."""
    width = badge_width(words)
    pill = tag("rect", x=x, y=middle - 8, width=width, height=16, rx=8)
    label = fitted("", x + width / 2, middle - 0.3, words, 10.5, bold=True, anchor="middle")
    return tag("g", classes, *children, pill, label, **attributes)


def badge_width(words: str) -> float:
    return text_width(words, 10.5, bold=True) + 13
