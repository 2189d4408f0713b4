"""From a spec to the values that each run of a region rebuilds."""

import difflib
import math
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from .._ir.graph import HEAVY
from .._model.plans import Spec
from .._model.units import format_bytes
from .probing import probe_step, select
from .solver import Solver
from .spec import PRESETS, Entry, budget_of, entries_of
from .stash import Rebuilt
from .uses import NOTHING, Use, stash_bytes


def choose(spec: Spec, uses: Sequence[Use]) -> dict[Use, Rebuilt]:
    """The selection for a whole step. A budget that cannot be met gets the smallest stash."""
    if spec == "off" or not uses:
        return {}
    if spec == "cheap":
        return Solver(uses, repeat_heavy=False).smallest()
    if spec == "layers":
        return {use: _everything(use) for use in [use for use in uses if _is_in_block(use)] or uses}
    if budget := budget_of(spec):
        solver = Solver(uses)
        found = solver.cheapest(budget.bytes_of(stash_bytes(uses, {})))
        return solver.smallest() if found is None else found
    return _listed(entries_of(spec), uses)


def guess(spec: Spec, use: Use) -> Rebuilt:
    """The choice for a run that no step has shown yet. Under a budget in bytes, that is the safe one."""
    budget = budget_of(spec)
    return choose("0%" if budget and not budget.is_share else spec, [use]).get(use, NOTHING)


def _is_in_block(use: Use) -> bool:
    return any(part.isdigit() for part in use.module.split("."))


def _everything(use: Use) -> Rebuilt:
    """All but the result, which is the next block's input."""
    flow = use.flow
    return frozenset(flow.producer) - ({flow.root(flow.joint.forward_outputs[0])} if _is_in_block(use) else set())


def _ancestry(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _inside(pattern: str, use: Use) -> Rebuilt:
    """What the matching modules compute and do not hand on, as if each were checkpointed."""
    owners = [next((each for each in _ancestry(path) if fnmatchcase(each, pattern)), None) for path in use.modules]
    flow = use.flow
    owner = {name: owners[node.place.call] for name, node in flow.producer.items()}
    handed_on = {flow.root(flow.joint.forward_outputs[0])}
    for node in flow.forward:
        if not flow.is_free(node):
            handed_on.update(name for name in flow.sources(node.inputs) if owner.get(name) != owners[node.place.call])
    return frozenset(name for name, module in owner.items() if module and name not in handed_on)


def _full_name(name: str, known: Collection[str]) -> str:
    """ORTModule starts no plan with a product, so its "Add+Softmax+" is "FusedMatMul+Add+Softmax+" here."""
    longer = [f"{op}+{name}" for op in sorted(HEAVY) if f"{op}+{name}" in known]
    return longer[0] if name not in known and len(longer) == 1 else name


def _listed(entries: list[Entry], uses: Sequence[Use]) -> dict[Use, Rebuilt]:
    latest = {entry.name: entry for entry in entries}.values()
    plans = probe_step(uses) if any(entry.is_plan for entry in latest) else {}
    occurrences = [
        each
        for entry in latest
        if entry.enabled
        for each in plans.get(_full_name(entry.name, plans), [])[: entry.count if entry.count > 0 else None]
    ]
    selection = select(occurrences)
    for entry in latest:
        for use in uses if not entry.is_plan else ():
            selection[use] = selection.get(use, NOTHING) | _inside(entry.name, use)
    return selection


def complaint(spec: Spec, uses: Sequence[Use], selection: dict[Use, Rebuilt]) -> str:
    """What is wrong with the spec for this step, given what `choose` made of it, or ""."""
    if budget := budget_of(spec):
        off, least = stash_bytes(uses, {}), stash_bytes(uses, selection)
        if least > budget.bytes_of(off):
            share = math.ceil(100 * least / off)
            return f"no plan fits {spec}: the smallest stash is {format_bytes(least)} ({least}B), or {share}%"
    wanted = [entry.name for entry in entries_of(spec) if entry.is_plan and entry.enabled]
    known = list(probe_step(uses)) if wanted else []
    if unknown := next((name for name in wanted if _full_name(name, known) not in known), None):
        containing = [name for name in known if unknown.lower() in name.lower()]
        nearest = (containing + difflib.get_close_matches(unknown, known, cutoff=0))[:3]
        hint = f"the nearest are {', '.join(dict.fromkeys(nearest))}" if known else "it has no plans"
        return f"this model has no plan {unknown!r}; {hint}"
    return ""


def check_patterns(spec: Spec, paths: Collection[str]) -> None:
    for entry in entries_of(spec):
        if not entry.is_plan and not any(path and fnmatchcase(path, entry.name) for path in paths):
            nearest = difflib.get_close_matches(entry.name, [*PRESETS, *filter(None, paths)], cutoff=0.3)
            hint = f"; the nearest are {', '.join(nearest)}" if nearest else ""
            raise ValueError(
                f"{entry.name!r} is no preset, budget, plan name (those end with '+') or pattern of a module here{hint}"
            )
