"""When a graph runs beside PyTorch again."""

import threading
import weakref
from collections.abc import Hashable

_GROWTH = 8  # so all the checks of a growing input together cost little more than the last
_PATIENCE = 4  # times as many calls pass before each further try
_MOST_TRIES = 6
_MOST_REMEMBERED = 256

_passed: dict[Hashable, int] = {}  # for the latest graphs of all wrappers: the largest size that passed without zeros
_remembering = threading.Lock()


class CheckSchedule:
    """A check shows nothing about far larger sizes, or about a gradient that was zero, as behind a new LoRA adapter."""

    def __init__(self, graph: Hashable) -> None:
        """`graph` is equal for equal graphs, so that an equal model need not be checked again."""
        self._graph, self._size = graph, _passed.get(graph, 0)
        self._tries = 0  # checks in a row that saw a gradient of zeros
        self._calls_left = 0  # of the model, until the next such try; 0 if there is none
        self._call: weakref.ref[object] | None = None

    def is_due(self, size: int, call: object) -> bool:
        """`call` is the same for all runs within one call of the model, between which no weight changes."""
        if size >= _GROWTH * self._size:
            return True
        if not self._calls_left or (self._call and self._call() is call):
            return False
        self._call, self._calls_left = weakref.ref(call), self._calls_left - 1
        return not self._calls_left

    def passed(self, size: int, call: object, saw_zeros: bool) -> None:
        self._size, self._call = max(size, self._size), weakref.ref(call)
        self._tries = self._tries + 1 if saw_zeros else 0
        self._calls_left = _PATIENCE ** (self._tries - 1) if 0 < self._tries <= _MOST_TRIES else 0
        if not saw_zeros:
            with _remembering:
                _passed[self._graph] = max(size, _passed.pop(self._graph, 0))
                if len(_passed) > _MOST_REMEMBERED:
                    del _passed[next(iter(_passed))]
