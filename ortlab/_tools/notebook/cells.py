"""What the kernel knows of the cell that is running."""

import sys
from typing import Any


def kernel_shell() -> Any:
    """IPython's shell if this is a Jupyter kernel, and otherwise None."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def is_unattended() -> bool:
    """Whether a program runs the notebook from top to bottom, as `ortlab publish --execute` does."""
    return _request().get("content", {}).get("allow_stdin") is False


def running_cell() -> str:
    """Its id, or "" where the front end sends none."""
    metadata = _request().get("metadata", {})
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id") or ""


def _request() -> dict[str, Any]:
    shell = kernel_shell()
    return (shell.get_parent() if shell else None) or {}
