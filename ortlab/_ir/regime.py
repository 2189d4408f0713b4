"""Lets a graph with symbolic sizes be written one way for small sizes and another for large ones."""

from .dims import Bindings, Dim, evaluate, tidy

Conditions = frozenset[tuple[Dim, int, bool]]  # a size, a limit, and whether the size is above it


class Regime:
    """Answers a rule's questions about sizes from the call that needs the graph, and remembers them.

    The graph then serves every call that gives the same answers. Without a call, symbolic sizes count as small.
    """

    def __init__(self, bindings: Bindings | None = None) -> None:
        self._bindings = bindings
        self.conditions: Conditions = frozenset()

    def exceeds(self, size: Dim, limit: int) -> bool:
        size = tidy(size)
        if isinstance(size, int):
            return size > limit
        if self._bindings is None:
            return False
        answer = evaluate(size, self._bindings) > limit
        self.conditions |= {(size, limit, answer)}
        return answer


def hold(conditions: Conditions, bindings: Bindings) -> bool:
    return all((evaluate(size, bindings) > limit) == answer for size, limit, answer in conditions)
