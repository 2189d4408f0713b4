"""Ctrl-C during a wrapped call is noted, and raised at the next point where that is safe.

Raised at any moment, it could be swallowed by one of Dynamo's guards, abort the process from within C++, or leave a
fake-tensor mode switched on. The user's own Python is still interrupted at once.
"""

import _signal as signal  # the module `signal` turns each handler into an enum or back, and is ten times slower
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from .folders import OWN_FOLDER
from .torch_internals import frames, modules

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATIENCE = 3.0  # seconds, after which one more Ctrl-C is raised wherever it lands
_traced_callers: set[CodeType] = set()
_plain_callers: set[CodeType] = set()


class _Signals(threading.local):
    """Only the main thread's is ever changed."""

    handler: Any = None  # the one that was set before ours, and that a deferred Ctrl-C goes to
    is_deferring = False
    pending_since: float | None = None


_signals = _Signals()


def calls_traced_code(function: _Function) -> _Function:
    """What the function calls may be interrupted, except while Dynamo checks its guards."""
    _traced_callers.add(function.__code__)
    return function


def calls_plain_code(function: _Function) -> _Function:
    """What the function calls may be interrupted."""
    _plain_callers.add(function.__code__)
    return function


@frames.untraced
def deferring(function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls the function, with Ctrl-C put off until `raise_if_pending` or the end of the call."""
    if _signals.is_deferring or threading.current_thread() is not threading.main_thread():
        return function(*args)
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        return function(*args)
    if handler is not _on_signal:
        _signals.handler = handler
    try:
        _signals.is_deferring = True
        signal.signal(signal.SIGINT, _on_signal)
        return function(*args)
    except KeyboardInterrupt:
        _signals.pending_since = None
        raise
    finally:
        try:
            if signal.getsignal(signal.SIGINT) is _on_signal:  # the model may have set one of its own
                signal.signal(signal.SIGINT, _signals.handler)
        finally:
            _signals.is_deferring = False
        raise_if_pending()


def raise_if_pending() -> None:
    if _signals.pending_since is not None:
        _signals.pending_since = None
        _signals.handler(signal.SIGINT, None)


@frames.untraced
def _on_signal(number: int, frame: FrameType | None) -> None:
    callback = frames.set_callback(None)  # or Dynamo would trace this handler's callees
    try:
        now = time.monotonic()
        since = _signals.pending_since = _signals.pending_since or now
        if not _signals.is_deferring or now - since > PATIENCE or _is_users_code(frame, is_traced=bool(callback)):
            _signals.pending_since = None
            _signals.handler(number, frame)
    finally:
        frames.set_callback(callback)


def _is_users_code(innermost: FrameType | None, *, is_traced: bool) -> bool:
    """Dynamo switches its callback off while it checks guards, which may call any Python."""
    frame = innermost
    while frame is not None and not frame.f_code.co_filename.startswith(OWN_FOLDER):
        if modules.is_machinery(frame.f_code):
            return False
        frame = frame.f_back
    if frame is None or frame is innermost:
        return False
    return frame.f_code in _plain_callers or (is_traced and frame.f_code in _traced_callers)
