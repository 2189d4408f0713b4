"""Calls whose gradient is differentiated again run as plain PyTorch, once a step has shown that.

ORT's backward graphs have no derivative, so with create_graph=True PyTorch would have to repeat the forward pass.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ortlab._engine.recording import Recording

REASON = "its gradient is differentiated again (create_graph=True), which only PyTorch can do"
_MOST_CALLERS = 64
_PATIENCE = 3  # watched calls in a row without create_graph, after which a line goes back to ORT
_FRESH_SECONDS = 2.0  # for which a watched call describes equal ones. Watching each would slow a small model down.


@dataclass(slots=True)
class _Caller:
    """One line that calls the wrapper. Backward fills the two lists, which are those of its last watched call."""

    passes: list[int] = field(default_factory=list)
    graph_passes: list[int] = field(default_factory=list)
    patience: int = 0
    sample: Recording | None = None
    sample_kind: Hashable = None
    sampled_at: float = 0.0


class SecondDerivatives:
    """Each wrapper has one."""

    def __init__(self) -> None:
        self._callers: dict[Hashable, _Caller] = {}

    def are_expected(self, caller: Hashable) -> bool:
        if (known := self._callers.get(caller)) is None:
            return False
        if known.graph_passes:
            known.patience = _PATIENCE
        elif known.passes and known.patience:
            known.patience, known.passes, known.sample = known.patience - 1, [], None
        return known.patience > 0

    def equal_call(self, call: Recording, arguments: tuple[Any, ...]) -> Recording | None:
        """A recent call that can describe this one. If there is none, this one is to be watched."""
        known, now = self._callers[call.caller], time.monotonic()
        shapes = [each.shape for each in arguments if type(each) is torch.Tensor and not each.is_nested]
        kind = call.cell, call.training, shapes
        is_fresh = known.sample_kind == kind and now - known.sampled_at < _FRESH_SECONDS
        if is_fresh and known.sample and known.sample.graph_passes and not known.sample.error:
            return known.sample
        known.sample, known.sample_kind, known.sampled_at = call, kind, now  # type: ignore[assignment]
        return None

    def follow(self, call: Recording) -> None:
        if (known := self._callers.get(call.caller)) is None:
            if len(self._callers) >= _MOST_CALLERS:
                del self._callers[next(iter(self._callers))]
            known = self._callers[call.caller] = _Caller()
        known.passes, known.graph_passes = call.passes, call.graph_passes
