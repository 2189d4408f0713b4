"""The checks of custom Functions' backward, as a list that displays itself."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from .document import Displayable, Document, Paragraph, Table, code


@dataclass(frozen=True, slots=True)
class BackwardCheck:
    """Whether a custom Function's backward is right, for one argument of one call."""

    function: str
    argument: str
    module: str
    source: str
    ratio: float | None  # of the gradient that backward gives to the true one, if it is a multiple of that
    problem: str  # "" if they agree


class CheckTable(Displayable, list[BackwardCheck]):
    """What `check_python_ops` returns: a list that displays itself."""

    def __init__(self, checks: Iterable[BackwardCheck], unchecked: int) -> None:
        super().__init__(checks)
        self.unchecked = unchecked  # calls whose arguments were not kept

    @property
    def wrong(self) -> list[BackwardCheck]:
        return [check for check in self if check.problem]

    def _headline(self) -> str:
        if not self:
            return "No custom autograd Function was given an argument that needs a gradient."
        if not self.wrong:
            return f"Every backward {'that was checked ' * bool(self.unchecked)}agrees with its forward."
        first = self.wrong[0]
        return f"{first.function}, for {first.argument}: {first.problem}."

    def _document(self) -> Document:
        wrong_first = sorted(self, key=lambda check: not check.problem)
        counts = Counter((check.function, check.argument, check.source, check.problem) for check in wrong_first)
        rows = [(*map(code, names), count, problem or "agrees") for (*names, problem), count in counts.items()]
        table = [Table(("PythonOp", "argument", "source", "calls", "result"), rows, "Arguments")] if rows else []
        sentences = [Paragraph(self._headline())]
        if self.unchecked:
            sentences.append(
                Paragraph(f"The block made too many calls to keep, so {self.unchecked:,} were not checked.")
            )
        return Document("PythonOps", "backward against finite differences", [*sentences, *table])
