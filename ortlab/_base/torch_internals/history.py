"""What one wrapper's conversions remember, and the taking over of a conversion that another wrapper made."""

import copy
import functools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from torch._dynamo import pgo
from torch._dynamo.convert_frame import compile_lock

from .frames import Frame, Verdict, discard
from .patches.registry import CallSite, Preset, presetting


@dataclass(slots=True)
class History:
    """What earlier conversions have taught Dynamo about one wrapper. Its tracer keeps it."""

    sizes: Any = field(default_factory=lambda: defaultdict(pgo.CodeState))  # those that change become symbolic
    frames: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    # Calls on the way to a graph break met in this call of the model. Each enclosing frame would find it anew.
    calls_that_break: dict[CallSite, Any] = field(default_factory=dict)
    finalizers: list[weakref.finalize] = field(default_factory=list)

    def finalize(self, *args: Any) -> weakref.finalize:
        """Dynamo ties each trace's guards to the life of every class and function that they name."""
        self.finalizers.append(weakref.finalize(*args))
        return self.finalizers[-1]

    def release(self) -> None:
        for finalizer in self.finalizers:
            finalizer.detach()

    def sizes_of(self, code: CodeType) -> dict[Any, Any]:
        place = code.co_name, code.co_firstlineno
        return {key: copy.deepcopy(each) for key, each in self.sizes.items() if (key.name, key.firstlineno) == place}


@dataclass(frozen=True, slots=True)
class Provenance:
    """All that a conversion depended on. It holds no model."""

    verdict: Verdict
    frame_globals: dict[str, Any]
    globals_made: list[str]
    named: list[weakref.ref[Any]]  # the objects that the guards know by their ids
    presets: list[Preset]
    sizes_before: dict[Any, Any]
    sizes_after: dict[Any, Any]

    def verdict_for(self, frame: Frame, history: History) -> Verdict | None:
        """None unless converting the frame now would give the same."""
        named, guarded = [each() for each in self.named], self.verdict.guarded_code
        is_intact = frame.f_globals is self.frame_globals and self.frame_globals.keys() >= set(self.globals_made)
        if not is_intact or any(each is None for each in named) or history.sizes_of(frame.f_code) != self.sizes_before:
            return None
        assert guarded is not None
        if not self._holds(guarded.guard_manager, frame):
            return None
        guards: Any = copy.copy(guarded.guard_manager)  # Dynamo notes on it the cache entry that it belongs to
        guards.cache_entry = guards.extra_state = None
        for each in named:
            history.finalize(each, functools.partial(_invalidate, guards)).atexit = False
        history.sizes.update(copy.deepcopy(self.sizes_after))
        return replace(self.verdict, guarded_code=replace(guarded, guard_manager=guards))

    def _holds(self, guards: Any, frame: Frame) -> bool:
        with compile_lock:
            try:
                with presetting(self.presets, frame.f_globals, frame.f_locals):
                    return bool(guards.check(frame.f_locals))
            except (AttributeError, LookupError, TypeError):  # a preset's object is not there
                return False


def _invalidate(guards: Any) -> None:
    if guards.cache_entry is not None:
        discard(guards.cache_entry)
