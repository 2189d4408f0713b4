"""What each module of a recorded step cost and what its time was spent on: as tables, a timeline and a trace."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from ortlab._base.lists import added_up
from ortlab._step.blocks import paths_to
from ortlab._step.step import Step, StepNode
from ortlab._step.times import BUILDING, Activity, Stretch, Times
from ortlab._step.units import format_bytes, format_seconds, signed

from .document import Displayable, Document, Element, bar, muted, sortable_table, table

OUTSIDE = "(outside the models)"
BUSY_SHARE = 0.1  # of the time, spent waiting for a processor
_MOST_CAUSES = 5
_FORMATS: Mapping[str, Any] = {
    "forward_seconds": format_seconds,
    "backward_seconds": format_seconds,
    "recomputed_seconds": format_seconds,
    "stash_bytes": format_bytes,
    "flops": lambda count: format_bytes(count).removesuffix("B").strip(),
    "parameters": "{:,}".format,
}
Bar = tuple[int, str, Sequence[Stretch]]  # its depth, its label, and what it covers
TRACE_START = r'\{"otherData": \{"source": "ortlab\.record"'
_MOSTLY = 0.9  # a module with this share of the time gets no row of bars for itself
_MOST_DEPTH = 5


@dataclass(eq=False)
class ModuleCosts:
    """A module's own work, without that of the modules inside it."""

    module: str
    type: str
    parameters: int
    runs_in: str = ""
    nodes: list[StepNode] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)

    def during(self, part: str) -> list[Stretch]:
        return [each for each in self.stretches if each.activity.part == part]

    def row(self, is_timed: bool) -> dict[str, Any]:
        recomputed = [each for each in self.stretches if each.activity.is_recomputed]
        times = {"forward": self.during("forward"), "backward": self.during("backward"), "recomputed": recomputed}
        return {
            "module": self.module,
            "type": self.type,
            "parameters": self.parameters,
            "flops": sum(node.flops for node in self.nodes),
            "stash_bytes": sum(node.stashed_bytes for node in self.nodes),
            **{f"{key}_seconds": sum(each.seconds for each in own) if is_timed else None for key, own in times.items()},
            "runs_in": self.runs_in,
        }


def costs_by_module(step: Step, parameters: Mapping[str, int]) -> list[ModuleCosts]:
    """The module "" has what ran outside the models, such as the loss."""
    found = {path: ModuleCosts(path, kind, parameters.get(path, 0)) for path, kind in step.modules.items()}
    places: dict[str, Counter[str]] = defaultdict(Counter)
    for node in step.nodes:
        if not node.is_update:
            found.setdefault(node.module, ModuleCosts(node.module, "", 0)).nodes.append(node)
            for path in paths_to(node.module):
                places[path][node.runs_in] += node.flops + 1
    for stretch in step.times.stretches if step.times else ():
        path = stretch.activity.module
        found.setdefault(path, ModuleCosts(path, "", 0)).stretches.append(stretch)
    for path, costs in found.items():  # an activation that was fused away ran where its parent did
        own = places[path] or (Counter[str]() if costs.parameters else places[path.rpartition(".")[0]])
        costs.runs_in = max(own, key=own.__getitem__, default="")
    return [each for each in found.values() if each.module or each.nodes]


def table_of(rows: Sequence[Mapping[str, Any]], are_changes: bool = False) -> Element:
    """Of the columns that say anything."""

    def cell(key: str, value: Any) -> tuple[str, Any]:
        if key not in _FORMATS:
            return value or (OUTSIDE if key == "module" else ""), None
        if not value:
            return "", 0
        return signed(_FORMATS[key], value) if are_changes else _FORMATS[key](value), value

    keys = [key for key in rows[0] if key == "module" or any(row[key] for row in rows)]
    keys.sort(key=["module", "change", "type", *_FORMATS, "runs_in", "detail"].index)
    header = [key.removesuffix("_seconds").removesuffix("_bytes").replace("_", " ") for key in keys]
    header = ["FLOPs" if each == "flops" else each for each in header]
    return sortable_table(header, [[cell(key, row[key]) for key in keys] for row in rows])


def _peak_in_words(times: Times) -> str:
    peak = times.peak
    place = peak.activity.module and f" of {peak.activity.module}"
    moment = peak.activity.source if peak.activity.part == "other" else peak.activity.part
    return f"Peak {format_bytes(peak.nbytes)}" + (f", in {moment}{place}" if moment and peak.nbytes else "")


def _parts_table(times: Times) -> Element:
    """The four parts, each with what is worth knowing within it."""
    total = sum(times.parts.values())
    lines = {key.name: key.source for key in sorted(times.totals, key=times.totals.__getitem__) if key.name}
    causes = [(f"{name} ({lines[name]})" if lines.get(name) else name, own) for name, own in times.causes.items()]
    inner = {"backward": [("recomputed", times.recomputed)], "other": causes[:_MOST_CAUSES]}
    rows = []
    for part, seconds in times.parts.items():
        within = [(muted(f"\u2003{name}"), own) for name, own in inner.get(part, ()) if own > total / 200]
        for name, own in (part, seconds), *within:
            rows.append((name, format_seconds(own), bar(own / total, f"{own / total:.0%}")))
    return table((), rows, right=[1])


class PartSeconds(Displayable, dict[str, float]):
    """Forward, backward, optimizer and other, by key or as attributes. `causes` says what "other" is made of."""

    def __init__(self, times: Times) -> None:
        super().__init__(times.parts.items())
        vars(self).update(self, causes=times.causes, recomputed=times.recomputed, _times=times)

    def _document(self) -> Document:
        times = vars(self)["_times"]
        elements: list[Any] = [
            _parts_table(times),
            f"{_peak_in_words(times)}. That counts the tensors which the block made.",
        ]
        if (share := times.waited_share) > BUSY_SHARE:
            elements.append(f"The machine was busy: other programs had the processor for {share:.0%} of this.")
        return Document("Time", format_seconds(sum(self.values())), elements)


class ModuleRows(Displayable, list[dict[str, Any]]):
    """A dict for each module, the costliest first."""

    def __init__(self, costs: Sequence[ModuleCosts], is_timed: bool) -> None:
        rows = (each.row(is_timed) for each in costs)
        keys = ("forward_seconds", "backward_seconds") if is_timed else ("flops",)
        super().__init__(sorted(rows, key=lambda row: -sum(row[key] for key in keys)))

    def _document(self) -> Document:
        rows = [row for row in self if any(row[key] for key in _FORMATS)]
        content = table_of(rows) if rows else "No tensor work was recorded."
        return Document("Modules", "the own work of each, without the modules inside it", [content])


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
    seconds = added_up((path, each.seconds) for each in times.stretches for path in _around(each.activity.module))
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
        "peak_words": _peak_in_words(times),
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
