"""From a spec to the values that each run of a region rebuilds."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from ortlab._step.blocks import blocks_of, stack_of
from ortlab._step.plans import Spec

from .complaints import budget_complaint, unknown_plans_complaint
from .ortmodule_names import is_moot, places_of
from .probing import probe_step, select
from .solver import Solver
from .spec import SpecEntry, budget_of, entries_of
from .stash import Rebuilt
from .uses import NOTHING, Use, stash_bytes


def choose(spec: Spec, uses: Sequence[Use]) -> dict[Use, Rebuilt]:
    """The selection for a whole step. A budget that cannot be met gets the smallest stash."""
    if spec == "off" or not uses:
        return {}
    if spec == "cheap":
        return Solver(uses, repeat_heavy=False).smallest()
    if spec == "layers":
        if in_blocks := _in_blocks(uses):
            return {use: _all_but_result(use) for use in in_blocks}
        return {use: frozenset(use.flow.producer) for use in uses}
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
    """One graph may see only a part of a block, so it takes a whole step to tell."""
    classes = {path: kind for use in uses for path, kind in use.classes.items()}
    paths = [path for use in uses for path in use.modules]
    stacks = {path: stack_of(path, classes) for path in set(paths)}
    blocks = blocks_of(stacks[path] for path in paths)
    return [use for use in uses if all(blocks[stacks[path]] for path in use.modules)]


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


def _listed(entries: list[SpecEntry], uses: Sequence[Use]) -> dict[Use, Rebuilt]:
    latest = {entry.name: entry for entry in entries}.values()  # a later entry of the same name wins
    plans = probe_step(uses) if any(entry.is_plan for entry in latest) else {}
    occurrences = [
        each
        for entry in latest
        if entry.enabled and entry.is_plan
        for place in places_of(entry.name, plans)[: entry.count if entry.count > 0 else None]
        for each in place
    ]
    selection = select(occurrences)
    for pattern in (entry.name for entry in latest if not entry.is_plan):
        for use in uses:
            selection[use] = selection.get(use, NOTHING) | _inside(pattern, use)
    return selection


def complaint(spec: Spec, uses: Sequence[Use], selection: dict[Use, Rebuilt]) -> str:
    """What is wrong with the spec for this step, given what `choose` made of it, or ""."""
    if budget_of(spec):
        return budget_complaint(spec, stash_bytes(uses, {}), stash_bytes(uses, selection))
    plans = probe_step(uses) if any(entry.is_plan and entry.enabled for entry in entries_of(spec)) else {}
    return unknown_plans_complaint(spec, plans, lambda name: bool(places_of(name, plans)) or is_moot(name, uses))
