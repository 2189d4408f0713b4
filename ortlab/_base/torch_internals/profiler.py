"""Names a stretch of work in the user's own torch.profiler."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

_UNNAMED = contextlib.nullcontext()


def named(name: Callable[[], str], suffix: str = "") -> Any:
    """Unlike `record_function` it runs no operator, which a selective checkpoint would see in only one of its runs."""
    return torch._C._profiler._RecordFunctionFast(name() + suffix) if torch.autograd._profiler_enabled() else _UNNAMED
