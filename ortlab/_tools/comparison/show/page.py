"""A comparison as HTML that needs no kernel, script or network."""

from collections import Counter
from functools import cache
from importlib.resources import files

import jinja2

from ortlab._step.units import format_seconds
from ortlab._tools.comparison.records import Entry, Findings
from ortlab._tools.comparison.speed import speedup

from .figures import draw_all
from .style import data_url, looks, width
from .summary import largest, outside_operators, summarize
from .table import cells, footnote, heading, problems


def as_html(findings: Findings) -> str:
    plain = findings.entries[0]
    return _template().render(
        findings=findings,
        heading=heading(findings),
        answers=summarize(findings),
        rows=cells(findings),
        footnote=footnote(findings),
        problems=problems(findings),
        looks=looks(findings.entries),
        gains={entry.name: speedup(plain.samples, entry.samples) for entry in findings.finished},
        pictures=[(each.get_suptitle(), data_url(each), width(each)) for each in draw_all(findings).values()],
        operators=_operators,
        outside=lambda entry: outside_operators(plain, entry),
    )


def _operators(entry: Entry, side: str) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for row in entry.modules:
        totals.update(getattr(row, side))
    return dict(totals)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"seconds": format_seconds, "largest": largest}
    return environment.from_string(files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"))
