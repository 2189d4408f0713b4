"""Says what is wrong with a well-formed spec for a given model or step."""

import difflib
import math
import warnings
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._step.blocks import fold_numbers
from ortlab._step.plans import Spec
from ortlab._step.units import first_few, format_bytes

from .spec import PRESETS, PlanFile, budget_of, entries_of, number_hint

_MOST_NAMED = 8


def budget_complaint(spec: Spec, stash_off: int, smallest: int) -> str:
    budget = budget_of(spec)
    if budget is None or smallest <= budget.bytes_of(stash_off):
        return ""
    share = math.ceil(100 * smallest / stash_off)
    return f"no plan fits {spec}: the smallest stash is {format_bytes(smallest)} ({smallest}B), or {share}%"


def peak_complaint(spec: Spec, limit: float, lowest: int) -> str:
    if lowest <= limit:
        return ""
    found = f"the lowest peak is {format_bytes(lowest)} (peak:{lowest}B)"
    return f"no plan fits {spec}: {found}; ortlab.estimate says what would help"


def unknown_plans_complaint(spec: Spec, plans: Collection[str], is_known: Callable[[str], bool]) -> str:
    """A plan file may have been written for another engine or model, so if some fits, the rest earns a warning."""
    wanted = {entry.name: entry.as_given for entry in entries_of(spec) if entry.is_plan and entry.enabled}
    unknown = [given for name, given in wanted.items() if not is_known(name)]
    if not unknown:
        return ""
    if isinstance(spec, PlanFile) and len(unknown) < len(wanted):
        names = first_few(unknown, _MOST_NAMED)
        message = f"ortlab skips these names of the plan file, since this model has no such plans: {names}"
        warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())
        return ""
    containing = [name for name in plans if unknown[0].lower() in name.lower()]
    nearest = (containing + difflib.get_close_matches(unknown[0], plans, cutoff=0))[:3]
    hint = f"the nearest are {', '.join(dict.fromkeys(nearest))}" if plans else "it has no plans"
    return f"this model has no plan {unknown[0]!r}; {hint}"


def check_patterns(spec: Spec, classes: dict[str, str], also: Collection[str] = ()) -> None:
    """`classes` gives the class name of each module path, and `also` further words that could have been meant."""
    for entry in entries_of(spec):
        if not entry.is_plan and not any(path and fnmatchcase(path, entry.name) for path in classes):
            raise ValueError(_why_no_pattern(entry.name, classes, [*PRESETS, *also]))


def _why_no_pattern(name: str, classes: dict[str, str], words: list[str]) -> str:
    if hint := number_hint(name):
        return f"{name!r} is no module's path, and {hint}"
    patterns = fold_numbers(filter(None, classes))
    of_class = list(dict.fromkeys(patterns[path] for path in patterns if classes[path].lower() == name.lower()))
    ending = list(dict.fromkeys(each for path, each in patterns.items() if fnmatchcase(path, f"*.{name}")))
    if ending:
        return f"{name!r} is no module's whole path; give {' or '.join(ending[:3])}"
    nearest = difflib.get_close_matches(name, [*words, *patterns.values()], cutoff=0.6)
    if of_class or (name.isalpha() and name[0].isupper() and not nearest):
        modules = f", and the modules of that class are {', '.join(of_class[:3])}" if of_class else ""
        return f"{name!r} is no module's path. A plan's name ends with '+', as in '{name}+'{modules}"
    nearest = nearest or difflib.get_close_matches(name, [*words, *patterns.values()], cutoff=0.3)
    hint = f"; the nearest are {', '.join(dict.fromkeys(nearest))}" if nearest else ""
    return f"{name!r} is no preset, budget, plan name (those end with '+') or pattern of a module here{hint}"
