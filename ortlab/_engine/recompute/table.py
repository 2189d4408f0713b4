"""The plans of a step, and what the current spec makes of them."""

from collections import Counter
from collections.abc import Sequence

from ortlab._step.blocks import stack_of
from ortlab._step.plans import CurvePoint, Plan, Spec, StashSummary

from .formula import formula, label_values
from .operator_names import layer_name
from .probing import Candidate, probe_step, select
from .solver import Solver
from .uses import NOTHING, Selection, Use, extra_seconds, holdings, stash_bytes

_CURVE_POINTS = 17


def is_chosen(use: Use, candidate: Candidate, selection: Selection) -> bool:
    rebuilt = selection.get(use, NOTHING)
    return candidate.rebuilt <= rebuilt


def list_plans(uses: Sequence[Use], selection: Selection, named: dict[str, int]) -> list[tuple[Plan, int]]:
    """Each plan, largest saving first, with how many of its occurrences are selected."""
    off = holdings(uses, {})
    labels = label_values(uses, named)
    parents = {name for use in uses for path in use.classes for name, _ in stack_of(path, {})[:-1]} | {""}
    plans = []
    for name, occurrences in probe_step(uses).items():
        alone = select(occurrences)
        held = holdings(uses, alone)
        changes = [(size, key) for key, size in off.items() if key not in held]
        changes += [(-size, key) for key, size in held.items() if key not in off]
        chosen = sum(is_chosen(use, candidate, selection) for use, candidate in occurrences)
        plan = Plan(
            name=name,
            count=len(occurrences),
            saved_bytes=sum(size for size, _ in changes),
            enabled=chosen > 0,
            modules=tuple(dict.fromkeys(use.module_of(candidate.value) for use, candidate in occurrences)),
            formula=formula(((size, labels[use][value]) for size, (use, value) in changes), named),
            extra_seconds=extra_seconds(alone),
            compromise=any(candidate.compromise for _, candidate in occurrences),
            operators=tuple(
                dict.fromkeys(_in_pytorch(use, at, parents) for use, each in occurrences for at in each.calls)
            ),
        )
        if plan.saved_bytes > 0:
            plans.append((plan, chosen))
    return sorted(plans, key=lambda each: -each[0].saved_bytes)


def _in_pytorch(use: Use, call: int, parents: set[str]) -> str:
    """The class of a layer, or else the name of the operator."""
    module = use.modules[call]
    return use.classes[module] if module in use.classes and module not in parents else layer_name(use.operators[call])


def summarize(spec: Spec, uses: Sequence[Use], selection: Selection, out_of_reach: int) -> StashSummary:
    holders: Counter[str] = Counter()
    for (use, name), size in holdings(uses, selection).items():
        holders[use.module_of(name)] += size
    off = stash_bytes(uses, {})
    return StashSummary(spec, holders.total(), off, extra_seconds(selection), dict(holders), out_of_reach)


def trace_curve(uses: Sequence[Use]) -> tuple[CurvePoint, ...]:
    points = Solver(uses).curve(_CURVE_POINTS) if uses else []
    return tuple(CurvePoint(size, seconds, f"{size}B" if seconds else "off") for size, seconds in points)
