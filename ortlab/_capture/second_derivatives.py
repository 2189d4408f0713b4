"""Calls whose gradient is differentiated again run as plain PyTorch, once a step has shown that.

ORT's backward graphs have no derivative, so with create_graph=True PyTorch would have to repeat the forward pass.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from cachetools import FIFOCache

from ortlab._engine.call_log import CallLog
from ortlab._engine.op_log import next_moment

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
    patience: int = 0  # its calls are plain PyTorch while this is above 0
    watched: CallLog | None = None  # its last watched call, if that ran as plain PyTorch
    watched_kind: object = None
    watched_at: float = 0.0
    repeat: CallLog | None = None  # serves for each unwatched call that is like that one


class SecondDerivatives:
    """Remembers which lines of the user's code asked for second derivatives. Each wrapper has one."""

    def __init__(self) -> None:
        self._callers = FIFOCache[Hashable, _Caller](_MOST_CALLERS)
        self.have_been_seen = False

    def are_expected(self, caller: Hashable) -> bool:
        if (known := self._callers.get(caller)) is None:
            return False
        if known.graph_passes:
            known.patience = _PATIENCE
        elif known.passes and known.patience:
            known.patience, known.passes, known.watched = known.patience - 1, [], None
        return known.patience > 0

    def note_watched_call(self, call: CallLog, arguments: tuple[Any, ...]) -> None:
        known, self.have_been_seen = self._callers[call.context.caller], True
        known.watched, known.repeat = call, None
        known.watched_kind, known.watched_at = _kind(call.context.training, arguments), time.monotonic()

    def repeat(self, training: bool, arguments: tuple[Any, ...]) -> CallLog | None:
        """The log for a call that needs no watching, since a recent watched call describes it."""
        known = self._callers.get(caller_of(arguments))
        if known is None or known.watched is None or known.watched.error or not known.watched.backward.graph_passes:
            return None
        if time.monotonic() - known.watched_at > _FRESH_SECONDS or known.watched_kind != _kind(training, arguments):
            return None
        if known.repeat is None:
            known.repeat = known.watched.repeat()
        known.repeat.moment = known.repeat.backward.latest_moment = next_moment()
        return known.repeat

    def follow(self, call: CallLog) -> None:
        """Notes where backward will write whether this call's gradient is differentiated again."""
        known = self._callers.setdefault(call.context.caller, _Caller())
        known.passes, known.graph_passes = call.backward.passes, call.backward.graph_passes


def _kind(training: bool, arguments: tuple[Any, ...]) -> object:
    """Equal for calls that one description serves."""
    shapes = [each.shape for each in arguments if type(each) is torch.Tensor and not each.is_nested]
    return running_cell(), training, shapes
