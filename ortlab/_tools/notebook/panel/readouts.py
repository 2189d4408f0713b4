"""What the panel shows: plain data for panel.js, the plot of measured memory against time, and both as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ortlab._capture.transitions import Transition
from ortlab._engine import providers
from ortlab._step.plans import CurvePoint, Plan, Spec
from ortlab._step.units import first_few, format_bytes, format_seconds
from ortlab._tools.comparison.headlines import wrap_line
from ortlab._tools.comparison.measure.contenders import without_defaults
from ortlab._tools.comparison.plots import frame_trade_off, plot_curve, plot_point
from ortlab._tools.notebook.kernel import get_ipython, name_of
from ortlab._tools.views.plotting import INK, ORTLAB, PYTORCH, drawing, png

from .trials import Mode, Point, Prediction, Trials

PRESETS = "off", "cheap", "layers"
_MOST_MODULES = 4
_VISIBLE = 20  # characters of a plan's title, in the list
_MOST_POINTS = 30
_MARKERS = {(True, True): "o", (False, True): "s", (True, False): "D", (False, False): "^"}
_SIGNS = {"o": "●", "s": "■", "D": "◆", "^": "▲"}
_SIZE = 2.96, 2.1  # inches, which panel.css shows at 96 pixels each


def facts_of(trials: Trials, mode: Mode, prediction: Prediction) -> dict[str, Any]:
    spec = prediction.spec
    summary = prediction.summary
    stashed = prediction.step.stashed_bytes
    kept, whole = (summary.stash_bytes, summary.stash_bytes_off) if summary else (stashed, stashed)
    share = kept / whole if whole else 1
    asked = spec.removesuffix("%") if isinstance(spec, str) and spec.endswith("%") else ""
    inputs = trials.inputs_in_words or "no tensors"
    return {
        "mode": asdict(mode),
        "wrappedName": trials.wrapped_name,
        "providers": trials.providers,
        "recomputes": summary is not None,
        "preset": spec if spec in PRESETS else None,
        "budget": int(asked) if asked.isdecimal() else round(100 * share),
        "plans": [_plan_facts(plan, prediction.plans) for plan in prediction.plans],
        "stash": {
            "size": format_bytes(kept),
            "words": _stash_words(mode, prediction),
            "share": kept / (whole or 1),
            "color": _color_of(mode),
        },
        "code": code_line(trials, mode, spec),
        "remark": f"It keeps the inputs that it opened with: {inputs}. Another batch needs a new panel.",
    }


def _plan_facts(plan: Plan, plans: Sequence[Plan]) -> dict[str, Any]:
    modules = first_few(plan.modules, _MOST_MODULES)
    alike = [each for each in plans if _title(each)[:_VISIBLE] == _title(plan)[:_VISIBLE]]
    return {
        "name": plan.name,
        "title": _title(plan),
        "subtitle": plan.name if len(alike) > 1 else "",
        "enabled": plan.enabled,
        "saved": f"−{format_bytes(plan.saved_bytes)}",
        "extra": f"+{format_seconds(plan.extra_seconds)}",
        "hint": f"{plan.title}\n{plan.name} ×{plan.count}, in {modules or 'the model itself'}. The time is estimated.",
    }


def _title(plan: Plan) -> str:
    """The list is narrow, and the paths of a model differ at their ends."""
    place = re.sub(r"(?:[^\s.,]+\.)+([^\s.,]+\.[^\s.,]+)", r"\1", plan.place).replace("*.", "")
    return f"{place}: {plan.what}"


def _stash_words(mode: Mode, prediction: Prediction) -> str:
    if (summary := prediction.summary) is None:
        why = "by PyTorch, where recompute does not apply" if mode.gradients else "without gradients"
        return f"kept for backward {why}"
    if summary.stash_bytes == summary.stash_bytes_off:
        return "kept for backward, predicted"
    share = f"{summary.stash_bytes / summary.stash_bytes_off:.0%} of {format_bytes(summary.stash_bytes_off)}"
    cost = f", for about {format_seconds(summary.extra_seconds)} more" if summary.extra_seconds else ""
    return f"kept for backward, predicted: {share}{cost}"


def code_line(trials: Trials, mode: Mode, spec: Spec) -> str:
    written = repr(list(spec) if isinstance(spec, tuple) else spec)
    if (name := name_of(trials.wrapped)) is None:
        return f"# recompute={written}, on a model that no variable holds now. For the new one, run this cell again."
    start = "import ortlab; " if (shell := get_ipython()) and "ortlab" not in shell.user_ns else ""
    if mode.provider == trials.options["provider"]:
        return f"{start}ortlab.set_recompute({name}, {written})"
    return start + wrap_line(without_defaults(trials.options | {"recompute": spec, "provider": mode.provider}), name)


def point_words(number: int, point: Point) -> str:
    seconds = format_seconds(point.seconds)
    peak = format_bytes(point.memory.most_activations)
    return f"point {number}: {seconds} a step, {peak} of activations at the peak"


def tables_of(trail: Sequence[Point], transitions: Sequence[Transition]) -> dict[str, Any]:
    points = [("", "setting", "step", "kept after forward", "peak of activations"), *_trail_rows(trail)]
    log = [(each.reason, ", ".join(each.needed), format_seconds(each.seconds)) for each in transitions]
    # The legend, as a sign, its colour and its meaning. The page sets it, since it wraps better than matplotlib.
    kinds = {point.kind: point.mode for point in trail[-_MOST_POINTS:]}
    key = [(_SIGNS[_MARKERS[mode.training, mode.gradients]], _color_of(mode), kind) for kind, mode in kinds.items()]
    return {
        "key": [*key, ("⊤", INK, "peak of activations"), ("--", INK, "recompute, estimated")] if key else [],
        "points": {"title": f"Measured points ({len(trail)})", "rows": points},
        "log": {"title": f"Transitions ({len(log)})", "rows": [("what changed", "what was built", "cost"), *log]},
    }


def as_text(model: str, facts: Mapping[str, Any], trail: Sequence[Point]) -> str:
    lines = [f"ortlab panel of {model}", facts["code"], "{size} {words}".format(**facts["stash"])]
    return "\n".join(lines + ["{}. {}: {} a step, {} kept, {} at the peak".format(*row) for row in _trail_rows(trail)])


def _trail_rows(trail: Sequence[Point]) -> Iterator[tuple[str, ...]]:
    for number, point in list(enumerate(trail, 1))[-_MOST_POINTS:]:
        sizes = map(format_bytes, (point.memory.kept, point.memory.most_activations))
        yield str(number), point.label, format_seconds(point.seconds), *sizes


def trail_png(trail: Sequence[Point], mode: Mode, curve: Sequence[CurvePoint], predicted: int | None) -> bytes:
    """`predicted` is the stash of a setting that has yet to be measured."""
    shown = list(enumerate(trail, 1))[-_MOST_POINTS:]
    with drawing("Kept after forward, measured", _SIZE, x="s", y="B", legend=False) as (figure, axes):
        if origins := [point.seconds - point.recompute_seconds for point in trail if point.mode == mode]:
            plot_curve(axes, curve, sum(origins) / len(origins))
        path = [point.seconds for _, point in shown], [point.memory.kept for _, point in shown]
        axes.plot(*path, color=INK, linewidth=0.8, alpha=0.45)
        for number, point in shown:
            marker = _MARKERS[point.mode.training, point.mode.gradients]
            color = _color_of(point.mode)
            plot_point(axes, point.seconds, point.memory, color, marker, None)
            place = point.seconds, point.memory.kept
            layer: dict[str, Any] = {"clip_on": False, "zorder": 4 + number}  # so that the latest can always be read
            if number == len(trail) and predicted is None:
                axes.plot(*place, "o", markersize=21, color=color, alpha=0.3, mew=0, **layer)
            axes.plot(*place, marker, markersize=14, color=color, mec="white", mew=0.5, **layer)
            axes.text(*place, str(number), c="w", size=8.5, weight="bold", ha="center", va="center_baseline", **layer)
        if predicted is not None:
            axes.axhline(predicted, color=_color_of(mode), linestyle=":", linewidth=1.2)
        frame_trade_off(axes)
        axes.set(xlabel="time of a step", ylabel="")
        axes.set_ylim(bottom=-0.08 * axes.get_ylim()[1])
        axes.locator_params(axis="x", nbins=3)
    return png(figure)


def _color_of(mode: Mode) -> str:
    return ORTLAB[[None, *(each.name for each in providers.PROVIDERS)].index(mode.provider)] if mode.ort else PYTORCH
