"""What the panel says, as plain data for panel.js and as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from types import ModuleType
from typing import Any

from IPython import get_ipython
from torch.nn import Module

from ortlab._step.plans import Plan, Spec
from ortlab._step.units import first_few, format_bytes, format_seconds

from .plot import MOST_POINTS, color_of, key_of
from .trials import Mode, Point, Prediction, Trials

PRESETS = "off", "cheap", "layers"
_MOST_MODULES = 4
_MOST_MEMBERS = 200  # of one variable


def facts_of(trials: Trials, mode: Mode, spec: Spec, prediction: Prediction) -> dict[str, Any]:
    summary = prediction.summary
    stashed = prediction.step.stashed_bytes
    kept, whole = (summary.stash_bytes, summary.stash_bytes_off) if summary else (stashed, stashed)
    share = kept / whole if whole else 1
    asked = spec.removesuffix("%") if isinstance(spec, str) and spec.endswith("%") else ""
    inputs = trials.inputs_in_words or "no tensors"
    return {
        "mode": asdict(mode),
        "wrappedName": trials.wrapped_name,
        "recomputes": summary is not None,
        "preset": spec if spec in PRESETS else None,
        "budget": int(asked) if asked.isdecimal() else round(100 * share),
        "plans": [_plan_facts(plan) for plan in prediction.plans],
        "stash": {
            "size": format_bytes(kept),
            "words": _stash_words(mode, prediction),
            "share": kept / (whole or 1),
            "color": color_of(mode),
        },
        "code": code_line(trials.wrapped, spec),
        "remark": f"It keeps the inputs that it opened with: {inputs}. Another batch needs a new panel.",
    }


def _plan_facts(plan: Plan) -> dict[str, Any]:
    modules = first_few(plan.modules, _MOST_MODULES)
    return {
        "name": plan.name,
        "title": f"{_end_of(plan.place)}: {plan.what}",
        "enabled": plan.enabled,
        "saved": f"−{format_bytes(plan.saved_bytes)}",
        "extra": f"+{format_seconds(plan.extra_seconds)}",
        "hint": f"{plan.title}\n{plan.name} ×{plan.count}, in {modules or 'the model itself'}. The time is estimated.",
    }


def _end_of(place: str) -> str:
    """The list is narrow, and the paths of a model differ at their ends."""
    return re.sub(r"(?:[^\s.,]+\.)+([^\s.,]+\.[^\s.,]+)", r"\1", place).replace("*.", "")


def _stash_words(mode: Mode, prediction: Prediction) -> str:
    if (summary := prediction.summary) is None:
        why = "by PyTorch, where recompute does not apply" if mode.gradients else "without gradients"
        return f"kept for backward {why}"
    if summary.stash_bytes == summary.stash_bytes_off:
        return "kept for backward, predicted"
    share = f"{summary.stash_bytes / summary.stash_bytes_off:.0%} of {format_bytes(summary.stash_bytes_off)}"
    cost = f", for about {format_seconds(summary.extra_seconds)} more" if summary.extra_seconds else ""
    return f"kept for backward, predicted: {share}{cost}"


def code_line(wrapped: object, spec: Spec) -> str:
    written = repr(list(spec) if isinstance(spec, tuple) else spec)
    if (shell := get_ipython()) is None:
        return f"ortlab.set_recompute(model, {written})"
    if name := _name_in(shell.user_ns, wrapped):
        return f"ortlab.set_recompute({name}, {written})"
    return f"# recompute={written}, on a model that no variable holds now. For the new one, run this cell again."


def point_words(number: int, point: Point) -> str:
    seconds = format_seconds(point.seconds)
    peak = format_bytes(point.memory.most_activations)
    return f"point {number}: {seconds} a step, {peak} of activations at the peak"


def tables_of(trail: Sequence[Point], transitions: Sequence[tuple[str, str, float]]) -> dict[str, Any]:
    points = [("", "setting", "step", "kept after forward", "peak of activations"), *_trail_rows(trail)]
    log = [(reason, built, format_seconds(seconds)) for reason, built, seconds in transitions]
    return {
        "key": key_of(trail),
        "points": {"title": f"Measured points ({len(trail)})", "rows": points},
        "log": {"title": f"Transitions ({len(log)})", "rows": [("what changed", "what was built", "cost"), *log]},
    }


def as_text(model: str, facts: Mapping[str, Any], trail: Sequence[Point]) -> str:
    lines = [f"ortlab panel of {model}", facts["code"], "{size} {words}".format(**facts["stash"])]
    return "\n".join(lines + ["{}. {}: {} a step, {} kept, {} at the peak".format(*row) for row in _trail_rows(trail)])


def _trail_rows(trail: Sequence[Point]) -> list[tuple[str, ...]]:
    def row(number: int, point: Point) -> tuple[str, ...]:
        sizes = map(format_bytes, (point.memory.kept, point.memory.most_activations))
        return str(number), point.label, format_seconds(point.seconds), *sizes

    return [row(number, point) for number, point in enumerate(trail, 1)][-MOST_POINTS:]


def _name_in(namespace: Mapping[str, Any], model: object) -> str | None:
    """The expression by which a notebook reaches a model, such as `model`, `learner.net` or `models['critic']`."""
    return next((name for name, value in _named_values(namespace) if value is model), None)


def _named_values(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The user's variables, then their members, and then the members of those."""
    level = [(name, value) for name, value in list(namespace.items()) if name[0] != "_" and name not in ("In", "Out")]
    yield from level
    for _ in range(2):
        level = [pair for name, value in level for pair in islice(_members(name, value), _MOST_MEMBERS)]
        yield from level


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Runs none of the user's code."""
    if type(value) in (list, tuple):
        yield from ((f"{name}[{index}]", each) for index, each in enumerate(value))
    elif type(value) is dict:
        yield from ((f"{name}[{key!r}]", each) for key, each in value.items() if type(key) in (str, int))
    elif type(value).__dictoffset__ and not issubclass(type(value), type | ModuleType):
        attributes = object.__getattribute__(value, "__dict__")
        is_built_module = issubclass(type(value), Module) and "training" in attributes
        children = Module.named_children(value) if is_built_module else ()
        for key, each in [*children, *attributes.items()]:
            if isinstance(key, str) and not key.startswith("_"):
                yield (f"{name}[{key}]" if key.isdigit() else f"{name}.{key}"), each
