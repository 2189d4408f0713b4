"""What the kernel knows of the cell that is running."""

import sys
import weakref
from typing import Any, Protocol


class _Closable(Protocol):
    """Something that belongs to one run of a cell."""

    def close(self) -> None: ...


_owners: weakref.WeakKeyDictionary[_Closable, str] = weakref.WeakKeyDictionary()


def kernel_shell() -> Any:
    """IPython's shell if this is a Jupyter kernel, and otherwise None."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def is_unattended() -> bool:
    """Whether a program runs the notebook from top to bottom, as `ortlab publish --execute` does."""
    return _request().get("content", {}).get("allow_stdin") is False


def close_with_cell(closable: _Closable) -> None:
    """Closes it when the running cell runs again, since its output goes then."""
    if cell := _running_cell():
        _owners[closable] = cell
        events = kernel_shell().events
        if _close_owned not in events.callbacks["pre_run_cell"]:
            events.register("pre_run_cell", _close_owned)


def _close_owned(_info: object = None) -> None:
    cell = _running_cell()
    for closable in [each for each, owner in _owners.items() if owner == cell]:
        del _owners[closable]
        closable.close()


def _running_cell() -> str:
    """Its id, or "" where the front end sends none."""
    metadata = _request().get("metadata", {})
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id") or ""


def _request() -> dict[str, Any]:
    shell = kernel_shell()
    return (shell.get_parent() if shell else None) or {}
