"""The plans of a step that stayed in PyTorch, and what the current spec makes of them."""

from collections import Counter

import numpy as np

from ortlab._step.blocks import fold_own_numbers
from ortlab._step.plans import Checkpoints, CurvePoint, Plan, Spec, StashSummary, first_few

from .choosing import choose
from .front import Front
from .modules import modules_around
from .options import operators_of, options_of, plans_of
from .recorded import RecordedSavings

_CURVE_POINTS = 17
_LEAST_SAVING = 1e-3  # of the stash, for a plan to be listed


def list_plans(savings: RecordedSavings, checkpoints: Checkpoints) -> list[tuple[Plan, int]]:
    """Each plan, largest saving first, with how many of its modules are selected."""
    sizes, rows = savings.sizes, []
    off = savings.stash_bytes({}, sizes)
    for name, options in plans_of(options_of(savings), savings, sizes).items():
        alone = (
            {each.path: each.keeps_products for each in options}
            if name.endswith("+")
            else choose((name,), savings, sizes)
        )
        chosen = sum(_is_covered(each.path, each.keeps_products, checkpoints) for each in options)
        operators = dict.fromkeys(operator for each in options for operator in operators_of(each, savings, sizes))
        plan = Plan(
            name=name,
            count=len(options),
            saved_bytes=off - savings.stash_bytes(alone, sizes),
            enabled=chosen > 0,
            modules=tuple(each.path for each in options),
            formula="",
            extra_seconds=savings.extra_seconds(alone, sizes),
            operators=tuple(operators),
        )
        if plan.saved_bytes > _LEAST_SAVING * off:
            rows.append((plan, chosen))
    return sorted(rows, key=lambda row: -row[0].saved_bytes)


def _is_covered(path: str, keeps_products: bool, checkpoints: Checkpoints) -> bool:
    own = (checkpoints[each] for each in (*modules_around(path), path) if each in checkpoints)
    return any(keeps_products or not keeps for keeps in own)


def summarize(spec: Spec, savings: RecordedSavings, checkpoints: Checkpoints) -> StashSummary:
    sizes, holders = savings.sizes, Counter[str]()
    modules = {key: each.module for key, each in zip(savings.steps, savings.tape.operations, strict=True)}
    for key, size in savings.held_by_step(checkpoints).items():
        holders[modules[key]] += size
    seconds = savings.extra_seconds(checkpoints, sizes)
    return StashSummary(
        spec, holders.total(), savings.stash_bytes({}, sizes), seconds, dict(holders), 0, in_pytorch=True
    )


def trace_curve(savings: RecordedSavings) -> tuple[CurvePoint, ...]:
    sizes, front = savings.sizes, Front(options_of(savings), savings, savings.sizes)
    budgets = np.linspace(savings.stash_bytes({}, sizes), savings.stash_bytes(front.smallest(), sizes), _CURVE_POINTS)
    found = (front.cheapest(round(budget)) or {} for budget in budgets)
    points = sorted({(savings.stash_bytes(each, sizes), savings.extra_seconds(each, sizes)) for each in found})
    # Savings only nearly add up, so a point may be beaten by one that is both smaller and quicker.
    best = [point for at, point in enumerate(points) if all(point[1] < seconds for _, seconds in points[:at])]
    return tuple(CurvePoint(size, seconds, f"{size}B" if seconds else "off") for size, seconds in reversed(best))


def in_words(checkpoints: Checkpoints) -> str:
    """For the report."""
    patterns, parts = fold_own_numbers(checkpoints), []
    for keeps, how in (False, ""), (True, ", keeping the results of their products"):
        counts = Counter(patterns[path] or "the whole model" for path, own in checkpoints.items() if own == keeps)
        names = [name if count == 1 else f"{name} ({count})" for name, count in counts.items()]
        if names:
            parts.append(first_few(names, 4) + how)
    return f"PyTorch ran the recompute, not ORT: torch.utils.checkpoint is around {'; and '.join(parts)}."
