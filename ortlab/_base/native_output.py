"""Keeps lines that native libraries write straight to a file descriptor from the user."""

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator

_redirecting = threading.Lock()


@contextlib.contextmanager
def without_lines(descriptor: int, pattern: re.Pattern[bytes]) -> Iterator[None]:
    """Whatever else is written there meanwhile is passed on at the end."""
    with _redirecting, tempfile.TemporaryFile("a+b") as held, os.fdopen(os.dup(descriptor), "wb") as stream:
        try:
            os.dup2(held.fileno(), descriptor)
            yield
        finally:
            os.dup2(stream.fileno(), descriptor)
            held.seek(0)
            stream.write(pattern.sub(b"", held.read()))
