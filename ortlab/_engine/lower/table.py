"""The allowlist: for each operator a rule that writes its ONNX nodes, or refuses with a reason."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ortlab._ir.dims import Dim, is_static


class Unsupported(Exception):
    """The message completes "left in PyTorch because ..."."""


@dataclass(frozen=True, slots=True)
class IndexRange:
    """The values that an index tensor may hold. It is checked before every run, since ORT would read out of bounds."""

    index: Any  # the argument that holds the indices
    low: Dim
    high: Dim  # exclusive
    ignored: int | None = None


@dataclass(frozen=True, slots=True)
class Rule:
    """How one operator is written in ONNX, and which indices must be checked before it runs."""

    lower: Callable[..., Any]  # takes a Builder and every argument in the schema's order
    ranges: Callable[..., Sequence[IndexRange]] | None = None  # takes the arguments, each tensor with a `.shape`


RULES: dict[Any, Rule] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def overload(name: str) -> Any:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def rule(*targets: Any, ranges: Callable[..., Sequence[IndexRange]] | None = None) -> Callable[[Function], Function]:
    """Registers a rule for ATen operators, named like "add.Tensor", or for functions of `pure`."""

    def register(lower: Function) -> Function:
        for target in targets:
            RULES[overload(target) if isinstance(target, str) else target] = Rule(lower, ranges)
        return lower

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def per_axis(option: Sequence[int], rank: int) -> list[int]:
    """An option such as a stride, given once or for each axis."""
    require(is_static(option), "its window depends on the size of the input")
    return list(option) * rank if len(option) == 1 else list(option)
