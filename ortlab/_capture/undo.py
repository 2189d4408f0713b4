"""Puts back what a graph that fails halfway would leave changed.

A trace runs its graph first and its Python side effects afterwards, so a failed graph would lose all of them. It is
therefore undone, and its function runs again as plain Python, up to the same error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

from ortlab._base.errors import OrtlabError

_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"


def saved_modes() -> Callable[[], None]:
    """The result puts the grad mode and the state of autocast back as they are now."""
    grad_enabled = torch.is_grad_enabled()
    autocast = [(each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _AUTOCAST_DEVICES]
    autocast_caches = torch.is_autocast_cache_enabled()
    depth = _autocast_depth()

    def restore() -> None:
        torch.set_grad_enabled(grad_enabled)
        for device, is_enabled, dtype in autocast:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(autocast_caches)
        for _ in range(_autocast_depth() - depth):
            if torch.autocast_decrement_nesting() == 0:  # until then, autocast keeps its copies of the weights
                torch.clear_autocast_cache()

    return restore


def _autocast_depth() -> int:
    """It has no getter."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class Undone(Exception):
    """A graph has failed with the error that caused this one, and has left no mark."""


def undoable(program: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
    """`written` are the places of the graph's inputs that it changes."""

    def run(call_log: Any, scope: Any, *inputs: Any) -> Any:
        copies = [inputs[at].detach().clone() for at in written]
        restore_modes = saved_modes()
        generator = torch.get_rng_state()
        device_generators = get_device_states(*inputs[:1])
        try:
            return program(call_log, scope, *inputs)
        except (OrtlabError, torch.OutOfMemoryError):
            raise  # plain Python would not fail in the same way
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            for at, copy in zip(written, copies, strict=True):
                inputs[at].data.copy_(copy)
            restore_modes()
            torch.set_rng_state(generator)
            set_device_states(*device_generators)
            raise Undone from error

    return run
