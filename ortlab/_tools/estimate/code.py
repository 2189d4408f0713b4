"""The lines of Python that switch a setting of an estimate on."""

import torch

from ortlab._engine.recompute.checkpoint_code import plain_code
from ortlab._engine.recompute.modules import ModuleTree, repeated_blocks

from .allowance import malloc_keeps_gaps

_RETURNING_FREED_MEMORY = """\
import ctypes
ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD, or glibc would keep what checkpoints free
"""


def code_for(setting: str, model: torch.nn.Module, variable: str, is_wrapped: bool) -> str:
    """`model` is the plain model. The user's `variable` holds either that or its wrapper."""
    unwrapping = [f"{variable} = ortlab.unwrap({variable})"] if is_wrapped else []
    if setting == "pytorch":
        return "\n".join(unwrapping)
    if setting == "checkpoint":
        modules = ModuleTree.of(model)
        for_malloc = [_RETURNING_FREED_MEMORY] if malloc_keeps_gaps(modules.device) else []
        return "\n".join([*for_malloc, *unwrapping, _checkpointing(model, modules, variable)])
    if is_wrapped:
        return f'ortlab.set_recompute({variable}, "{setting}")'
    option = "" if setting == "off" else f', recompute="{setting}"'
    return f"{variable} = ortlab.wrap({variable}{option})"


def _checkpointing(model: torch.nn.Module, modules: ModuleTree, variable: str) -> str:
    if model.training and getattr(model, "supports_gradient_checkpointing", False):  # in eval mode it does nothing
        return f'{variable}.gradient_checkpointing_enable({{"use_reentrant": False}})'
    return plain_code(dict.fromkeys(repeated_blocks(modules.classes), False), modules, variable)
