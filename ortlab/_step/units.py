"""Sizes, times and counts as people read them."""

import codecs
import sys
from collections.abc import Callable, Sequence
from typing import Any

_LOOKALIKES = dict(zip("├│└─−–✓×·µ", "||`---yx.u", strict=True))


def _lookalike(error: Any) -> tuple[str, int]:
    return _LOOKALIKES.get(error.object[error.start], "?"), error.start + 1


codecs.register_error("ortlab", _lookalike)


def printable(text: str) -> str:
    """The text with a lookalike for each character that standard output cannot take, as on Windows with cp1252."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "ortlab").decode(encoding)


def format_bytes(count: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if abs(seconds) >= 1:
        return f"{seconds:.{1 if abs(seconds) >= 10 else 2}f} s"
    if abs(seconds) >= 1e-3:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds * 1e6:.0f} µs"


def signed(words: Callable[[float], str], change: float) -> str:
    return "+" * (change > 0) + words(change)


def first_few(names: Sequence[str], most: int) -> str:
    """Such as "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
