"""Lets one fragment be written in different ways for different calls, such as short inputs and long ones."""

from .dims import Bindings, Dim, evaluate, tidy

Question = tuple[Dim, int] | None  # whether a size is above a limit; None asks whether the call is strict
Conditions = frozenset[tuple[Question, bool]]


class Regime:
    """Answers a rule's questions from the call that needs the graph, and remembers them.

    The graph then serves every call that gives the same answers. Without a call, symbolic sizes count as small.
    """

    def __init__(self, bindings: Bindings | None = None, is_strict: bool = False, for_file: bool = False) -> None:
        self._bindings = bindings
        self._is_strict = is_strict
        self.for_file = for_file  # an exported file holds no float64, and has no PyTorch to fall back on
        self.conditions: Conditions = frozenset()

    def exceeds(self, size: Dim, limit: int) -> bool:
        size = tidy(size)
        if isinstance(size, int):
            return size > limit
        return self._bindings is not None and self._ask((size, limit))

    def is_strict(self) -> bool:
        """Whether all work must stay in ORT, even where PyTorch is quicker."""
        return self._ask(None)

    def meets(self, conditions: Conditions) -> bool:
        return all(self._answer(question) == answer for question, answer in conditions)

    def _ask(self, question: Question) -> bool:
        answer = self._answer(question)
        self.conditions |= {(question, answer)}
        return answer

    def _answer(self, question: Question) -> bool:
        if question is None:
            return self._is_strict
        size, limit = question
        return evaluate(size, self._bindings or {}) > limit
