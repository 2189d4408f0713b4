"""Source lines as the user is shown them."""

import functools
import re
import sys
import traceback
from collections.abc import Hashable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ortlab._base.errors import first_line
from ortlab._base.folders import OWN_FOLDER, TORCH_FOLDER

_LIBRARIES = (TORCH_FOLDER, OWN_FOLDER, "<ortlab>")


def source_line(filename: str, line: int) -> str:
    """`In[3]:7`, `transformers/loss.py:12`, or `models/net.py:40`."""
    return f"{_cell_name(filename) or file_name(filename)}:{line}"


def user_line(frame: FrameType | None, libraries: tuple[str, ...] = _LIBRARIES) -> str:
    """The innermost line outside the folders of the libraries, which are torch and ortlab unless given."""
    frame = user_frame(frame, libraries)
    return source_line(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def user_place() -> tuple[str, int]:
    """The file and line that are running, outside torch and ortlab. If there are none, it names this file."""
    frame = user_frame(sys._getframe(1))
    return (frame.f_code.co_filename, frame.f_lineno) if frame else (__file__, 1)


def caller_of(arguments: Iterable[Any]) -> Hashable:
    """Equal for the calls that one line makes, if the same arguments need gradients."""
    return user_place(), *[isinstance(each, torch.Tensor) and each.requires_grad for each in arguments]


def error_in_words(error: BaseException) -> str:
    """The first line of the message, and the user's line that raised it."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    users = [(filename, line) for filename, line in lines if not filename.startswith(_LIBRARIES)]
    line = source_line(*users[-1]) if users else user_line(sys._getframe(1))
    where = f" at {line}" if line else ""
    return f"{type(error).__name__}{where}: {first_line(error)[:300]}".removesuffix(": ")


def is_under_trainer() -> bool:
    """Whether a Trainer of transformers made this call. Its batches differ in length, and the last is short."""
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in traceback.walk_stack(None))


def running_cell() -> int:
    """The number of the notebook's cell, or 0 outside IPython."""
    shell = _shell()
    return shell.execution_count if shell else 0


def user_frame(frame: FrameType | None, libraries: tuple[str, ...] = _LIBRARIES) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(libraries):
        frame = frame.f_back
    return frame


def _shell() -> Any:
    module = sys.modules.get("IPython")
    return module.get_ipython() if module and hasattr(module, "get_ipython") else None


def _cell_name(filename: str) -> str | None:
    if numbered := re.fullmatch(r"<ipython-input-(\d+)-\w+>", filename):
        return f"In[{numbered[1]}]"
    # Colab's IPython 7 cannot name any other cell.
    name_of = getattr(getattr(_shell(), "compile", None), "format_code_name", None)
    label = name_of(filename) if name_of else None
    return label[1] if label else None


@functools.lru_cache(1024)
def file_name(filename: str) -> str:
    """Shortened: from its package on if it is installed, and otherwise from the working directory."""
    path = Path(filename)
    if installed := re.search(r".*/(?:site|dist)-packages/(.+)", path.as_posix()):
        return installed[1]
    try:
        return path.relative_to(Path.cwd()).as_posix()
    except (ValueError, OSError):  # it lies elsewhere, or the working directory has been deleted
        return path.name
