"""The log of calls that had to trace or build."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortlab._engine.recording import Build
from ortlab._step.units import format_seconds

MAX_ENTRIES = 1000  # the latest are kept


@dataclass(frozen=True, slots=True)
class Transition:
    """What changed before one call, and what it cost."""

    reason: str
    seconds: float
    needed: tuple[str, ...]  # of "trace", "gradient graph", "forward graph", "session"

    def __str__(self) -> str:
        return f"{self.reason}: new {', '.join(self.needed)} in {format_seconds(self.seconds)}"


class TransitionLog:
    """The transitions of one wrapper, oldest first. It lives as long as the wrapper."""

    def __init__(self) -> None:
        self.entries: list[Transition] = []

    def add(self, trace_causes: Sequence[str], trace_seconds: float, builds: Sequence[Build]) -> None:
        """The first cause explains the traces and builds after it. An empty one is code met for the first time."""
        causes = filter(None, trace_causes or [build.cause for build in builds])
        reason = next(causes, "the model took a path that it had not taken before")
        kinds = [build.kind for build in builds]
        needed = dict.fromkeys(["trace", *kinds] if trace_causes else kinds)
        self.entries.append(Transition(reason, trace_seconds + sum(build.seconds for build in builds), tuple(needed)))
        del self.entries[:-MAX_ENTRIES]
