"""A result is built once as a `Document`, which is then rendered as text or as HTML.

Both show the same words and numbers. Text leaves out only what it cannot do: pictures and folded sections.
All strings are escaped. Styles are inline, so that they survive an untrusted notebook, and follow the page's theme.
"""

import textwrap
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from typing import Any, Literal

from ortlab._step.units import printable

_RULE = "1px solid rgba(128,128,128,0.25)"
_SHADE = "rgba(128,128,128,0.1)"
_TONES = {"plain": "rgba(128,128,128,0.4)", "good": "#2da44e", "bad": "#e5534b"}
_LONG_CELL = 30  # characters, from which a cell wraps
_TEXT_WIDTH = 110
_MOST_TEXT_ROWS = 20
_SORT = """const th = this.parentNode, body = th.closest('table').tBodies[0], isNumber = 'n' in th.dataset;
const sign = (th.ariaSort ? th.ariaSort === 'ascending' : isNumber) ? -1 : 1;
for (const each of th.parentNode.cells) each.ariaSort = each !== th ? null : sign < 0 ? 'descending' : 'ascending';
const order = (a, b) => isNumber ? a.dataset.n - b.dataset.n : a.innerText.localeCompare(b.innerText, 'en-u-kn');
body.append(...[...body.rows].sort((a, b) => sign * order(a.cells[th.cellIndex], b.cells[th.cellIndex])));"""
_SORTABLE_STYLE = f"""<style>div.ortlab-sortable {{
table {{ width: 100%; margin: 0; border-collapse: collapse; table-layout: auto; font-size: 12px; color: inherit }}
table tbody tr:nth-child(n) {{ background: none; &:hover {{ background: {_SHADE} }} }}
table :is(td, th) {{ padding: 3px 12px 3px 0; border: 0; border-bottom: {_RULE}; white-space: nowrap }}
table :is(td, th) {{ text-align: left !important; &[data-n] {{ text-align: right !important }} }}
table thead {{ position: sticky; top: 0; background: var(--jp-layout-color0, Canvas) }}
button {{ padding: 0; border: 0; background: none; color: inherit; font: inherit; cursor: pointer }}
[aria-sort=ascending] button::after {{ content: " ▴" }} [aria-sort=descending] button::after {{ content: " ▾" }}
}}</style>"""


class Element:
    """A part of a document. In its place, a list stands for its items, and any other value for its `str`."""

    def text(self) -> str:
        """A picture or a folded section has none."""
        return ""

    def html(self) -> str:
        raise NotImplementedError


def to_text(content: object) -> str:
    if isinstance(content, list):
        return "".join(map(to_text, content))
    return content.text() if isinstance(content, Element) else str(content)


def to_html(content: object) -> str:
    if isinstance(content, list):
        return "".join(map(to_html, content))
    return content.html() if isinstance(content, Element) else escape(str(content)).replace("\n", "<br>")


@dataclass(frozen=True)
class Span(Element):
    """Words within a line, with a style that only HTML shows."""

    content: object
    style: str

    def text(self) -> str:
        return to_text(self.content)

    def html(self) -> str:
        return f'<span style="{self.style}">{to_html(self.content)}</span>'


def bold(content: object) -> Span:
    return Span(content, "font-weight:bold")


def muted(content: object) -> Span:
    return Span(content, "opacity:0.7")


def code(content: object) -> Span:
    return Span(content, "font-family:monospace")


def bar(share: float, label: str, width: int = 220) -> list[Span]:
    """A bar before its label. Borders draw it, since notebooks strip backgrounds less predictably."""
    filled = round(width * min(max(share, 0), 1))
    style = "display:inline-block;vertical-align:middle;width:{0}px;max-width:{1:.1f}vw;border-top:8px solid {2}"
    lengths = {"#2f7de1": filled, "rgba(128,128,128,0.25)": width - filled}
    parts = [Span("", style.format(length, length / 8, color)) for color, length in lengths.items()]  # less on a phone
    return [Span(parts, "white-space:nowrap;margin-right:8px"), Span(label, "display:inline-block")]


def dot(color: str) -> Span:
    """Ties a table's row to its colour in the pictures."""
    return Span("", f"display:inline-block;margin-right:5px;border:4px solid {color};border-radius:4px")


@dataclass(frozen=True)
class Paragraph(Element):
    """Sentences on lines of their own. A problem is marked in red."""

    content: object
    is_problem: bool = False

    def text(self) -> str:
        return f"{to_text(self.content)}\n"

    def html(self) -> str:
        red = f";padding:5px 10px;border-left:3px solid {_TONES['bad']};background:#e5534b18" if self.is_problem else ""
        return f'<div style="margin-top:6px;overflow-wrap:anywhere{red}">{to_html(self.content)}</div>'


@dataclass(frozen=True)
class CodeBlock(Element):
    """Code for the reader to copy. One click selects all of it."""

    source: str

    def text(self) -> str:
        return textwrap.indent(self.source.rstrip(), "    ") + "\n"

    def html(self) -> str:
        box = f"margin:4px 0;padding:6px 10px;border-radius:6px;background:{_SHADE};overflow-x:auto"
        letters = "font-family:monospace;font-size:12px;white-space:pre;user-select:all"
        return f'<pre style="{box};{letters}">{escape(self.source)}</pre>'


@dataclass(frozen=True)
class Table(Element):
    """Rows under a header, which may be empty. `right` has the numbers of the columns that are aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    right: Collection[int] = ()
    is_wide: bool = False  # it fills the width of the document

    def text(self) -> str:
        rows = [self.header, *self.rows] if self.header else self.rows
        lines = [
            line for row in rows for line in zip_longest(*(to_text(cell).split("\n") for cell in row), fillvalue="")
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

        def padded(column: int, cell: str) -> str:
            return cell.rjust(widths[column]) if column in self.right else cell.ljust(widths[column])

        body = "\n".join("  ".join(padded(*each) for each in enumerate(line)).rstrip() for line in lines)
        return f"\n{self.caption}\n{textwrap.indent(body, '  ')}\n\n" if self.caption else f"\n{body}\n\n"

    def html(self) -> str:
        rows = self._row(self.header, "th") + "".join(self._row(row, "td") for row in self.rows)
        caption = f"<b>{escape(self.caption)}</b>" if self.caption else ""
        style = "border-collapse:collapse;margin:2px 0 0;font-size:12px;table-layout:auto;color:inherit"
        width = ";width:100%" if self.is_wide else ""
        table = f'<table class="ortlab-table" style="{style}{width}">{rows}</table>'
        return f'<div style="margin-top:10px;overflow-x:auto">{caption}{table}</div>'

    def _row(self, cells: Sequence[object], tag: str) -> str:
        def styled(column: int, cell: object) -> str:
            # A long cell wraps, but on a phone the table scrolls before a sentence stands one word to a line.
            is_long = max(map(len, to_text(cell).split("\n"))) >= _LONG_CELL
            wrapping = "white-space:normal;min-width:14em" if is_long else "white-space:nowrap"
            box = f"padding:3px 14px 3px 0;border:0;border-bottom:{_RULE};vertical-align:top"
            side = "right" if column in self.right else "left"
            name = escape(self.header[column]) if self.header else ""
            return f'<{tag} data-column="{name}" style="{box};{wrapping};text-align:{side}">{to_html(cell)}</{tag}>'

        return f'<tr style="background:transparent">{"".join(styled(*each) for each in enumerate(cells))}</tr>'


@dataclass(frozen=True)
class SortableTable(Element):
    """A long table that scrolls, and sorts by a click on a heading. Each cell has its words, and may have a number."""

    header: Sequence[str]
    rows: Sequence[Sequence[tuple[str, float | None]]]

    @property
    def _numeric(self) -> list[int]:
        return [at for at, (_, number) in enumerate(self.rows[0]) if number is not None]

    def text(self) -> str:
        rows = [[words for words, _ in row] for row in self.rows[:_MOST_TEXT_ROWS]]
        more = f"and {len(self.rows) - len(rows)} more\n" if len(self.rows) > len(rows) else ""
        return Table(self.header, rows, right=self._numeric).text() + more

    def html(self) -> str:
        def cell(words: str, number: float | None) -> str:
            return ("<td>" if number is None else f'<td data-n="{number:.6g}">') + f"{escape(words)}</td>"

        head = "".join(
            f'<th{" data-n" * (at in self._numeric)}><button onclick="{_SORT}">{escape(name)}</button></th>'
            for at, name in enumerate(self.header)
        )
        body = "".join(f"<tr>{''.join(cell(*each) for each in row)}</tr>" for row in self.rows)
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        return f'{_SORTABLE_STYLE}<div class="ortlab-sortable" style="max-height:330px;overflow:auto">{table}</div>'


@dataclass(frozen=True)
class Headline:
    """A question that a result answers at its top."""

    question: str
    verdict: str  # a few words
    detail: str
    tone: str = "plain"  # or "good" or "bad"

    def __str__(self) -> str:
        return f"{self.question} {self.verdict}. {self.detail}".strip()


@dataclass(frozen=True)
class Headlines(Element):
    """In HTML they are cards side by side."""

    headlines: Sequence[Headline]

    def text(self) -> str:
        answers = (textwrap.fill(str(each), _TEXT_WIDTH, subsequent_indent="  ") for each in self.headlines)
        return "\n" + "\n".join(answers) + "\n\n"

    def html(self) -> str:
        box = f"padding:9px 12px;border-radius:7px;background:{_SHADE};font-size:12px;overflow-wrap:anywhere"
        cards = (
            f'<div style="{box};border-top:3px solid {_TONES[each.tone]}">{muted(each.question).html()}'
            f'<div style="margin:1px 0 4px;font-size:15px;line-height:1.25"><b>{escape(each.verdict)}</b></div>'
            f"{escape(each.detail)}</div>"
            for each in self.headlines
        )
        grid = "display:grid;grid-template-columns:repeat(auto-fit,minmax(205px,1fr));gap:8px;margin:10px 0"
        return f'<div style="{grid}">{"".join(cards)}</div>'


def png_url(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"


@dataclass(frozen=True)
class Figures(Element):
    """Matplotlib figures. They are slow to draw, so `draw` is called only for HTML."""

    draw: Callable[[], Iterable[Any]]

    def html(self) -> str:
        from .plotting import png, width

        images = (
            f'<img src="{png_url(png(each))}" width="{width(each)}" alt="{escape(each.get_suptitle())}" '
            'style="max-width:100%;margin:4px 0 8px;vertical-align:top">'
            for each in self.draw()
        )
        on_dark = '<style>[data-jp-theme-light="false"] .ortlab-figures img { filter: brightness(1.25) }</style>'
        return f'{on_dark}<div class="ortlab-figures" style="margin-top:8px">{"".join(images)}</div>'


@dataclass(frozen=True)
class Folded(Element):
    """Detail that few readers need, behind a title that opens it."""

    title: str
    elements: list[Any]

    def html(self) -> str:
        title = f'<summary style="cursor:pointer">{escape(self.title)}</summary>'
        return f'<details style="margin-top:8px">{title}{to_html(self.elements)}</details>'


@dataclass(frozen=True)
class Document(Element):
    """All that one result shows."""

    title: str
    subtitle: str
    elements: list[Any]
    heading: Literal["{}: {}", "{} ({})"] = "{}: {}"  # how text joins the title and the subtitle
    has_frame: bool = True  # without one, two figures fit side by side on a laptop

    def text(self) -> str:
        parts = [self.heading.format(self.title, self.subtitle) + "\n"]
        for text in filter(None, map(to_text, self.elements)):
            parts.append(text.removeprefix("\n") if parts[-1].endswith("\n\n") else text)
        return "".join(parts).rstrip()

    def html(self) -> str:
        title = f'<b style="font-size:15px">{escape(self.title)}</b> {muted(self.subtitle).html()}'
        frame = f";padding:12px 16px;border:{_RULE};border-radius:8px" if self.has_frame else ""
        # The classes say that a dollar sign in a user's name is no formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="font-size:13px;line-height:1.5;max-width:980px{frame}">'
            f'<div style="margin-bottom:8px">{title}</div>{to_html(self.elements)}</div>'
        )


class Displayable:
    """A result that shows its document: as text when it is printed, and as HTML in a notebook."""

    def _document(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return printable(self._document().text())

    def _repr_html_(self) -> str:
        return self._document().html()
