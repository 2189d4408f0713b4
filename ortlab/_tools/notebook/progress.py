"""A line in the cell that says what a long call is doing, and goes away when it ends."""

import contextvars
import html
import threading
import time

from IPython import get_ipython
from IPython.display import DisplayHandle

from ortlab._capture.progress import observers

_QUIET_SECONDS = 1.0  # a quicker call shows nothing
_TICK_SECONDS = 0.5


class _Ticker(threading.Thread):
    """Draws from a thread, because one trace can keep the calling thread busy for many seconds."""

    def __init__(self, message: str) -> None:
        super().__init__(name="ortlab progress", daemon=True)
        self.message = message
        self.finished = threading.Event()
        self._cell = contextvars.copy_context()  # ipykernel finds the cell of an output by a context variable

    def run(self) -> None:
        self._cell.run(self._draw_until_finished)

    def _draw_until_finished(self) -> None:
        started = time.monotonic()
        if self.finished.wait(_QUIET_SECONDS):
            return
        line = DisplayHandle()
        line.display(self._bundle(started), raw=True)
        while not self.finished.wait(_TICK_SECONDS):
            line.update(self._bundle(started), raw=True)
        line.update({}, raw=True)

    def _bundle(self, started: float) -> dict[str, str]:
        text = f"ortlab: {self.message} ({time.monotonic() - started:.0f} s)"
        markup = f'<progress style="width: 6em; vertical-align: middle"></progress> {html.escape(text)}'
        return {"text/plain": text, "text/html": markup}


class _ProgressLine:
    """Hears what is being built, and keeps a ticker running for as long as that lasts."""

    def __init__(self) -> None:
        self._ticker: _Ticker | None = None

    def __call__(self, message: str | None) -> None:
        ticker = self._ticker
        if ticker and message is None:
            self._ticker = None
            ticker.finished.set()
            ticker.join()
        elif ticker and message:
            ticker.message = message
        elif message:
            self._ticker = _Ticker(message)
            self._ticker.start()


def show_progress_in_cells() -> None:
    """Does nothing outside a Jupyter kernel, where an output cannot be taken back."""
    if hasattr(get_ipython(), "kernel") and not any(isinstance(observer, _ProgressLine) for observer in observers):
        observers.append(_ProgressLine())
