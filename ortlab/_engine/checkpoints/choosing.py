"""From a spec to the modules that are checkpointed."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ortlab._engine.recompute.complaints import budget_complaint, unknown_plans_complaint
from ortlab._engine.recompute.solver import solve_integer_program
from ortlab._engine.recompute.spec import budget_of, entries_of
from ortlab._engine.tape import TapeSizes
from ortlab._step.plans import Checkpoints, Spec

from .modules import modules_around, outermost_matches, repeated_blocks
from .options import Option, options_of, plans_of
from .savings import Savings

_TIE_BREAK = 1e-3
_EARLIER_FIRST = 0.02  # of its time. Early blocks are rebuilt last, when most of the stash is gone.


def choose_by_name(spec: Spec, classes: Mapping[str, str]) -> Checkpoints | None:
    """For a spec that needs no step to be solved on; None for any other."""
    if spec == "off":
        return {}
    if spec == "layers":
        return dict.fromkeys(repeated_blocks(classes) or [""], False)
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
        return _solve([each for each in options if not each.repeats_products], savings, sizes, None) or {}
    if budget := budget_of(spec):
        off = savings.stash_bytes({}, sizes)
        found = {} if off <= budget.bytes_of(off) else _solve(options, savings, sizes, budget.bytes_of(off))
        return _solve(options, savings, sizes, None) or {} if found is None else found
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


def _solve(options: Sequence[Option], savings: Savings, sizes: TapeSizes, budget: float | None) -> Checkpoints | None:
    """The least time whose stash fits the budget or, without one, the least stash.

    There is a variable for each option, and one for each buffer that says whether it is stashed.
    """
    from scipy import optimize, sparse

    if not options:
        return None
    buffers = sorted({*savings.lasting_saves.values(), *(index for each in options for index in each.kept)})
    stashed = dict(zip(buffers, itertools.count(len(options))))
    dropping: dict[int, list[int]] = {at: [] for at in savings.lasting_saves}
    for variable, option in enumerate(options):
        for at in option.saves:
            dropping[at].append(variable)
    # Each row is a sum of variables, a second sum that is subtracted from it, and the least that may remain.
    rows: set[tuple[tuple[int, ...], tuple[int, ...], int]]
    rows = {((stashed[savings.lasting_saves[at]], *own), (), 1) for at, own in dropping.items()}
    rows |= {((), tuple(own), -1) for own in dropping.values() if len(own) > 1}
    rows |= {((stashed[index],), (variable,), 0) for variable, each in enumerate(options) for index in each.kept}
    matrix = sparse.lil_array((len(rows), len(options) + len(buffers)))
    for at, (added, subtracted, _) in enumerate(ordered := sorted(rows)):
        matrix[at, list(added)], matrix[at, list(subtracted)] = 1, -1
    constraints = [optimize.LinearConstraint(matrix.tocsr(), lb=[least for *_, least in ordered])]

    nbytes = np.concatenate([np.zeros(len(options)), sizes.nbytes[buffers]])
    seconds = np.zeros(len(nbytes))
    for at, each in enumerate(options):
        own = sum(savings.seconds_of(call, each.keeps_products, sizes) for call in savings.calls[each.path])
        seconds[at] = own * (1 + _EARLIER_FIRST * at / len(options))
    objective = seconds / seconds.max()
    if budget is None:
        objective = (nbytes / nbytes.sum() + _TIE_BREAK * seconds / seconds.sum()) * 1e4
    else:
        constraints.append(optimize.LinearConstraint(nbytes / 1e3, ub=budget / 1e3))
    solution = solve_integer_program(objective, constraints, optimize.Bounds(0, 1), 1e-2 * (budget is not None))
    if solution is None:
        return None
    return {each.path: each.keeps_products for each, value in zip(options, solution, strict=False) if round(value)}
