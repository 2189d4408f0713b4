"""Source lines as the user is shown them."""

import functools
import re
import sys
from pathlib import Path
from types import FrameType

from ortlab._base.torch_internals.modules import TORCH_FOLDER

_LIBRARIES = (TORCH_FOLDER, str(Path(__file__).parents[1] / "_")[:-1], "<ortlab>")


def source_line(filename: str, line: int) -> str:
    """`In[3]:7`, `transformers/loss.py:12`, or `models/net.py:40`."""
    return f"{_cell_name(filename) or _file_name(filename)}:{line}"


def user_line(frame: FrameType | None) -> str:
    """The innermost line outside torch and ortlab."""
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return source_line(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def _cell_name(filename: str) -> str | None:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell.compile.format_code_name(filename) if shell else None
    return label[1] if label else None


@functools.lru_cache(1024)
def _file_name(filename: str) -> str:
    path = Path(filename)
    if installed := re.search(r".*/(?:site|dist)-packages/(.+)", path.as_posix()):
        return installed[1]
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else path.name
