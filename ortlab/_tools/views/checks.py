"""The checks of custom Functions' backward, as a list, as text and as HTML."""

from collections import Counter
from typing import Any

from ortlab._step.checks import BackwardCheck

from . import html

_TITLE = "Backward against finite differences"
_HEADER = ("PythonOp", "argument", "source", "calls", "result")


class CheckTable(list[BackwardCheck]):
    """What `check_python_ops` returns: a list that displays itself."""

    @property
    def wrong(self) -> list[BackwardCheck]:
        return [check for check in self if check.problem]

    def _headline(self) -> str:
        if not self:
            return "No custom autograd Function was given an argument that needs a gradient."
        if not self.wrong:
            return "Every backward agrees with its forward."
        first = self.wrong[0]
        return f"{first.function}, for {first.argument}: {first.problem}."

    def _rows(self) -> list[tuple[str, str, str, int, str]]:
        wrong_first = sorted(self, key=lambda check: not check.problem)
        counts = Counter((check.function, check.argument, check.source, check.problem) for check in wrong_first)
        return [
            (function, argument, source, count, problem or "agrees")
            for (function, argument, source, problem), count in counts.items()
        ]

    def __repr__(self) -> str:
        table = ["", *html.text_table(_HEADER, self._rows())] if self else []
        return "\n".join([self._headline(), *table])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        rows = [[*map(html.code, row[:3]), *row[3:]] for row in self._rows()]
        table = [html.table("Arguments", _HEADER, rows)] if self else []
        return html.card("PythonOps", _TITLE.lower(), [html.paragraph(self._headline()), *table])
