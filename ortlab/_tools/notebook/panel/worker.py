"""Runs the panel's one job on the thread that runs the user's cells, and only while no cell is running."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from ortlab._tools.notebook.cells import is_unattended

Job = Iterator[float | None]  # yields wherever it may be abandoned, optionally with the seconds to wait

_GATHER_SECONDS = 0.05  # clicks this close together are one change
_BREATH_SECONDS = 0.02


class Worker:
    """A kernel may deliver clicks on another thread, in the middle of the user's training loop.

    Going through the event loop of the cell that opened the panel keeps experiments and cells from ever overlapping.
    """

    def __init__(self) -> None:
        self._current: Job | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        if not is_unattended():  # a program that runs a notebook leaves no time between cells
            with suppress(RuntimeError):
                self._loop = asyncio.get_running_loop()

    def start(self, job: Job, head_start: float = 0) -> None:
        """Abandons the job in progress. The new one runs here for `head_start` seconds or, with no loop, to its end."""
        self._current, deadline = job, time.monotonic() + head_start
        while self._loop is None or self._loop.is_closed() or time.monotonic() < deadline:
            try:
                next(job)
            except StopIteration:
                return
        self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._advance, job)

    def stop(self) -> None:
        self._current = None

    def _advance(self, job: Job) -> None:
        if job is self._current:
            with suppress(StopIteration):
                asyncio.get_running_loop().call_later(next(job) or _BREATH_SECONDS, self._advance, job)
