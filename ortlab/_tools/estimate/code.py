"""The lines of Python that switch a setting of an estimate on."""

import torch

from ortlab._engine.checkpoints.code import plain_code
from ortlab._engine.checkpoints.modules import ModuleTree, repeated_blocks


def code_for(setting: str, model: torch.nn.Module, variable: str, is_wrapped: bool) -> str:
    """`model` is the plain model. The user's `variable` holds either that or its wrapper."""
    unwrapping = [f"{variable} = ortlab.unwrap({variable})"] if is_wrapped else []
    if setting == "pytorch":
        return "\n".join(unwrapping)
    if setting == "checkpoint":
        return "\n".join([*unwrapping, _checkpointing(model, variable)])
    if is_wrapped:
        return f'ortlab.set_recompute({variable}, "{setting}")'
    option = "" if setting == "off" else f', recompute="{setting}"'
    return f"{variable} = ortlab.wrap({variable}{option})"


def _checkpointing(model: torch.nn.Module, variable: str) -> str:
    if model.training and getattr(model, "supports_gradient_checkpointing", False):  # in eval mode it does nothing
        return f'{variable}.gradient_checkpointing_enable({{"use_reentrant": False}})'
    modules = ModuleTree.of(model)
    return plain_code(dict.fromkeys(repeated_blocks(modules.classes), False), modules, variable)
