"""Tells ortlab's refusals from errors of the user's code, and cuts the traceback of those to the user's lines."""

import re
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType

from ortlab._base.errors import OrtlabError

_MOST_FRAMES = 3
_NOT_THE_USERS = {"ortlab", "torch", "IPython", *sys.stdlib_module_names}
_LIBRARY_FILE = re.compile(r"(site|dist)-packages|^<(?!ipython-input)")
_LAYERS = re.compile(r"torch\.nn\.modules\.(?!module|container)")


def is_refusal(error: Exception) -> bool:
    """Whether its message says all. Within a cell of the user's, its line matters too."""
    frames = _frames(error)
    users = list(filter(_is_users, frames))
    if isinstance(error, OrtlabError):
        return not users or users[0].f_code.co_name != "<module>"
    is_ours = isinstance(error, TypeError | ValueError) and _package(frames[-1]) == "ortlab"
    return not users and (is_ours or isinstance(error, OSError))


def shortened(error: Exception) -> Exception:
    """The same error, with only the user's innermost lines and the layer that raised it."""
    frames = _frames(error)
    users = list(filter(_is_users, frames))
    if not users and not any(_module(frame).startswith(("torch.nn.", "torch.autograd")) for frame in frames):
        return error  # it never reached the model, so the fault may be ortlab's
    of_model = [frame for frame in frames if _package(frame) not in _NOT_THE_USERS or _LAYERS.match(_module(frame))]
    kept = users[-_MOST_FRAMES:] + (of_model or frames)[-1:]
    if _package(frames[-1]) == "ortlab" and not isinstance(error, OrtlabError):
        kept.append(frames[-1])
    short = None
    for entry in reversed(list(_entries(error))):
        if entry.tb_frame in kept:
            short = TracebackType(short, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    earlier = error.__cause__ or error.__context__
    if earlier and not any(map(_is_users, _frames(earlier)[:1])):  # the user's own code did not catch it
        error.__cause__ = None  # which hides the context too
    return error.with_traceback(short)


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _frames(error: BaseException) -> list[FrameType]:
    return [entry.tb_frame for entry in _entries(error)]


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _is_users(frame: FrameType) -> bool:
    return _package(frame) not in _NOT_THE_USERS and not _LIBRARY_FILE.search(frame.f_code.co_filename)
