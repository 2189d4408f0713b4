"""Calls whose gradient is differentiated again run as plain PyTorch, once a step has shown that.

ORT's backward graphs have no derivative, so with create_graph=True PyTorch would have to repeat the forward pass.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ortlab._engine.recording import Recording, next_moment

from .sources import caller_of, running_cell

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
    sample: Recording | None = None  # its last watched call, if that ran as plain PyTorch
    sample_kind: object = None
    sampled_at: float = 0.0
    repeat: Recording | None = None  # serves for each unwatched call that is like the sample


class SecondDerivatives:
    """Each wrapper has one."""

    def __init__(self) -> None:
        self._callers: dict[Hashable, _Caller] = {}
        self.have_been_seen = False

    def are_expected(self, caller: Hashable) -> bool:
        if (known := self._callers.get(caller)) is None:
            return False
        if known.graph_passes:
            known.patience = _PATIENCE
        elif known.passes and known.patience:
            known.patience, known.passes, known.sample = known.patience - 1, [], None
        return known.patience > 0

    def take_sample(self, call: Recording, arguments: tuple[Any, ...]) -> None:
        known, self.have_been_seen = self._callers[call.caller], True
        known.sample, known.repeat = call, None
        known.sample_kind, known.sampled_at = _kind(call.training, arguments), time.monotonic()

    def repeat(self, training: bool, arguments: tuple[Any, ...]) -> Recording | None:
        """The recording for a call that needs no watching, since a recent sample describes it."""
        known = self._callers.get(caller_of(arguments))
        sample = known and known.sample
        if not (known and sample and sample.graph_passes) or sample.error:
            return None
        if time.monotonic() - known.sampled_at > _FRESH_SECONDS or known.sample_kind != _kind(training, arguments):
            return None
        if known.repeat is None:
            known.repeat = replace(sample, events=[], passes=[], builds=[], stands_for=sample, _tether=None)
        known.repeat.moment = known.repeat.latest_moment = next_moment()
        return known.repeat

    def follow(self, call: Recording) -> None:
        if (known := self._callers.get(call.caller)) is None:
            if len(self._callers) >= _MOST_CALLERS:
                del self._callers[next(iter(self._callers))]
            known = self._callers[call.caller] = _Caller()
        known.passes, known.graph_passes = call.passes, call.graph_passes


def _kind(training: bool, arguments: tuple[Any, ...]) -> object:
    return (
        running_cell(),
        training,
        [each.shape for each in arguments if type(each) is torch.Tensor and not each.is_nested],
    )
