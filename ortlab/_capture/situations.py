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
        """From a frame's variables, among which may be its `*args` and `**kwargs`."""
        values: list[Any] = []
        for each in variables.values():
            if type(each) is dict:
                values += each.values()
            elif type(each) is tuple:
                values += each
            else:
                values.append(each)
        tensors = [each for each in values if type(each) is torch.Tensor and not each.is_nested]
        return cls(
            training, torch.is_grad_enabled(), tuple((t.dtype, t.requires_grad, tuple(t.shape)) for t in tensors)
        )

    def likeness(self, other: "Situation | None") -> int:
        """Points for what is the same in both. The exact sizes count least."""
        if other is None:
            return -1
        comparisons = (
            (2, self.training == other.training),
            (2, self.grad_enabled == other.grad_enabled),
            (2, self._outline() == other._outline()),
            (1, self.tensors == other.tensors),
        )
        return sum(points for points, is_same in comparisons if is_same)

    def _outline(self) -> list[Any]:
        """One symbolic size serves every size but 0 and 1."""
        return [(*flags, [min(size, 2) for size in shape]) for *flags, shape in self.tensors]
