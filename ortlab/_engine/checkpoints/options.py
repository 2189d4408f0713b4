"""The checkpoints that are worth considering on a step, and the plans that they form."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from ortlab._engine.recompute.operator_names import layer_name
from ortlab._engine.tape import TapeSizes
from ortlab._step.blocks import fold_numbers

from .modules import around_blocks
from .savings import Savings

_NEGLIGIBLE = 0.05  # of the largest buffer that it frees, for an operator to be named
_MOST_NAMED = 4
_options: weakref.WeakKeyDictionary[Savings, list["Option"]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Option:
    """A checkpoint around every call of one module."""

    path: str
    keeps_products: bool
    repeats_products: bool
    saves: tuple[int, ...]  # that it drops
    kept: frozenset[int]  # buffers
    freed: tuple[int, ...]  # buffers, if it is the only checkpoint


def options_of(savings: Savings) -> list[Option]:
    if savings not in _options:
        _options[savings] = _find_options(savings)
    return _options[savings]


def _find_options(savings: Savings) -> list[Option]:
    tape, found, too_large = savings.tape, [], around_blocks(savings.tape.classes)
    holders: dict[int, list[int]] = {}
    for at, buffer in savings.lasting_saves.items():
        holders.setdefault(buffer, []).append(at)
    for path, calls in savings.calls.items():
        saves = {at for call in calls for at in call.saves if at in savings.lasting_saves}
        saved = {savings.lasting_saves[at] for at in saves}
        dropped = {buffer for buffer in saved if saves.issuperset(holders[buffer])}  # nothing else saves them
        repeats = any(tape.operations[at].flops for call in calls for at in savings.repeated_in(call))
        may_be_selective = repeats and all(map(savings.can_keep_products, calls))
        for keeps in (False, True) if may_be_selective else (False,):
            kept = {
                index
                for call in calls
                for index in savings.kept_by(call, keeps)
                if tape.buffers[index].kind != "weights"
            }
            if path not in too_large and dropped - kept:
                freed = tuple(sorted(dropped - kept))
                found.append(Option(path, keeps, repeats and not keeps, tuple(sorted(saves)), frozenset(kept), freed))
    return found


def operators_of(option: Option, savings: Savings, sizes: TapeSizes) -> list[str]:
    """The layers or operators whose results it frees, in order."""
    tape, least = savings.tape, _NEGLIGIBLE * sizes.nbytes[list(option.freed)].max()
    makers = [tape.operations[tape.buffers[index].born] for index in option.freed if sizes.nbytes[index] >= least]
    names = (tape.classes[each.module] if each.module in savings.layers else layer_name(each.name) for each in makers)
    return list(dict.fromkeys(names))


def plans_of(options: Sequence[Option], savings: Savings, sizes: TapeSizes) -> dict[str, list[Option]]:
    """By name. A whole checkpoint is named by its module's pattern, and any other by what it frees, as in `GELU+`."""
    patterns, plans = fold_numbers(savings.tape.classes), dict[str, list[Option]]()
    for option in options:
        name = patterns[option.path]
        if option.keeps_products or not name:
            operators = operators_of(option, savings, sizes)[:_MOST_NAMED]
            name = "".join(f"{each}+" for each in operators)
        plans.setdefault(name, []).append(option)
    return plans
