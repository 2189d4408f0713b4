"""Finds the earlier trace that is nearest to a call, since the difference from that one explains a new trace."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


class Situation(NamedTuple):
    """What most often differs between calls."""

    training: bool
    grad_enabled: bool
    tensors: tuple[tuple[torch.dtype, bool, tuple[int, ...]], ...]  # the dtype, requires_grad and shape of each

    @classmethod
    def of(cls, variables: Mapping[str, Any], training: bool) -> "Situation":
        groups = (
            each.values() if type(each) is dict else each if type(each) is tuple else [each]
            for each in variables.values()
        )
        tensors = [each for group in groups for each in group if type(each) is torch.Tensor and not each.is_nested]
        return cls(
            training, torch.is_grad_enabled(), tuple((t.dtype, t.requires_grad, tuple(t.shape)) for t in tensors)
        )

    def likeness(self, other: "Situation | None") -> int:
        if other is None:
            return -1
        same_modes = (self.training == other.training) + (self.grad_enabled == other.grad_enabled)
        return 2 * same_modes + 2 * (self._outline() == other._outline()) + (self.tensors == other.tensors)

    def _outline(self) -> list[Any]:
        """One symbolic size serves every size but 0 and 1."""
        return [(*flags, [min(size, 2) for size in shape]) for *flags, shape in self.tensors]
