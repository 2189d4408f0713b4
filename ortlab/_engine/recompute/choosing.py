"""From a spec to the values that each run of a region rebuilds."""

import difflib
import math
import warnings
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._engine.partition.blocks import modules_in_blocks
from ortlab._step.blocks import stack_of
from ortlab._step.plans import Spec
from ortlab._step.units import format_bytes

from .ortmodule_names import is_moot, places_of
from .probing import probe_step, select
from .solver import Solver
from .spec import PRESETS, Entry, PlanFile, budget_of, entries_of
from .stash import Rebuilt
from .uses import NOTHING, Use, stash_bytes

_MOST_NAMED = 8


def choose(spec: Spec, uses: Sequence[Use]) -> dict[Use, Rebuilt]:
    """The selection for a whole step. A budget that cannot be met gets the smallest stash."""
    if spec == "off" or not uses:
        return {}
    if spec == "cheap":
        return Solver(uses, repeat_heavy=False).smallest()
    if spec == "layers":
        return {use: _all_but_result(use) for use in _in_blocks(uses)} or {
            use: frozenset(use.flow.producer) for use in uses
        }
    if budget := budget_of(spec):
        solver = Solver(uses)
        found = solver.cheapest(budget.bytes_of(stash_bytes(uses, {})))
        return solver.smallest() if found is None else found
    return _listed(entries_of(spec), uses)


def guess(spec: Spec, use: Use) -> Rebuilt:
    """The choice for a run that no step has shown yet. Under a budget in bytes, that is the safe one."""
    if spec == "layers":  # one run cannot show whether it is in a block, and most are
        return _all_but_result(use)
    budget = budget_of(spec)
    return choose("0%" if budget and not budget.is_share else spec, [use]).get(use, NOTHING)


def _in_blocks(uses: Sequence[Use]) -> list[Use]:
    keys: list[Any] = [use.key for use in uses]
    inside = modules_in_blocks([(site.origins, scope) for site, scope, _ in keys])
    return [use for use in uses if inside.issuperset(use.modules)]


def _all_but_result(use: Use) -> Rebuilt:
    """The result is the next block's input."""
    flow = use.flow
    return frozenset(flow.producer) - {flow.root(flow.joint.forward_outputs[0])}


def _inside(pattern: str, use: Use) -> Rebuilt:
    """What the matching modules compute and do not hand on, as if each were checkpointed."""
    owners = [
        next((each for each, _ in stack_of(path, {}) if fnmatchcase(each, pattern)), None) for path in use.modules
    ]
    flow = use.flow
    owner = {name: owners[node.place.call] for name, node in flow.producer.items()}
    handed_on = {flow.root(flow.joint.forward_outputs[0])}
    for node in flow.forward:
        if not flow.is_free(node):
            handed_on.update(name for name in flow.sources(node.inputs) if owner.get(name) != owners[node.place.call])
    return frozenset(name for name, module in owner.items() if module and name not in handed_on)


def _listed(entries: list[Entry], uses: Sequence[Use]) -> dict[Use, Rebuilt]:
    latest = {entry.name: entry for entry in entries}.values()
    plans = probe_step(uses) if any(entry.is_plan for entry in latest) else {}
    occurrences = [
        each
        for entry in latest
        if entry.enabled and entry.is_plan
        for place in places_of(entry.name, plans)[: entry.count if entry.count > 0 else None]
        for each in place
    ]
    selection = select(occurrences)
    for entry in latest:
        for use in uses if not entry.is_plan else ():
            selection[use] = selection.get(use, NOTHING) | _inside(entry.name, use)
    return selection


def complaint(spec: Spec, uses: Sequence[Use], selection: dict[Use, Rebuilt]) -> str:
    """What is wrong with the spec for this step, given what `choose` made of it, or "".

    A plan file may have been written for another engine or model, so if some of it fits, the rest only earns a warning.
    """
    if budget := budget_of(spec):
        off, least = stash_bytes(uses, {}), stash_bytes(uses, selection)
        if least > budget.bytes_of(off):
            share = math.ceil(100 * least / off)
            return f"no plan fits {spec}: the smallest stash is {format_bytes(least)} ({least}B), or {share}%"
    wanted = {entry.name: entry.as_given for entry in entries_of(spec) if entry.is_plan and entry.enabled}
    plans = probe_step(uses) if wanted else {}
    if not (
        unknown := [given for name, given in wanted.items() if not places_of(name, plans) and not is_moot(name, uses)]
    ):
        return ""
    if isinstance(spec, PlanFile) and len(unknown) < len(wanted):
        names = ", ".join(unknown[:_MOST_NAMED]) + f" and {len(unknown) - _MOST_NAMED} more" * (
            len(unknown) > _MOST_NAMED
        )
        message = f"ortlab skips these names of the plan file, since this model has no such plans: {names}"
        warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())
        return ""
    containing = [name for name in plans if unknown[0].lower() in name.lower()]
    nearest = (containing + difflib.get_close_matches(unknown[0], plans, cutoff=0))[:3]
    hint = f"the nearest are {', '.join(dict.fromkeys(nearest))}" if plans else "it has no plans"
    return f"this model has no plan {unknown[0]!r}; {hint}"


def check_patterns(spec: Spec, paths: Collection[str]) -> None:
    for entry in entries_of(spec):
        if not entry.is_plan and not any(path and fnmatchcase(path, entry.name) for path in paths):
            nearest = difflib.get_close_matches(entry.name, [*PRESETS, *filter(None, paths)], cutoff=0.3)
            hint = f"; the nearest are {', '.join(nearest)}" if nearest else ""
            raise ValueError(
                f"{entry.name!r} is no preset, budget, plan name (those end with '+') or pattern of a module here{hint}"
            )
