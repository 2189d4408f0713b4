"""The modes that `with` blocks set, which a graph that fails halfway would leave as they are."""

from typing import NamedTuple

import torch

_AUTOCAST_DEVICES = "cpu", "cuda", "mps", "xpu"


class Modes(NamedTuple):
    """The grad mode and the state of autocast. They are taken at the start of a call, and put back if it raises."""

    grad_enabled: bool
    autocast: list[tuple[str, bool, torch.dtype]]  # each kind of device, whether it is on there, and its dtype
    autocast_caches: bool
    autocast_depth: int  # autocast keeps its copies of the weights until this is 0

    @classmethod
    def current(cls) -> "Modes":
        autocast = [
            (each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _AUTOCAST_DEVICES
        ]
        return cls(torch.is_grad_enabled(), autocast, torch.is_autocast_cache_enabled(), _autocast_depth())

    def restore(self) -> None:
        torch.set_grad_enabled(self.grad_enabled)
        for device, is_enabled, dtype in self.autocast:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.autocast_caches)
        for _ in range(_autocast_depth() - self.autocast_depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()


def _autocast_depth() -> int:
    """It has no getter."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
