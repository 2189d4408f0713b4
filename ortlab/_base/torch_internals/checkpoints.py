"""Tells which call of torch.utils.checkpoint is running, in forward or again in backward."""

import inspect
import weakref
from types import FunctionType

import torch
from torch.utils.checkpoint import _CheckpointFrame


def running_checkpoint() -> object | None:
    """An object that is the same in both runs of the innermost checkpoint, and lives as long as its backward may run.

    A reentrant checkpoint has none, and needs none: its first run saves nothing.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack = hooks and inspect.unwrap(hooks[0])
    if not isinstance(pack, FunctionType) or pack.__module__ != _CheckpointFrame.__module__:
        return None
    held = (cell.cell_contents for cell in pack.__closure__ or ())
    held = (each() if isinstance(each, weakref.ref) else each for each in held)
    return next((each for each in held if isinstance(each, _CheckpointFrame)), None)
