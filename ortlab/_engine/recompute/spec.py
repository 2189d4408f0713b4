"""Recompute specs: their four kinds, and how one is parsed from what a user gives, such as a plan file.

Each kind is the text that spells it, with its meaning attached. So a report can show a spec as it is, and it is
pickled as plain text.
"""

import ast
import difflib
import io
import itertools
import json
import math
import os
import re
import reprlib
import tokenize
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ortlab._step.blocks import fold_numbers

_MAX_NAME_LENGTH = 4096
_MAX_FILE_BYTES = 1 << 20
_FORMS = (
    "'off', 'cheap', 'layers', a budget such as '50%', '300MB' or 'peak:4GB', plan names, module patterns, "
    "or a plan file"
)
_PEAK = re.compile(r"peak(?:\s*+[:=]|\s|(?=\d))(.*)", re.IGNORECASE | re.DOTALL)
_QUANTITY = re.compile(r"([-+]?(?:\d++\.?\d*+|\.\d++)(?:e\+?\d++)?)\s*+(%|[a-z]*+)", re.IGNORECASE)
_BYTES_IN_UNIT = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_BYTES_IN_UNIT |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
BUDGET_UNITS = "%", *_BYTES_IN_UNIT
_MISSPELT_UNIT = re.compile(r"[kmgt]?|percent|([kmgt][a-z]{3})?bytes?")
_BLANKS = tokenize.NL, tokenize.COMMENT
# ORTModule fuses a bias into these operators; here the bias belongs to the Gemm before them.
_OWN_NAMES = {f"Bias{op}": op for op in ("Gelu", "FastGelu", "Dropout")}
_OWN_NAMES |= {"BiasSoftmax": "Add+Softmax", "BitmaskDropout": "Dropout", "Reshape": ""}


class _Text(str):
    """A spec that is written as one word."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class PresetSpec(_Text):
    """One of the three presets."""


OFF, CHEAP, LAYERS = PRESETS = PresetSpec("off"), PresetSpec("cheap"), PresetSpec("layers")


class Budget(_Text):
    """A limit on the stash: a size such as "300MB", or a share of what recompute off keeps, such as "50%"."""

    def __init__(self, text: str) -> None:
        amount, unit = _quantity(text)
        self.is_share = unit == "%"
        if amount < 0 or (self.is_share and amount > 100):
            raise ValueError(f"a budget is a size, or a share from 0% to 100%, not {text!r}")
        self._amount = amount / 100 if self.is_share else amount * _BYTES_IN_UNIT[unit]

    @classmethod
    def of_bytes(cls, count: float) -> "Budget":
        return cls(f"{count:.0f}B")

    def limit(self, stash_off: int) -> float:
        return self._amount * stash_off if self.is_share else self._amount


class Peak(_Text):
    """A limit on the whole step, such as "peak:4GB". A rehearsal turns it into another spec for each size of call."""

    def __init__(self, text: str) -> None:
        self.limit = parse_size(text.removeprefix("peak:"), "a peak")


class PlanRequest:
    """One entry of a list: a plan that it asks for, or a pattern."""

    def __init__(self, text: str) -> None:
        if len(text) > _MAX_NAME_LENGTH:
            raise ValueError(f"{reprlib.repr(text)} is over {_MAX_NAME_LENGTH} characters long, which no name is")
        if _parse_word(text):
            raise ValueError(f"{text!r} is a whole spec, and cannot be combined with plans, patterns or another spec")
        name, *numbers = (part.strip() for part in text.split(":"))
        if not name or len(numbers) > 2 or not all(re.fullmatch(r"[-+]?\d+", each) for each in numbers):
            raise ValueError(f"{text!r} is not of the form name:strategy:count, such as 'Gelu+:1:-1'")
        strategy = int(numbers[0]) if numbers else 1
        count = int(numbers[1]) if len(numbers) > 1 else -1
        if strategy not in (0, 1, 2):
            raise ValueError(f"the strategy in {text!r} must be 0 (off), 1 (recompute) or 2 (compromise)")
        if count < -1:
            raise ValueError(f"the count in {text!r} must be -1 (all) or more")
        if numbers and not name.endswith("+"):
            raise ValueError(f"{text!r} has a strategy, but a plan's name ends with '+', as in 'Gelu+:1:-1'")
        self.name = self.as_given = name
        if name.endswith("+"):  # it may be ORTModule's name, such as `BiasGelu+` for `Gelu+`
            ops = [_OWN_NAMES.get(op.strip(), op.strip()) for op in name.split("+")]
            self.name = "".join(f"{op}+" for op in ops if op) or name
        self.is_on = strategy != 0 and count != 0
        self.count = None if count == -1 else count  # of its places, from the first; None for all


class PlanList(tuple[str, ...]):
    """Plans as `name:strategy:count`, and patterns of module paths. A later entry of the same name wins."""

    def __init__(self, _: Iterable[str]) -> None:
        requests = {request.name: request for request in map(PlanRequest, self)}
        self.patterns = [name for name in requests if not name.endswith("+")]
        self.plans = [request for name, request in requests.items() if name.endswith("+") and request.is_on]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class PlanFile(PlanList):
    """The plans of a file, which may be for another model, so that some may be unknown. Pickles name this class."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanFile, (tuple(self),)


RecomputeSpec = PresetSpec | Budget | Peak | PlanList


def depends_on_sizes(spec: RecomputeSpec) -> bool:
    """Whether what is chosen for one size of call may break the spec at another."""
    return isinstance(spec, Budget) and not spec.is_share


def parse_spec(given: Any) -> RecomputeSpec:
    """Reads anything that `wrap` takes as `recompute`. Raises if it is malformed."""
    if isinstance(given, _Text):
        return given  # type: ignore[return-value]
    if isinstance(given, PlanFile):
        return PlanFile(given)  # unpickling may have skipped its __init__
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.strip().lower().endswith(".json")):
        return _parse_file(Path(os.fspath(given).strip()))
    if isinstance(given, str):
        if word := _parse_word(given):
            return word
        if not re.search(r"[A-Za-z*]", given) and not re.fullmatch(r"[1-9]?\d(\.\d+)*", given.strip()):
            raise ValueError(f"{given!r} is not a recompute spec; {_unit_hint(given.strip()) or f'give {_FORMS}'}")
        given = [given]
    if not isinstance(given, list | tuple | set | frozenset):
        if hint := _unit_hint(str(given)):
            raise TypeError(f"recompute takes no bare number; {hint}")
        raise TypeError(f"recompute takes {_FORMS}, not {given!r}")
    items = sorted(given, key=str) if isinstance(given, set | frozenset) else given
    # A magic's line is split at spaces, so `50 %` arrives as two items.
    if len(items) <= 3 and all(isinstance(item, str) for item in items) and (word := _parse_word(" ".join(items))):
        return word
    return PlanList(_split(items)) or OFF


def parse_size(size: Any, what: str) -> float:
    """The bytes in a size such as "4GB" or "512 MiB", or in a number of bytes. `what` names it in an error."""
    if isinstance(size, bool) or not isinstance(size, str | int | float):
        raise TypeError(f"{what} is a size such as '4GB', not {reprlib.repr(size)}")
    amount, unit = _quantity(size.strip()) if isinstance(size, str) else (size, "b")
    if not 1 <= (count := amount * _BYTES_IN_UNIT.get(unit, 0)) < math.inf:
        raise ValueError(
            f"{what} is a size above zero with its unit, such as '4GB' or '512MiB', not {reprlib.repr(size)}"
        )
    return float(count)


def _quantity(text: str) -> tuple[float, str]:
    """A number and its unit in lower case. The number is NaN if the text is anything else."""
    found = _QUANTITY.fullmatch(text)
    return (float(found[1]), found[2].lower()) if found else (math.nan, "")


def _parse_word(text: str) -> PresetSpec | Budget | Peak | None:
    text = text.strip()
    if text.lower() in PRESETS:
        return PresetSpec(text.lower())
    if (peak := _PEAK.fullmatch(text)) and not text.endswith("+"):
        parse_size(peak[1].strip(), "a peak")  # before its spaces go, so that "4 4GB" is refused
        return Peak(f"peak:{peak[1].strip().replace(' ', '')}")
    return Budget(text) if _quantity(text)[1] in BUDGET_UNITS else None


def _unit_hint(text: str) -> str:
    """How to write a number that lacks a proper unit, or "" if the text is no such number."""
    amount, unit = _quantity(text)
    if not (amount >= 0 and _MISSPELT_UNIT.fullmatch(unit)):
        return ""
    if unit == "percent" or (not unit and amount <= 1):
        return f"a share is written as '{amount * (1 if unit else 100):g}%'"
    if unit or amount > 1e5:
        return f"a size is written as '{amount:.12g}{unit[:1].upper().strip('B')}B'"
    return f"a budget needs its unit, as in '{min(amount, 100):g}%' or '{amount:g}MB'"


def _split(items: Iterable[Any]) -> list[str]:
    """One item may hold several entries, with commas."""
    texts = []
    for item in items:
        item = getattr(item, "name", item)  # a row of the plan table stands for its name
        if not isinstance(item, str):
            raise TypeError(f"a recompute list holds plan names and module patterns, not {reprlib.repr(item)}")
        texts += [text.strip() for text in item.split(",") if text.strip()]
    return texts


def _parse_file(path: Path) -> RecomputeSpec:
    """Reads a plan file of ORTModule's."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the plan file {str(path)!r}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"{str(path)!r} is over 1 MiB, which no plan file is")
    try:
        items = _decode(data.decode(json.detect_encoding(data)))
        if not isinstance(items, list | str):
            raise ValueError(f"it holds a {type(items).__name__}")
        spec = PlanFile(_split([items] if isinstance(items, str) else items))
        if spec.patterns:
            raise ValueError(f"{spec.patterns[0]!r} is not a plan's name, which ends with '+'")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{str(path)!r} is not a JSON array of 'name:strategy:count' strings: {error}") from None
    return spec or OFF


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        try:  # typed by a person: comments, single quotes or a last comma
            bare = re.sub(r"(?s)//[^\n]*|/\*.*?(\*/|$)", "", text).strip()
            items = ast.literal_eval(bare)
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            raise ValueError(str(error)) from None
    # Python would join two strings that lack a comma into one name.
    tokens = [each for each in tokenize.generate_tokens(io.StringIO(bare).readline) if each.type not in _BLANKS]
    for before, after in itertools.pairwise(tokens):
        if before.type == after.type == tokenize.STRING:
            raise ValueError(f"a comma is missing after {reprlib.repr(before.string[1:-1])}")
    return items


def check_patterns(spec: PlanList, classes: dict[str, str], also: Collection[str] = ()) -> None:
    """Raises if a pattern matches no module. `also` has further words that the user could have meant."""
    for pattern in spec.patterns:
        if not any(path and fnmatchcase(path, pattern) for path in classes):
            raise ValueError(_why_no_pattern(pattern, classes, [*PRESETS, *also]))


def _why_no_pattern(name: str, classes: dict[str, str], words: list[str]) -> str:
    if hint := _unit_hint(name):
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
