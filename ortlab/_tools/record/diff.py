"""`ortlab.diff`: what differs between two recorded steps, module by module."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import median
from typing import Any

from ortlab._base.lists import grouped
from ortlab._step.blocks import fold_own_numbers
from ortlab._step.times import BUILDING, PARTS, Stretch, Times
from ortlab._step.units import counted, first_few, format_bytes, format_seconds, signed
from ortlab._tools.views.document import Displayable, Document, Element, muted, table
from ortlab._tools.views.times import BUSY_SHARE, ModuleCosts, table_of

from .record import RecordedStep

Pair = tuple[ModuleCosts, ModuleCosts]

# Two runs of one step can differ by this share of a module's time, of a part's, and at any place of the whole's.
_MODULE_NOISE, _PART_NOISE, _WHOLE_NOISE = 0.3, 0.15, 0.02
_NOISE_SECONDS = 0.003
_COUNTS = "parameters", "flops", "stash_bytes"
_PASSES = "forward", "backward"
_ABSENT = ModuleCosts("", "", 0)
# Modules are paired by each of these in turn, so that a renamed model and a shifted layer find their partners.
_LIKENESSES: Sequence[Callable[[ModuleCosts], Hashable]] = (
    lambda each: (each.module, each.type, each.parameters),
    lambda each: (each.module.partition(".")[2], each.type, each.parameters),
    lambda each: (each.type, each.parameters),
    lambda each: (each.module.partition(".")[2], each.type),
)


def diff(before: RecordedStep, after: RecordedStep) -> "StepDiff":
    """Compares two records: the modules that were added, removed or changed, with the largest change first.

        >>> ortlab.diff(before, after).rows[0]
        {'module': 'model.head', 'type': 'Linear', 'change': 'shape, stash, time', 'parameters': 65792, ...}

    Each figure is after minus before. Times need `record(times=True)` for both, and are None within the noise.
    """
    for name, step in ("before", before), ("after", after):
        if not isinstance(step, RecordedStep):
            cure = "`with ortlab.record(times=True) as step:` or `%%ort_record --times -v step` makes one"
            raise TypeError(f"{name} must be a recorded step, not a {type(step).__name__}; {cure}")
    return StepDiff(before, after)


class StepDiff(Displayable):
    """What `ortlab.diff` returns. `rows` has a dict for each module that differs."""

    def __init__(self, before: RecordedStep, after: RecordedStep) -> None:
        self._steps = first, second = before.describe(), after.describe()
        self._times = [first.times, second.times] if first.times and second.times else []
        sides = before.module_costs(), after.module_costs()
        pairs = _paired(*sides)
        shared = sum(bool(old.parameters and new.parameters) for old, new in pairs)
        self._are_unrelated = 2 * shared < min(sum(bool(each.parameters) for each in side) for side in sides)
        whole = {key: 1 + sum(each.row(False)[key] for side in sides for each in side) for key in _COUNTS}

        def size(row: dict[str, Any]) -> tuple[float, float]:
            seconds = sum(abs(row[f"{part}_seconds"] or 0) for part in _PASSES)
            return seconds, max(abs(row[key]) / whole[key] for key in _COUNTS)

        passes = (sum(_net(_stretches_of(times, part)) for part in _PASSES) for times in self._times)
        self._least = _WHOLE_NOISE * min(passes, default=0)
        changes = [_time_changes(pairs, part, self._least) if self._times else {} for part in _PASSES]
        rows = (_row(*pair, *(each.get(pair) for each in changes)) for pair in pairs)
        self.rows = sorted((row for row in rows if row["change"]), key=size, reverse=True)

    def _totals(self) -> Element:
        rows: list[tuple[object, ...]] = []
        for part in (*PARTS, BUILDING) if self._times else ():
            old, new = (_stretches_of(times, part) for times in self._times)
            change = _change(old, new, _PART_NOISE)
            words = signed(format_seconds, change) if abs(change) > self._least else muted("within the noise")
            if old or new:
                rows.append((part, format_seconds(_net(old)), format_seconds(_net(new)), words))
        stash = [step.stashed_bytes for step in self._steps]
        for name, sizes in ("stash", stash), ("peak of tensors", [times.peak.nbytes for times in self._times]):
            if sizes:
                rows.append((name, *map(format_bytes, sizes), signed(format_bytes, sizes[1] - sizes[0])))
        return table(("", "before", "after", "change"), rows, right=[1, 2, 3])

    def _document(self) -> Document:
        title = " → ".join(step.model for step in self._steps)
        if empty := [name for name, step in zip(("first", "second"), self._steps, strict=True) if not step.nodes]:
            which = "Both records hold" if len(empty) == 2 else f"The {empty[0]} record holds"
            return Document("Difference", title, [f"{which} no tensor work, so nothing can be compared."])
        elements: list[Any] = [self._totals()]
        if not self._times:
            elements.append("To compare times too, record both steps with times=True, or --times.")
        elif any(times.waited_share > BUSY_SHARE for times in self._times):
            elements.append("The machine was busy. The time that other programs took is left out.")
        if self._are_unrelated:
            elements.append("These look like unrelated models: they have few modules in common, or none.")
        elif self.rows:
            modules = table_of([row | {"type": ""} for row in self.rows], are_changes=True)  # to fit a laptop
            elements += [f"A change in {counted(len(self.rows), 'module')}:", modules]
        else:
            elements.append("No module differs.")
        return Document("Difference", title, elements)


def _paired(before: list[ModuleCosts], after: list[ModuleCosts]) -> list[Pair]:
    partners: dict[ModuleCosts, ModuleCosts] = {}  # by the later one
    for likeness in _LIKENESSES:
        waiting = grouped(before, likeness)
        for new in after:
            if new not in partners and (alike := waiting[likeness(new)]):
                partners[new] = alike.pop(0)
        taken = set(partners.values())
        before = [old for old in before if old not in taken]
    return [*((partners.get(new, _ABSENT), new) for new in after), *((old, _ABSENT) for old in before)]


def _row(old: ModuleCosts, new: ModuleCosts, forward: float | None, backward: float | None) -> dict[str, Any]:
    first, second = old.row(False), new.row(False)
    counts = {key: second[key] - first[key] for key in _COUNTS}
    nodes = [[node for node in each.nodes if node.phase == "forward"] for each in (old, new)]
    operators = [Counter(node.op for node in own) for own in nodes]
    edits = [f"+{op}" for op in operators[1] - operators[0]] + [f"−{op}" for op in operators[0] - operators[1]]
    # Other operators have other shapes between them, so then only the weights tell.
    shapes = () if edits else zip(*((node.shapes for node in own) for own in nodes), strict=True)
    reshaped = [f"{was[0]} → {now[0]}" for was, now in shapes if was != now and was and now]
    found = {
        "shape": reshaped or counts["parameters"],
        "operators": edits or (counts["flops"] and not reshaped and not counts["parameters"]),
        "stash": counts["stash_bytes"],
        "time": forward or backward,
    }
    change = "added" if old is _ABSENT else "removed" if new is _ABSENT else ", ".join(filter(found.get, found))
    has_moved = old.runs_in != new.runs_in and old.runs_in and new.runs_in
    detail = f"{old.runs_in} → {new.runs_in}" if has_moved else first_few(edits or reshaped[-1:], 4)
    named = old if new is _ABSENT else new
    figures = {**counts, "forward_seconds": forward, "backward_seconds": backward}
    return {"module": named.module, "type": named.type, "change": change, **figures, "detail": detail}


def _time_changes(pairs: Sequence[Pair], part: str, least: float) -> dict[Pair, float]:
    """Those beyond the noise. Repeated blocks that changed alike may reach the `least` together."""
    patterns = fold_own_numbers(each.module for pair in pairs for each in pair)
    families: dict[tuple[str, str], dict[Pair, float]] = defaultdict(dict)
    for old, new in pairs:
        change = _change(old.during(part), new.during(part), _MODULE_NOISE)
        families[patterns[old.module], patterns[new.module]][old, new] = change
    found = {}
    for family in families.values():
        together = median(family.values()) * len(family)
        for pair, change in family.items():
            if change and max(abs(change), together if change > 0 else -together) > least:
                found[pair] = change
    return found


def _stretches_of(times: Times, part: str) -> list[Stretch]:
    """Here "other" is without tracing and building."""
    if part == BUILDING:
        return [each for each in times.stretches if each.activity.name == BUILDING]
    return [each for each in times.stretches if each.activity.part == part and each.activity.name != BUILDING]


def _net(stretches: Sequence[Stretch]) -> float:
    """Without the time in which other programs had the processor."""
    return sum(each.seconds - each.waited for each in stretches)


def _change(old: Sequence[Stretch], new: Sequence[Stretch], share: float) -> float:
    """0 within the noise."""
    change = _net(new) - _net(old)
    return change if abs(change) > share * min(_net(old), _net(new)) + _NOISE_SECONDS else 0
