"""A line that says what slow work is doing, in a cell or a terminal, and goes away when that work ends."""

import contextvars
import html
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from IPython.display import DisplayHandle

from ortlab._capture.transitions import progress_observers
from ortlab._tools.notebook.kernel import kernel_shell

T = TypeVar("T")

_QUIET_SECONDS = 1.0  # a quicker call of a model shows nothing
_BAR_CHARACTERS = 20


@contextmanager
def _progress_line() -> Iterator[Callable[[str, float | None], None]]:
    """Yields a function that draws a text and the fraction that is done, which is None if nobody knows it."""
    cell = DisplayHandle()

    def draw_in_cell(text: str, fraction: float | None) -> None:
        value = "" if fraction is None else f' value="{fraction:.3f}"'
        bar = f'<progress{value} style="width: 12em; vertical-align: middle"></progress>'
        cell.update({"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}, raw=True)

    def draw_in_terminal(text: str, fraction: float | None) -> None:
        bar = "#" * round((fraction or 0) * _BAR_CHARACTERS)
        print(f"\r[{bar:{_BAR_CHARACTERS}}] {text[:56]}\x1b[K", end="", file=sys.stderr, flush=True)

    with ExitStack() as clearing:
        if kernel_shell():
            cell.display({}, raw=True)
            clearing.callback(cell.update, {}, raw=True)
        else:
            clearing.callback(print, "\r\x1b[K", end="", file=sys.stderr, flush=True)
        yield draw_in_cell if kernel_shell() else draw_in_terminal


@contextmanager
def observing_builds(observer: Callable[[str | None], None]) -> Iterator[None]:
    """Tells `observer` alone what is being traced or built, so that no second progress line appears."""
    usual, progress_observers[:] = progress_observers[:], [observer]
    try:
        yield
    finally:
        progress_observers[:] = usual


class Progress(ExitStack):
    """The progress of a comparison, or of a panel as it opens. It draws between measurements, to disturb none."""

    def __init__(self, title: str, opening: str, visible: bool = True) -> None:
        super().__init__()
        self._title = title
        self._opening = opening  # what it says outside every loop
        self._is_visible = visible and bool(kernel_shell() or sys.stderr.isatty())
        self._loops: list[tuple[str, int, int]] = []  # outermost first: the item in words, its index, and the count

    def __enter__(self) -> "Progress":
        self._line = self.enter_context(_progress_line()) if self._is_visible else None
        self.enter_context(observing_builds(self._draw))
        self._draw()
        return self

    def through(self, items: Collection[T], in_words: Callable[[T], str] = str) -> Iterator[T]:
        """Shows each item while it is worked on. An inner loop divides the share of the outer loop's item."""
        outer = self._loops
        for index, item in enumerate(items):
            self._loops = [*outer, (in_words(item), index, len(items))]
            self._draw()
            yield item
        self._loops = outer

    def _draw(self, building: str | None = None) -> None:
        fraction = 0.0
        for _, index, count in reversed(self._loops):
            fraction = (index + fraction) / count
        words = [each for each, *_ in self._loops] or [self._opening]
        if self._line:
            self._line(f"{self._title}: {' · '.join(filter(None, (*words, building)))}", fraction)


class _CallProgress:
    """The progress of a wrapped model's call. A thread draws it, since one trace can keep the caller busy for long."""

    def __init__(self) -> None:
        self._message: str | None = None
        self._finished = threading.Event()
        self._thread: threading.Thread | None = None

    def __call__(self, message: str | None) -> None:
        self._message = message or self._message
        if message and not self._thread:
            self._finished = threading.Event()
            in_this_cell = contextvars.copy_context().run  # ipykernel finds an output's cell by a context variable
            self._thread = threading.Thread(target=in_this_cell, args=[self._draw, self._finished], daemon=True)
            self._thread.start()
        elif message is None and (thread := self._thread):
            self._thread = None
            self._finished.set()
            thread.join()

    def _draw(self, finished: threading.Event) -> None:
        started = time.monotonic()
        if not finished.wait(_QUIET_SECONDS):
            with _progress_line() as draw:
                while not finished.is_set():
                    draw(f"ortlab: {self._message} ({time.monotonic() - started:.0f} s)", None)
                    finished.wait(0.5)


def show_progress_in_cells() -> None:
    """Does nothing outside a Jupyter kernel, where other output would break into the line."""
    if kernel_shell() and not any(isinstance(observer, _CallProgress) for observer in progress_observers):
        progress_observers.append(_CallProgress())
