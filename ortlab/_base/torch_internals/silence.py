"""Hides what Dynamo logs and warns of while it traces. Other threads are still heard, and so is ortlab."""

import contextlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator

from torch._logging._internal import trace_log

from ortlab._base.attributes import replaced
from ortlab._base.errors import OrtlabWarning

_silenced = threading.local()


def _is_silenced() -> bool:
    return getattr(_silenced, "is_on", False)


class _MatchesOnSilencedThread(type):
    """Takes the place of a pattern in a warning filter, so that the filter holds on one thread only."""

    def __subclasscheck__(cls, category: type) -> bool:
        return _is_silenced() and not issubclass(category, OrtlabWarning)


class _SilencedWarning(Warning, metaclass=_MatchesOnSilencedThread):
    """As the category of a filter, which holds for the whole process, this picks one thread's warnings."""


@contextlib.contextmanager
def silence() -> Iterator[None]:
    handle = logging.Logger.handle

    def handle_unless_silenced(logger: logging.Logger, record: logging.LogRecord) -> None:
        if not _is_silenced():
            handle(logger, record)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(_silenced, "is_on", True))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=_SilencedWarning))
        if not os.environ.keys() & {"TORCH_LOGS", "TORCH_TRACE"}:
            stack.enter_context(replaced(logging.Logger, "handle", handle_unless_silenced))
            stack.enter_context(replaced(trace_log, "handlers", []))  # or its records are made, at some cost
        yield
