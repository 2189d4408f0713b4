"""What a wrapper knows of one Python function, and why that needs a new trace."""

from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from ortlab._base.torch_internals import frames

from . import wording
from .dynamo import conversion
from .situations import Situation

_TRACES_COMPARED = 8  # with a call, to explain why it needs a new one


@dataclass(slots=True)
class KnownFunction:
    """What a wrapper's tracer knows of one Python function: its traces, and why there were several."""

    code: CodeType
    traces: int = 0
    tracing_calls: int = 0
    numbers: set[tuple[str, float]] = field(default_factory=set)  # names and values that it was traced with
    number_changes: int = 0
    given_up: bool = False
    split: CodeType | None = None  # runs in its place, with parts that are traced one by one
    last_run: CodeType | None = None  # the trace that served it last
    situations: dict[int, Situation] = field(default_factory=dict)  # in which each trace was made, by id of its code

    def what_changed(
        self, frame: frames.Frame, cache: int, owner: str, situation: Situation, *, is_new_call: bool
    ) -> str:
        """Why no trace fits the frame, in plain words; empty if nothing has changed that the user would know of."""
        entries = frames.cache_entries(self.code, cache)
        if not entries:
            return ""

        def nearness(entry: Any) -> tuple[int, bool]:
            return situation.likeness(self.situations.get(id(entry.code))), entry.code is self.last_run

        nearest_first = sorted(entries, key=nearness)[::-1]
        for entry in nearest_first[:_TRACES_COMPARED]:
            changed_mode = self.situations.get(id(entry.code), situation).training != situation.training
            guard = conversion.failed_guard(entry, frame)
            if number := conversion.changed_number(guard, frame):
                self.numbers.add((number.expression, number.before))
                if (number.expression, number.after) in self.numbers:  # one layer differs from the next, as before
                    continue
                self.numbers.add((number.expression, number.after))
                if is_new_call:
                    self.number_changes += 1
            return wording.describe_change(guard, frame, owner, model_changed_mode=changed_mode)
        return ""
