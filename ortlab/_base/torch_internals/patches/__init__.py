"""Where ortlab's tracing differs from torch.compile's. The patches hold during one conversion, under Dynamo's lock."""

from . import adjustments, breaks, loops, missing_guards, savings
from .registry import CallSite, PatchState, check_targets, patched

__all__ = [
    "CallSite",
    "PatchState",
    "adjustments",
    "breaks",
    "check_targets",
    "loops",
    "missing_guards",
    "patched",
    "savings",
]
