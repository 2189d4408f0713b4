"""Calls that had to trace or build: their log, their progress, and what had changed, in plain words."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch

from ortlab._base.errors import warn
from ortlab._base.torch_internals import frames
from ortlab._engine.call_log import Build
from ortlab._step.units import format_seconds

from .dynamo.conversion import changed_number, failed_guard, guarded_value
from .dynamo.patches.members import REDEFINED
from .dynamo.patches.value_guards import SEPARATE_OBJECTS, SHARED_MEMORY
from .sources import running_cell

MAX_ENTRIES = 1000  # the latest are kept
CHECKPOINT_RERUN = "a checkpoint ran its function again, with gradients"
# Each is given a message while a call traces or builds, and None when that call ends.
progress_observers: list[Callable[[str | None], None]] = []
_TRACES_COMPARED = 8  # with a call, to explain why it needs a new one
_REPEATS = 4  # traces for one cause in one cell. A loop that settles needs fewer.
_CURES = {  # by a pattern in the cause
    "hooks": "Register hooks once, before the loop",
    "the (size|stride) of": "Pad your batches to a few sizes",
    "changed from": "Keep that value fixed, or in a tensor where it can be one",
    "": "Make that change once, before the loop",
}
_CHANGED_TENSOR = re.compile(r"tensor '(.+?)' (.+?) mismatch(?: at index (\d+))?\. expected (.+?)(?:, actual (.+))?$")
_CHANGED_METHOD = re.compile(r"dict\((type\(.+)\.__dict__\)\['(\w+)'\]\S*\.__code__,")
_ARGUMENTS = {"args": "the number of arguments", "kwargs": "the keyword arguments"}


@dataclass(frozen=True, slots=True)
class Transition:
    """What changed before one call, and what it cost."""

    reason: str
    seconds: float
    needed: tuple[str, ...]  # of "trace", "gradient graph", "forward graph", "session"

    def __str__(self) -> str:
        return f"{self.reason}: new {', '.join(self.needed)} in {format_seconds(self.seconds)}"


class TransitionLog(list[Transition]):
    """The transitions of one wrapper, oldest first. It lives as long as the wrapper."""

    def __init__(self) -> None:
        self._traces = Counter[tuple[int, str]]()  # by cell and cause, until the user has been told

    def add(self, trace_causes: Sequence[str], trace_seconds: float, builds: Sequence[Build]) -> None:
        """The first cause explains the traces and builds after it. An empty one is code met for the first time."""
        causes = filter(None, trace_causes or [build.cause for build in builds])
        reason = next(causes, "the model took a path that it had not taken before")
        kinds = [build.kind for build in builds]
        needed = dict.fromkeys(["trace", *kinds] if trace_causes else kinds)
        self.append(Transition(reason, trace_seconds + sum(build.seconds for build in builds), tuple(needed)))
        del self[:-MAX_ENTRIES]
        is_expected = not any(trace_causes) or reason == CHECKPOINT_RERUN  # each checkpoint may need that once
        if is_expected or _REPEATS in self._traces.values():
            return
        key = running_cell(), reason.partition(" from ")[0]
        self._traces[key] += 1
        if self._traces[key] == _REPEATS:
            cure = next(cure for pattern, cure in _CURES.items() if re.search(pattern, reason))
            warn(
                f"This model keeps being traced, for {format_seconds(self[-1].seconds)} a time, now because "
                f"{reason}. {cure}, or train the plain model, ortlab.unwrap(model)."
            )


def announce(message: str | None) -> None:
    for observer in tuple(progress_observers):
        observer(message)


class CallSummary(NamedTuple):
    """What most often differs between calls. It finds the nearest earlier trace, which best explains a new one."""

    training: bool
    grad_enabled: bool
    tensors: tuple[tuple[torch.dtype, bool, tuple[int, ...]], ...]  # the dtype, requires_grad and shape of each

    @classmethod
    def of(cls, variables: Mapping[str, Any], training: bool) -> "CallSummary":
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
        described = tuple((each.dtype, each.requires_grad, tuple(each.shape)) for each in tensors)
        return cls(training, torch.is_grad_enabled(), described)

    def likeness(self, other: "CallSummary | None") -> int:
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
    summaries: dict[int, CallSummary] = field(default_factory=dict)  # of the call that made each trace, by its id

    def what_changed(
        self, frame: frames.Frame, cache: int, owner: str, summary: CallSummary, *, is_new_call: bool
    ) -> str:
        """Why no trace fits the frame, in plain words; empty if nothing has changed that the user would know of."""
        entries = frames.cache_entries(self.code, cache)

        def nearness(entry: Any) -> tuple[int, bool]:
            return summary.likeness(self.summaries.get(id(entry.code))), entry.code is self.last_run

        nearest_first = sorted(entries, key=nearness)[::-1]
        for entry in nearest_first[:_TRACES_COMPARED]:
            changed_mode = self.summaries.get(id(entry.code), summary).training != summary.training
            guard = failed_guard(entry, frame)
            if number := changed_number(guard, frame):
                expression, before, after = number
                self.numbers.add((expression, before))
                if (expression, after) in self.numbers:  # one layer differs from the next, as before
                    continue
                self.numbers.add((expression, after))
                if is_new_call:
                    self.number_changes += 1
            return describe_change(guard, frame, owner, model_changed_mode=changed_mode)
        return ""


def describe_change(guard: str, frame: frames.Frame, owner: str, *, model_changed_mode: bool) -> str:
    """A failed guard, as Dynamo spells it, in the user's words. `owner` is the path of the frame's `self`."""
    if match := _CHANGED_TENSOR.match(guard):
        return _tensor_change(match, frame, owner)
    if guard.endswith(REDEFINED):
        return guard
    if guard.startswith(SEPARATE_OBJECTS):
        return "two objects that were separate are now one"
    if guard == SHARED_MEMORY:
        return "other inputs share their memory, and the model writes to one"
    if match := _CHANGED_METHOD.search(guard):
        return f"{getattr(guarded_value(match[1], frame), '__name__', 'a class')}.{match[2]} was redefined"
    if guard.startswith("GLOBAL_STATE"):
        if "grad_mode" in (settings := guard.partition(":")[2].split()):
            return f"gradients were switched {'on' if torch.is_grad_enabled() else 'off'}"
        return f"a global setting of PyTorch changed ({', '.join(settings)})"
    if "_hooks" in guard:
        holder = re.search(r"[\w\[\]'.]*(?=\._\w*hooks)", guard)
        module = _spell(holder[0] if holder else "", owner)
        return "global module hooks changed" if "_global_" in guard else f"the hooks of {module} changed"
    if match := re.match(r"(?:___check_obj_id\()?(\S+)\.training\b", guard):
        mode = "train" if guarded_value(f"{match[1]}.training", frame) else "eval"
        return f"{'the model' if model_changed_mode else _spell(match[1], owner)} switched to {mode} mode"
    if match := re.match(r"([^\s(]+) (?:==|is) (.+)$", guard):
        value = guarded_value(match[1], frame)
        if value is None or isinstance(value, bool | int | float | str):
            return f"{_spell(match[1], owner)} changed from {match[2][:40]} to {repr(value)[:40]}"
        return f"{_spell(match[1], owner)} changed from {match[2][:40]} to a {type(value).__name__}"
    if match := re.search(r"([\w\[\]'.]+)\.(size|stride)\(\)\[(\d+)\]", guard):
        return f"the {match[2]} of {_spell(match[1], owner)} in dimension {match[3]} left the traced range"
    if match := re.match(r"len\((.+?)\) [=!]= \d+|not (\S+)$|KeyError on (.+)\[", guard):
        name = _spell(next(filter(None, match.groups())), owner)
        return f"{_ARGUMENTS.get(name, f'the items of {name}')} changed"
    if match := re.match(r"list\(dict\.keys\((.+?)\)\)\[", guard):
        name = _spell(match[1], owner)
        return f"{_ARGUMENTS.get(name, f'the keys of {name}')} or their order changed"
    if match := re.match(r"___check_obj_id\(([^,]+)\.__code__,", guard):
        return f"{_spell(match[1], owner)} was redefined"
    if match := re.match(r"not ___dict_contains\('(\w+)', (.+)\.__dict__\)", guard):
        return f"{_spell(f'{match[2]}.{match[1]}', owner)} was set"
    if match := re.match(r"___check_(?:type|obj)_id\(([^,]+),|expected type of '(.+?)' to be", guard):
        return f"{_spell(match[1] or match[2], owner)} was replaced"
    return f"an assumption of the last trace no longer holds ({_spell(guard, owner)[:120] or 'unknown'})"


def _tensor_change(match: re.Match[str], frame: frames.Frame, owner: str) -> str:
    expression, aspect, index, before, after = match.groups()
    name = _spell(expression, owner)
    if aspect == "requires_grad":
        return f"{name} {'now' if guarded_value(f'{expression}.requires_grad', frame) else 'no longer'} needs gradients"
    if aspect == "dispatch key set":
        return f"the device, autocast state or inference mode of {name} changed"
    aspect = {"rank": "number of dimensions"}.get(aspect, aspect)
    dimension = f" in dimension {index}" if index else ""
    return f"the {aspect} of {name}{dimension} changed from {_dtype(before)} to {_dtype(after or 'another')}"


def _dtype(name: str) -> str:
    name = name.split(".")[0]
    return {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}.get(name, name)


def _spell(expression: str, owner: str) -> str:
    """`self._modules['fc']._parameters['weight']` becomes `fc.weight`."""
    text = re.sub(r"\._(?:modules|parameters|buffers)\['([^']+)'\]", r".\1", expression)
    text = re.sub(r"\._(?:modules|parameters|buffers)\b", "", text)
    text = re.sub(r"G\['__import_\w+'\]\.(\w+)", r"the global \1", text)
    text = re.sub(r"G\['(\w+)'\]", r"the global \1", text)
    text = re.sub(r"\bkwargs\['(\w+)'\]", r"\1", text)
    text = re.sub(r"\bargs\[(\d+)\]", lambda match: f"argument {int(match[1]) + 1}", text)
    text = re.sub(r"___stack\d+", "an intermediate value", text)
    text = re.sub(r"\bself\.", f"{owner}." if owner else "", text)
    return re.sub(r"\bself\b", owner or "the model", text)
