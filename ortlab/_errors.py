"""The errors and warnings that ortlab raises on its own account."""

import sys
import traceback

_OURS_AND_TORCH = ("ortlab", "torch")


class OrtlabError(RuntimeError):
    """ortlab cannot do what was asked; the message names the cause."""


class StrictError(OrtlabError):
    """With `strict=True`, tensor work would have been left in PyTorch."""


class OrtlabWarning(UserWarning):
    """Something that the user would want to know, though the numbers are right."""


def user_stacklevel() -> int:
    """For `warnings.warn`, called from the same function, to blame the innermost line outside torch and ortlab."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(sys._getframe(1))
    )
    return next((level for level, package in enumerate(packages, 1) if package not in _OURS_AND_TORCH), 1)
