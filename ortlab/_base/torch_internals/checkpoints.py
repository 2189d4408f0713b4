"""Tells which call of torch.utils.checkpoint is running, in forward or again in backward."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

from .autograd import saved_tensor_hooks
from .functions import is_within_apply


def running_checkpoint() -> object | None:
    """An object that is the same in both runs of the innermost checkpoint, and lives as long as its backward may run.

    A reentrant checkpoint has none, and needs none: its first run saves nothing.
    """
    hooks = saved_tensor_hooks()
    pack = hooks and inspect.unwrap(hooks[0])
    if not isinstance(pack, FunctionType) or pack.__module__ != _CheckpointFrame.__module__:
        return None
    held = (cell.cell_contents for cell in pack.__closure__ or ())
    held = (each() if isinstance(each, weakref.ref) else each for each in held)
    return next((each for each in held if isinstance(each, _CheckpointFrame)), None)


def second_runs() -> list[tuple[Any, str]]:
    """For the innermost running checkpoint of each kind: the object and attribute that backward calls to repeat it."""
    found: list[tuple[Any, str]] = [(checkpoint, "recompute_fn")] if (checkpoint := running_checkpoint()) else []
    frame = inspect.currentframe() if is_within_apply() else None
    while frame is not None and frame.f_code is not CheckpointFunction.forward.__code__:
        frame = frame.f_back
    return [*found, (frame.f_locals["ctx"], "run_function")] if frame else found


@contextlib.contextmanager
def noting_saves(saved: list[torch.Tensor]) -> Iterator[None]:
    """Within a checkpoint: adds to `saved` each tensor that the checkpoint drops."""
    pack, unpack = saved_tensor_hooks()

    @functools.wraps(pack)
    def note(tensor: torch.Tensor) -> object:
        saved.append(tensor)
        return pack(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(note, unpack):
            yield
    finally:
        saved = []  # autograd keeps the hook, which must then hold no tensor
