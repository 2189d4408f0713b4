"""Runs the panel's one job on the thread that runs the user's cells, and only while no cell is running."""

import asyncio
from collections.abc import Callable, Iterator

_GATHER_SECONDS = 0.05  # clicks this close together are one change
_BREATH_SECONDS = 0.02


class Worker:
    """The job is a generator that yields wherever it may be abandoned, optionally with the seconds to wait.

    A kernel may deliver clicks on another thread, in the middle of the user's training loop. Going through the
    event loop of the cell that opened the panel keeps experiments and cells from ever overlapping.
    """

    def __init__(self, job: Callable[[], Iterator[float | None]]) -> None:
        self._job = job
        self._current: Iterator[float | None] | None = None
        try:
            self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None

    def restart(self) -> None:
        """Abandons the run in progress. Without an event loop, the new one is finished on return."""
        self._current = run = self._job()
        if self._loop is None or self._loop.is_closed():
            for _ in run:
                pass
        else:
            self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._advance, run)

    def stop(self) -> None:
        self._current = None

    def _advance(self, run: Iterator[float | None]) -> None:
        if run is not self._current:
            return
        for pause in run:
            asyncio.get_running_loop().call_later(pause or _BREATH_SECONDS, self._advance, run)
            return
