"""Small HTML pieces with inline styles, which survive an untrusted notebook and follow its theme."""

import re
from collections.abc import Collection, Iterable, Sequence
from html import escape

ORT_COLOR = "#2f7de1"
_TAG = re.compile(r"<[^<>]*>")
_RULE = "1px solid rgba(128,128,128,0.25)"
_NO_TEX = "tex2jax_ignore mathjax_ignore"  # a dollar sign in a user's name is no formula


class Html(str):
    """Markup that is already escaped."""


def text(value: object) -> Html:
    return value if isinstance(value, Html) else Html(escape(str(value)))


def code(value: object) -> Html:
    return Html(f'<span style="font-family:monospace">{text(value)}</span>')


def code_block(source: str) -> Html:
    """One click selects all of it."""
    style = "margin:4px 0;padding:6px 10px;border-radius:6px;background:rgba(128,128,128,0.12);user-select:all"
    return Html(f'<pre style="{style};font-size:12px;white-space:pre;overflow-x:auto">{text(source)}</pre>')


def card(title: str, subtitle: str, parts: Iterable[Html]) -> str:
    heading = f'<div style="margin-bottom:8px"><b style="font-size:15px">{text(title)}</b> {muted(subtitle)}</div>'
    style = f"font-size:13px;line-height:1.5;max-width:980px;padding:12px 16px;border:{_RULE};border-radius:8px"
    return f'<div class="{_NO_TEX}" style="{style};overflow-x:auto">{heading}{"".join(parts)}</div>'


def muted(value: object) -> Html:
    return Html(f'<span style="opacity:0.7">{text(value)}</span>')


def paragraph(value: object) -> Html:
    return Html(f'<div style="margin-top:6px">{text(value)}</div>')


def bar(share: float, label: object, width: int = 220) -> Html:
    """Borders draw it, since notebooks strip backgrounds less predictably."""
    filled = round(width * min(max(share, 0), 1))
    parts = ((filled, ORT_COLOR), (width - filled, "rgba(128,128,128,0.25)"))
    style = "display:inline-block;vertical-align:middle;width:{}px;border-top:8px solid {}"
    spans = "".join(f'<span style="{style.format(*part)}"></span>' for part in parts)
    return Html(
        f'<span style="white-space:nowrap">{spans}&nbsp;</span> <span style="display:inline-block">{text(label)}</span>'
    )


def _wrapping(cell: object) -> str:
    """A long cell wraps, but on a phone the table scrolls before a sentence stands one word to a line."""
    return "white-space:nowrap" if len(_TAG.sub("", str(cell))) < 30 else "white-space:normal;min-width:14em"


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = ()) -> Html:
    def row(cells: Sequence[object], tag: str) -> str:
        style = "padding:3px 14px 3px 0;border:0;border-bottom:{};vertical-align:top;{};text-align:{}"
        styles = (
            style.format(_RULE, _wrapping(cell), "right" if at in right else "left") for at, cell in enumerate(cells)
        )
        styled = (f'<{tag} style="{own}">{text(cell)}</{tag}>' for own, cell in zip(styles, cells, strict=True))
        return f'<tr style="background:transparent">{"".join(styled)}</tr>'

    body = "".join([row(header, "th"), *(row(cells, "td") for cells in rows)])
    title = f'<div style="margin-top:12px"><b>{text(caption)}</b></div>' if caption else ""
    return Html(
        f'{title}<table style="border-collapse:collapse;margin:2px 0 0;font-size:12px;table-layout:auto">{body}</table>'
    )


def text_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[int] = (), indent: str = "  "
) -> list[str]:
    """Its lines. The columns with the numbers in `right` are aligned to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def padded(at: int, cell: str) -> str:
        return cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])

    return [indent + "  ".join(padded(at, cell) for at, cell in enumerate(row)).rstrip() for row in cells]
