"""Tells whoever listens what a slow call is doing."""

from collections.abc import Callable

# Each is given a message while a call traces or builds, and None when that call ends.
observers: list[Callable[[str | None], None]] = []


def announce(message: str | None) -> None:
    for observer in tuple(observers):
        observer(message)
