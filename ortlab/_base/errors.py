"""The errors and warnings that ortlab raises on its own account."""

import os
import sys
import traceback
import warnings
from numbers import Integral

DEBUG_SWITCH = "ORTLAB_DEBUG"

_NOT_THE_USERS = ("contextlib", "ortlab", "torch")
_reported_faults: set[tuple[type, object]] = set()


class OrtlabError(RuntimeError):
    """ortlab cannot do what was asked; the message names the cause."""


class StrictError(OrtlabError):
    """With `strict=True`, tensor work would have been left in PyTorch."""


class FailedRehearsal(OrtlabError):
    """The model raised an error, which is this one's cause, while its step was rehearsed."""


class OrtlabWarning(UserWarning):
    """Something that the user would want to know, though the numbers are right."""


class OwnFaultWarning(OrtlabWarning):
    """ortlab's own code failed, and PyTorch did the work in its place."""


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Checks an argument that counts something."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def first_line(message: BaseException | str) -> str:
    return str(message).strip().partition("\n")[0]


def describe_own_fault(error: Exception, doing: str) -> str:
    return f"ortlab failed while {doing} ({type(error).__name__}: {first_line(error)})"


def report_own_fault(error: Exception, doing: str) -> str:
    """Warns of an error in ortlab's own code, once for each kind of error and line that raised it.

    `doing` completes "ortlab failed while ...", as in "lowering aten.gelu". The result completes
    "left in PyTorch because ...". With ORTLAB_DEBUG=1 the error is raised instead, with its traceback.
    """
    if os.environ.get(DEBUG_SWITCH) == "1":
        raise error
    reason = describe_own_fault(error, doing)
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    kind = type(error), places[-1] if places else doing
    if kind not in _reported_faults:
        _reported_faults.add(kind)
        message = (
            f"{reason}. This is a fault in ortlab, not in your model. PyTorch runs that part, so the numbers are "
            f"still PyTorch's. Set the environment variable {DEBUG_SWITCH}=1 to raise it with its full traceback."
        )
        warn(message, OwnFaultWarning)
    return reason


def warn(message: str, category: type[OrtlabWarning] = OrtlabWarning) -> None:
    """The warning points at the innermost line outside torch and ortlab."""
    stack = traceback.walk_stack(sys._getframe())
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack]
    users = (level for level, package in enumerate(packages, 1) if package not in _NOT_THE_USERS)
    warnings.warn(message, category, stacklevel=next(users, 1))
