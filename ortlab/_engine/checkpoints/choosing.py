"""From a spec to the modules that are checkpointed."""

from collections.abc import Mapping

from ortlab._engine.recompute.complaints import budget_complaint, unknown_plans_complaint
from ortlab._engine.recompute.spec import budget_of, entries_of
from ortlab._engine.tape import TapeSizes
from ortlab._step.plans import Checkpoints, Spec

from .front import Front
from .modules import modules_around, outermost_matches, repeated_blocks
from .options import Option, options_of, plans_of
from .savings import Savings


def choose_layers(classes: Mapping[str, str]) -> Checkpoints:
    """Each block or, in a model without blocks, the whole."""
    return dict.fromkeys(repeated_blocks(classes) or [""], False)


def choose_by_name(spec: Spec, classes: Mapping[str, str]) -> Checkpoints | None:
    """For a spec that needs no step to be solved on; None for any other."""
    if spec == "off":
        return {}
    if spec == "layers":
        return choose_layers(classes)
    entries = entries_of(spec)
    if entries and not any(entry.is_plan for entry in entries):
        return dict.fromkeys(outermost_matches((entry.name for entry in entries), classes), False)
    return None


def choose(spec: Spec, savings: Savings, sizes: TapeSizes) -> Checkpoints:
    """A budget that cannot be met gets the smallest stash."""
    if (named := choose_by_name(spec, savings.tape.classes)) is not None:
        return named
    options = options_of(savings)
    if spec == "cheap":
        return Front([each for each in options if not each.repeats_products], savings, sizes).smallest()
    if budget := budget_of(spec):
        front = Front(options, savings, sizes)
        found = front.cheapest(budget.bytes_of(savings.stash_bytes({}, sizes)))
        return front.smallest() if found is None else found
    plans, chosen = _by_lower_name(plans_of(options, savings, sizes)), dict[str, bool]()
    entries = {entry.name: entry for entry in entries_of(spec)}.values()
    for entry in entries:
        places = plans.get(entry.name.lower(), []) if entry.enabled and entry.is_plan else []
        chosen |= {each.path: each.keeps_products for each in places[: entry.count if entry.count > 0 else None]}
    patterns = [entry.name for entry in entries if not entry.is_plan]
    chosen |= dict.fromkeys(outermost_matches(patterns, savings.tape.classes), False)
    return {path: keeps for path, keeps in chosen.items() if chosen.keys().isdisjoint(modules_around(path))}


def complaint(spec: Spec, savings: Savings, sizes: TapeSizes, checkpoints: Checkpoints) -> str:
    """What is wrong with the spec for this step, given what `choose` made of it, or ""."""
    if budget_of(spec):
        return budget_complaint(spec, savings.stash_bytes({}, sizes), savings.stash_bytes(checkpoints, sizes))
    if not any(entry.is_plan for entry in entries_of(spec)):
        return ""
    plans = plans_of(options_of(savings), savings, sizes)
    return unknown_plans_complaint(spec, plans, lambda name: name.lower() in _by_lower_name(plans))


def _by_lower_name(plans: Mapping[str, list[Option]]) -> dict[str, list[Option]]:
    """So that `Gelu+`, from a run in ORT, also finds `GELU+`."""
    return {name.lower(): options for name, options in plans.items()}
