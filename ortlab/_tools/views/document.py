"""A result is built once as a `Document`, which is then rendered as text or as HTML.

Both show the same words and numbers. Text leaves out only what it cannot do: pictures and folded sections.
All strings are escaped. Styles are inline, so that they survive an untrusted notebook, and follow the page's theme.
"""

import textwrap
from base64 import b64encode
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from ortlab._step.units import printable

Row = Sequence[object]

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


class Element(NamedTuple):
    """A part of a document, in both forms. One that has nothing to say, such as a table without rows, is empty."""

    text: str = ""
    html: str = ""


def joined(content: object) -> Element:
    """A list stands for its items, and any value that is no element for its `str`."""
    if isinstance(content, list):
        parts = list(map(joined, content))
        return Element("".join(part.text for part in parts), "".join(part.html for part in parts))
    if isinstance(content, Element):
        return content
    return Element(str(content), escape(str(content)).replace("\n", "<br>"))


def span(content: object, style: str) -> Element:
    """Words within a line, with a style that only HTML shows."""
    text, html = joined(content)
    return Element(text, f'<span style="{style}">{html}</span>')


bold = partial(span, style="font-weight:bold")
muted = partial(span, style="opacity:0.7")
code = partial(span, style="font-family:monospace")


def bar(share: float, label: str, width: int = 220) -> Element:
    """A bar before its label. Borders draw it, since notebooks strip backgrounds less predictably."""
    filled = round(width * min(max(share, 0), 1))
    style = "display:inline-block;vertical-align:middle;width:{0}px;max-width:{1:.1f}vw;border-top:8px solid {2}"
    lengths = {"#2f7de1": filled, "rgba(128,128,128,0.25)": width - filled}
    parts = [span("", style.format(length, length / 8, color)) for color, length in lengths.items()]  # less on a phone
    return joined([span(parts, "white-space:nowrap;margin-right:8px"), span(label, "display:inline-block")])


def dot(color: str) -> Element:
    """Ties a table's row to its colour in the pictures."""
    return span("", f"display:inline-block;margin-right:5px;border:4px solid {color};border-radius:4px")


def paragraph(content: object, is_problem: bool = False) -> Element:
    """Sentences on lines of their own. A problem is marked in red."""
    text, html = joined(content)
    red = f";padding:5px 10px;border-left:3px solid {_TONES['bad']};background:#e5534b18" if is_problem else ""
    box = f'<div style="margin-top:6px;overflow-wrap:anywhere{red}">{html}</div>'
    return Element(f"{text}\n", box) if text else Element()


def code_block(source: str) -> Element:
    """Code for the reader to copy. One click selects all of it."""
    box = f"margin:4px 0;padding:6px 10px;border-radius:6px;background:{_SHADE};overflow-x:auto"
    letters = "font-family:monospace;font-size:12px;white-space:pre;user-select:all"
    html = f'<pre style="{box};{letters}">{escape(source)}</pre>'
    return Element(textwrap.indent(source.rstrip(), "    ") + "\n", html) if source else Element()


def table(
    header: Sequence[str], rows: Sequence[Row], caption: str = "", right: Collection[int] = (), is_wide: bool = False
) -> Element:
    """The header may be empty. `right` has the numbers of the columns that are aligned to the right."""

    def cell(tag: str, column: int, content: object) -> str:
        text, html = joined(content)
        # A long cell wraps, but on a phone the table scrolls before a sentence stands one word to a line.
        is_long = max(map(len, text.split("\n"))) >= _LONG_CELL
        wrapping = "white-space:normal;min-width:14em" if is_long else "white-space:nowrap"
        box = f"padding:3px 14px 3px 0;border:0;border-bottom:{_RULE};vertical-align:top"
        side = "right" if column in right else "left"
        name = escape(header[column]) if header else ""
        return f'<{tag} data-column="{name}" style="{box};{wrapping};text-align:{side}">{html}</{tag}>'

    def line(tag: str, row: Row) -> str:
        return f'<tr style="background:transparent">{"".join(cell(tag, *each) for each in enumerate(row))}</tr>'

    if not rows:
        return Element()
    text = _aligned([header, *rows] if header else rows, right)
    title = f"<b>{escape(caption)}</b>" if caption else ""
    style = "border-collapse:collapse;margin:2px 0 0;font-size:12px;table-layout:auto;color:inherit"
    lines = line("th", header) + "".join(line("td", row) for row in rows)
    html = f'<table class="ortlab-table" style="{style}{";width:100%" if is_wide else ""}">{lines}</table>'
    return Element(
        f"\n{caption}\n{textwrap.indent(text, '  ')}\n\n" if caption else f"\n{text}\n\n",
        f'<div style="margin-top:10px;overflow-x:auto">{title}{html}</div>',
    )


def _aligned(rows: Sequence[Row], right: Collection[int]) -> str:
    lines = [line for row in rows for line in zip_longest(*(joined(c).text.split("\n") for c in row), fillvalue="")]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])

    return "\n".join("  ".join(padded(*each) for each in enumerate(line)).rstrip() for line in lines)


def sortable_table(header: Sequence[str], rows: Sequence[Sequence[tuple[str, float | None]]]) -> Element:
    """A long table that scrolls, and sorts by a click on a heading. Each cell has its words, and may have a number."""

    def cell(words: str, number: float | None) -> str:
        return ("<td>" if number is None else f'<td data-n="{number:.6g}">') + f"{escape(words)}</td>"

    numeric = [at for at, (_, number) in enumerate(rows[0]) if number is not None]
    first = [[words for words, _ in row] for row in rows[:_MOST_TEXT_ROWS]]
    more = f"and {len(rows) - len(first)} more\n" if len(rows) > len(first) else ""
    head = "".join(
        f'<th{" data-n" * (at in numeric)}><button onclick="{_SORT}">{escape(name)}</button></th>'
        for at, name in enumerate(header)
    )
    body = "".join(f"<tr>{''.join(cell(*each) for each in row)}</tr>" for row in rows)
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    html = f'{_SORTABLE_STYLE}<div class="ortlab-sortable" style="max-height:330px;overflow:auto">{grid}</div>'
    return Element(table(header, first, right=numeric).text + more, html)


class Headline(NamedTuple):
    """A question that a result answers at its top."""

    question: str
    verdict: str  # a few words
    detail: str
    tone: str = "plain"  # or "good" or "bad"

    def __str__(self) -> str:
        return f"{self.question} {self.verdict}. {self.detail}".strip()


def cards(headlines: Sequence[Headline]) -> Element:
    """In HTML they stand side by side."""
    text = "\n".join(textwrap.fill(str(each), _TEXT_WIDTH, subsequent_indent="  ") for each in headlines)
    box = f"padding:9px 12px;border-radius:7px;background:{_SHADE};font-size:12px;overflow-wrap:anywhere"
    html = "".join(
        f'<div style="{box};border-top:3px solid {_TONES[tone]}">{muted(question).html}'
        f'<div style="margin:1px 0 4px;font-size:15px;line-height:1.25"><b>{escape(verdict)}</b></div>'
        f"{escape(detail)}</div>"
        for question, verdict, detail, tone in headlines
    )
    grid = "display:grid;grid-template-columns:repeat(auto-fit,minmax(205px,1fr));gap:8px;margin:10px 0"
    return Element(f"\n{text}\n\n", f'<div style="{grid}">{html}</div>')


def folded(title: str, *elements: Element) -> Element:
    """Detail that few readers need, behind a title that opens it."""
    summary = f'<summary style="cursor:pointer">{escape(title)}</summary>'
    return Element(html=f'<details style="margin-top:8px">{summary}{joined(list(elements)).html}</details>')


def png_url(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"


def side_by_side(figures: Mapping[str, Any]) -> str:
    """Matplotlib figures as HTML."""
    from .plotting import png, width

    images = (
        f'<img src="{png_url(png(each))}" width="{width(each)}" alt="{escape(each.get_suptitle())}" '
        'style="max-width:100%;margin:4px 0 8px;vertical-align:top">'
        for each in figures.values()
    )
    on_dark = '<style>[data-jp-theme-light="false"] .ortlab-figures img { filter: brightness(1.25) }</style>'
    return f'{on_dark}<div class="ortlab-figures" style="margin-top:8px">{"".join(images)}</div>'


@dataclass(frozen=True)
class Document:
    """All that one result shows. A string is a paragraph. A function draws a picture as HTML, and only if asked."""

    title: str
    subtitle: str
    elements: Sequence[Element | str | Callable[[], str]]
    heading: Literal["{}: {}", "{} ({})"] = "{}: {}"  # how text joins the title and the subtitle
    has_frame: bool = True  # without one, two figures fit side by side on a laptop

    def text(self) -> str:
        text = self.heading.format(self.title, self.subtitle) + "\n"
        for part in (_block(each).text for each in self.elements if not callable(each)):
            text += part.removeprefix("\n") if text.endswith("\n\n") else part
        return text.rstrip()

    def html(self) -> str:
        title = f'<b style="font-size:15px">{escape(self.title)}</b> {muted(self.subtitle).html}'
        frame = f";padding:12px 16px;border:{_RULE};border-radius:8px" if self.has_frame else ""
        body = "".join(each() if callable(each) else _block(each).html for each in self.elements)
        # The classes say that a dollar sign in a user's name is no formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="font-size:13px;line-height:1.5;max-width:980px{frame}">'
            f'<div style="margin-bottom:8px">{title}</div>{body}</div>'
        )


def _block(element: Element | str) -> Element:
    return paragraph(element) if isinstance(element, str) else element


class Displayable:
    """A result that shows its document: as text when it is printed, and as HTML in a notebook."""

    def _document(self) -> Document:
        raise NotImplementedError

    def __repr__(self) -> str:
        return printable(self._document().text())

    def _repr_html_(self) -> str:
        return self._document().html()
