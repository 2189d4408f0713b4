"""The modes that `with` blocks set, which a graph that fails halfway would leave as they are."""

from typing import NamedTuple

import torch


class Modes(NamedTuple):
    """The grad mode and the state of autocast. They are taken at the start of a call, and put back if it raises."""

    grad_enabled: bool
    autocast_enabled: bool
    autocast_dtype: torch.dtype
    autocast_caches: bool
    autocast_depth: int  # autocast keeps its copies of the weights until this is 0

    @classmethod
    def current(cls) -> "Modes":
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled()
        return cls(torch.is_grad_enabled(), *autocast, _autocast_depth())

    def restore(self) -> None:
        torch.set_grad_enabled(self.grad_enabled)
        torch.set_autocast_enabled("cpu", self.autocast_enabled)
        torch.set_autocast_dtype("cpu", self.autocast_dtype)
        torch.set_autocast_cache_enabled(self.autocast_caches)
        for _ in range(_autocast_depth() - self.autocast_depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()


def _autocast_depth() -> int:
    """It has no getter."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
