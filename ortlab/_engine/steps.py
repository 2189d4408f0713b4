"""Which calls of one wrapper make a step: those that share a backward pass."""

from .recording import Recording, Signal

_FEW = 16  # calls; past it, those that were dropped are looked for ever more rarely


class Steps:
    """The latest calls of one wrapper. Its engine keeps it."""

    def __init__(self) -> None:
        self.last: Recording | None = None  # the call that ended last
        self._open: list[Recording] = []  # calls with gradients, since the last step ended
        self._waiting: list[Recording] = []  # from before that, which no backward pass has reached yet
        self._backward_ran = Signal()
        self._next_sweep = _FEW

    def close_finished(self) -> list[Recording]:
        """The calls of a step that a backward pass has ended since the last call, if there is one."""
        if not self._backward_ran.take():
            return []
        calls = self._waiting + self._open
        finished = [call for call in calls if call.passes or call.graph_passes]
        if finished:
            self._waiting = [call for call in calls if not (call.passes or call.graph_passes) and call.is_alive][-_FEW:]
            self._open, self._next_sweep = [], _FEW
        return finished

    def take_place(self, call: Recording) -> None:
        """Gives a call that is about to run its place in the step."""
        if len(self._open) < _FEW or len(self._open) >= self._next_sweep:
            self._open = [each for each in self._open if _may_join(each, call)]
            self._next_sweep = max(_FEW, 2 * len(self._open))
        call.place, call.backward_ran = len(self._open), self._backward_ran

    def add(self, call: Recording) -> None:
        self.last = call
        if call.grad_enabled and not call.error:
            self._open.append(call)

    def host_for_rerun(self) -> Recording | None:
        """The call that a call made in backward repeats: a checkpoint around the wrapper does that."""
        is_reentrant = self.last and self.last.is_within_function  # its first run has no gradients
        return self._open[-1] if self._open and not is_reentrant else self.last

    def current(self) -> list[Recording]:
        """The latest step, oldest call first. Before backward, that is the calls whose results are still held."""
        with_gradients = self.with_gradients()
        if self.last and all(call.latest_moment < self.last.latest_moment for call in with_gradients):
            return [self.last]
        return with_gradients

    def with_gradients(self) -> list[Recording]:
        """The latest step that had gradients, whatever came after it."""
        calls = self._waiting + self._open
        if not calls:
            return []
        anchor = max(calls, key=lambda call: call.latest_moment)
        if anchor.passes:
            return [call for call in calls if call.graph_passes or not set(call.passes).isdisjoint(anchor.passes)]
        return [call for call in calls if call is anchor or call.graph_passes or _waits_with(call, anchor)]


def _may_join(earlier: Recording, call: Recording) -> bool:
    """A gradient made with create_graph=True belongs to the coming step, until its line of code comes round again."""
    return earlier.caller != call.caller if earlier.graph_passes else earlier.is_alive


def _waits_with(call: Recording, anchor: Recording) -> bool:
    """A result that an earlier cell left in a variable, or one from another mode, will hardly share a backward pass."""
    is_alike = (call.cell, call.training, call.choices.spec) == (anchor.cell, anchor.training, anchor.choices.spec)
    return is_alike and call.is_alive and not call.passes
