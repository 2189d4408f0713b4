"""Dynamo has one current cache for the whole process. Threads may be in one wrapper together, but not in two."""

import os
import threading
import time

from ortlab._base import interrupts
from ortlab._base.torch_internals import frames

PATIENCE = 10.0  # seconds; the thread whose turn it is may itself be waiting for this one

_lock = threading.Lock()
_holders: set[object] = set()
_outer_cache = -1


def take(holder: object, cache: int) -> bool:
    """Makes the cache current. False if another stayed in use for too long."""
    global _outer_cache
    deadline = 0.0
    while True:
        with _lock:
            if not _holders:
                _outer_cache = frames.get_cache()
                _holders.add(holder)
                frames.set_cache(cache)
                # Or a checkpoint's second run could pick another trace than its first, and save other tensors.
                frames.prefer_latest_trace(False)
                return True
            if frames.get_cache() == cache:
                _holders.add(holder)
                return True
        deadline = deadline or time.monotonic() + PATIENCE
        if time.monotonic() > deadline:
            return False
        interrupts.raise_if_pending()
        time.sleep(0.0002)


def end(holder: object) -> None:
    """Safe to repeat."""
    with _lock:
        if holder in _holders and len(_holders) == 1:
            frames.set_cache(_outer_cache)
            frames.prefer_latest_trace(True)
        _holders.discard(holder)


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.Lock()
    _holders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
