"""Which calls of one wrapper make a step: those that share a backward pass."""

import threading

from .call_log import CallLog

_FEW = 16  # calls; past it, those that were dropped are looked for ever more rarely


class Steps:
    """The latest calls of one wrapper. Its engine keeps it."""

    def __init__(self) -> None:
        self.last: CallLog | None = None  # the call that ended last
        self._open: list[CallLog] = []  # calls with gradients, since the last step ended
        self._waiting: list[CallLog] = []  # from before that, which no backward pass has reached yet
        self._backward_ran = threading.Event()
        self._next_sweep = _FEW

    def close_finished(self) -> list[CallLog]:
        """The calls of a step that a backward pass has ended since the last call, if there is one."""
        if not self._backward_ran.is_set():
            return []
        self._backward_ran.clear()
        calls = self._waiting + self._open
        finished = [call for call in calls if call.backward.has_come]
        if finished:
            self._waiting = [call for call in calls if not call.backward.has_come and call.backward.can_come][-_FEW:]
            self._open = []
            self._next_sweep = _FEW
        return finished

    def take_place(self, call: CallLog) -> None:
        """Gives a call that is about to run its place in the step."""
        if len(self._open) < _FEW or len(self._open) >= self._next_sweep:
            self._open = [each for each in self._open if _may_join(each, call)]
            self._next_sweep = max(_FEW, 2 * len(self._open))
        call.recompute.place = len(self._open)
        call.backward.has_run = self._backward_ran

    def add(self, call: CallLog) -> None:
        self.last = call
        if call.grad_enabled and not call.error:
            self._open.append(call)

    def host_for_rerun(self) -> CallLog | None:
        """The call that a call made in backward repeats: a checkpoint around the wrapper does that."""
        is_reentrant = self.last and self.last.context.is_within_function  # its first run has no gradients
        return self._open[-1] if self._open and not is_reentrant else self.last

    def current(self) -> list[CallLog]:
        """The latest step, oldest call first. Before backward, that is the calls whose results are still held."""
        with_gradients = self.with_gradients()
        if self.last and all(call.backward.latest_moment < self.last.backward.latest_moment for call in with_gradients):
            return [self.last]
        return with_gradients

    def with_gradients(self) -> list[CallLog]:
        """The latest step that had gradients, whatever came after it."""
        calls = self._waiting + self._open
        if not calls:
            return []
        anchor = max(calls, key=lambda call: call.backward.latest_moment)
        if anchor.backward.passes:
            passes = set(anchor.backward.passes)
            return [call for call in calls if call.backward.graph_passes or passes.intersection(call.backward.passes)]
        return [call for call in calls if call is anchor or call.backward.graph_passes or _waits_with(call, anchor)]


def _may_join(earlier: CallLog, call: CallLog) -> bool:
    """A gradient made with create_graph=True belongs to the coming step, until its line of code comes round again."""
    return earlier.context.caller != call.context.caller if earlier.backward.graph_passes else earlier.backward.can_come


def _waits_with(call: CallLog, anchor: CallLog) -> bool:
    """A result that an earlier cell left in a variable, or one from another mode, will hardly share a backward pass."""
    is_alike = (call.context.cell, call.context.training) == (anchor.context.cell, anchor.context.training)
    has_same_spec = call.recompute.choices.spec == anchor.recompute.choices.spec
    return is_alike and has_same_spec and call.backward.can_come and not call.backward.passes
