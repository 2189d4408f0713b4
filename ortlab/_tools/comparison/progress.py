"""A progress bar for a notebook or a terminal, which leaves nothing behind."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from IPython import get_ipython
from IPython.display import DisplayHandle

from ortlab._capture.progress import observers

_REDRAW_SECONDS = 0.2
_BAR_CHARACTERS = 20


@contextmanager
def observing_builds(observer: Callable[[str | None], None]) -> Iterator[None]:
    """Tells `observer` alone what is being traced or built, so that no second progress line appears."""
    usual, observers[:] = observers[:], [observer]
    try:
        yield
    finally:
        observers[:] = usual


class Progress(ExitStack):
    """The bar of one comparison, or of a panel as it opens."""

    def __init__(self, title: str, visible: bool) -> None:
        super().__init__()
        self._title = title
        self._cell = DisplayHandle() if visible and hasattr(get_ipython(), "kernel") else None
        self._terminal = visible and self._cell is None and sys.stderr.isatty()
        self._stage = "", 0, 1
        self._detail, self._fraction, self._drawn = "starting", 0.0, 0.0

    def __enter__(self) -> "Progress":
        if self._cell:
            self._cell.display({}, raw=True)
            self.callback(self._cell.update, {}, raw=True)
        elif self._terminal:
            self.callback(print, "\r\x1b[K", end="", file=sys.stderr, flush=True)
        self.enter_context(observing_builds(self._draw))
        self._draw()
        self._drawn = 0.0
        return self

    def stage(self, name: str, index: int, count: int) -> None:
        self._stage, self._drawn = (name, index, count), 0.0

    def advance(self, detail: str, fraction_of_stage: float) -> None:
        self._detail, self._fraction = detail, (self._stage[1] + fraction_of_stage) / self._stage[2]
        if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            self._draw()

    def _draw(self, building: str | None = None) -> None:
        self._drawn = time.monotonic()
        text = f"{self._title}: " + " · ".join(filter(None, (self._stage[0], self._detail, building)))
        if self._cell:
            bar = f'<progress value="{self._fraction:.3f}" style="width: 14em; vertical-align: middle"></progress>'
            self._cell.update({"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}, raw=True)
        elif self._terminal:
            bar = "#" * round(self._fraction * _BAR_CHARACTERS)
            print(f"\r[{bar:{_BAR_CHARACTERS}}] {text[:56]}\x1b[K", end="", file=sys.stderr, flush=True)
