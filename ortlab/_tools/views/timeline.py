"""A timed step as nested bars: for the graph's timeline, and for Perfetto."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from ortlab._step.blocks import paths_to
from ortlab._step.step import Step
from ortlab._step.times import BUILDING, Activity, Stretch, Times

from .times import peak_in_words

Bar = tuple[int, str, Sequence[Stretch]]  # its depth, its label, and what it covers
TRACE_START = r'\{"otherData": \{"source": "ortlab\.record"'
_MOSTLY = 0.9  # a module with this share of the time gets no row of bars for itself
_MOST_DEPTH = 5


def _bars(times: Times, modules_of: Callable[[Activity], Sequence[str]], sliver: float) -> Iterator[Bar]:
    """A part is at depth 0. Under it are the modules, each under its parent, or else the user's lines.

    Up to `sliver` seconds outside all modules do not cut their bars in two.
    """
    chains = {
        each: [each.name or each.part, each.source] if each.part == "other" else [each.part, *modules_of(each)]
        for each in {stretch.activity for stretch in times.stretches}
    }

    def within(stretches: Sequence[Stretch], depth: int) -> Iterator[Bar]:
        def key(each: Stretch) -> tuple[str, bool]:
            label, *below = chains[each.activity][depth:] or [""]
            return label, each.activity.is_recomputed and not below

        for (label, _), group in groupby(stretches, key):
            if label:
                own = list(group)
                yield depth, label, own
                yield from within(own, depth + 1)

    by_place = groupby(times.stretches, lambda each: (each.activity.module, chains[each.activity][0]))
    runs = (list(run) for _, run in by_place)
    shown = (run for run in runs if run[0].activity.module or run[-1].end - run[0].start > sliver)
    return within([stretch for run in shown for stretch in run], 0)


def _around(module: str) -> list[str]:
    return paths_to(module) if module else []


def _kind(own: Sequence[Stretch]) -> str:
    if all(each.activity.is_recomputed for each in own):
        return "recomputed"
    return "building" if own[0].activity.name == BUILDING else own[0].activity.part


def _memory(times: Times) -> list[tuple[float, int]]:
    return [(next(own).start, nbytes) for nbytes, own in groupby(times.stretches, lambda each: each.nbytes)]


def timeline_of(step: Step, times: Times) -> dict[str, Any]:
    """What timeline.js draws."""
    seconds: dict[str, float] = defaultdict(float)
    for stretch in times.stretches:
        for path in _around(stretch.activity.module):
            seconds[path] += stretch.seconds
    most = _MOSTLY * sum(own for path, own in seconds.items() if "." not in path)
    rows = {path for path, own in seconds.items() if own < most and step.modules.get(path) != "ModuleList"}

    def modules_of(activity: Activity) -> list[str]:
        return [path for path in _around(activity.module) if path in rows or path == activity.module][:_MOST_DEPTH]

    def plain(depth: int, label: str, own: Sequence[Stretch]) -> list[Any]:
        node = next((each.activity.node for each in own if each.activity.node), "")
        figures = own[0].start, own[-1].end, sum(each.seconds for each in own), max(each.nbytes for each in own)
        return [depth, label, _kind(own), node, *figures]

    peak = times.peak
    start, end = times.stretches[0].start, times.stretches[-1].end
    return {
        "range": [start, end],
        "totals": {**times.parts, "recomputed": times.recomputed, "building": times.causes.get(BUILDING, 0)},
        "bars": [plain(*bar) for bar in _bars(times, modules_of, (end - start) / 500)],
        "memory": _memory(times),
        "peak": plain(1, peak.activity.module, [peak]),
        "peak_words": peak_in_words(times),
    }


def trace_of(times: Times) -> str:
    """In Chrome's trace format. Times are whole microseconds, so that each bar lies exactly within its parent."""
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": "ortlab.record"}}]
    for _, label, own in _bars(times, lambda each: [*_around(each.module), each.name], sliver=5e-4):
        start, end = round(own[0].start * 1e6), round(own[-1].end * 1e6)
        kind = _kind(own)
        name = f"{label} (recomputed)" if kind == "recomputed" else label
        seconds = sum(each.seconds for each in own)
        events.append({"ph": "X", "name": name, "cat": kind, "ts": start, "dur": end - start, "args": {"s": seconds}})
    events += [{"ph": "C", "name": "tensors", "ts": round(at * 1e6), "args": {"bytes": n}} for at, n in _memory(times)]
    about = {"source": "ortlab.record", "version": 1}
    return json.dumps({"otherData": about, "traceEvents": [{"pid": 1, "tid": 1, **each} for each in events]})
