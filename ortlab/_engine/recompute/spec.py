"""Recompute specs, and ORTModule's plan files."""

import ast
import io
import itertools
import json
import math
import os
import re
import reprlib
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortlab._step.plans import Spec

PRESETS = ("off", "cheap", "layers")
MAX_FILE_BYTES = 1 << 20
MAX_NAME_LENGTH = 4096
_BLANKS = tokenize.NL, tokenize.COMMENT
_FORMS = (
    "'off', 'cheap', 'layers', a budget such as '50%', '300MB' or 'peak:4GB', plan names, module patterns, "
    "or a plan file"
)
_PEAK = re.compile(r"peak(?:\s*+[:=]|\s)\s*+(.*)|peak(?=\d)(.*)", re.IGNORECASE | re.DOTALL)
_NUMBER = re.compile(r"(\d++\.?\d*+|\.\d++)(e\+?\d++)?\s*+([kmgt]|percent|(?:[kmgt][a-z]{3})?bytes?)?", re.IGNORECASE)
_BUDGET = re.compile(r"([-+]?(?:\d++\.?\d*|\.\d+))\s*(%|[kmgt]i?b|b)", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d+")
# ORTModule fuses a bias into these operators; here the bias belongs to the Gemm before them.
_ORTMODULE_NAMES = {f"Bias{op}": op for op in ("Gelu", "FastGelu", "Dropout")} | {"BiasSoftmax": "Add+Softmax"}
_ORTMODULE_NAMES |= {"BitmaskDropout": "Dropout", "Reshape": ""}


@dataclass(frozen=True, slots=True)
class Budget:
    """A limit on the stash, in bytes or as a share of the stash with recompute off."""

    amount: float
    is_share: bool

    def bytes_of(self, stash_off: int) -> float:
        return self.amount * stash_off if self.is_share else self.amount


@dataclass(frozen=True, slots=True)
class SpecEntry:
    """One item of a spec that is a list."""

    name: str  # a plan's, or a pattern of module paths
    as_given: str  # the name with ORTModule's own operators
    enabled: bool = True
    count: int = -1  # -1: every occurrence

    @property
    def is_plan(self) -> bool:
        return self.name.endswith("+")


class PlanFile(tuple[str, ...]):
    """A spec that was read from a file."""


def normalize(spec: Any) -> Spec:
    """One spelling of a spec, with a plan file read. Raises if it is malformed."""
    if isinstance(spec, PlanFile):
        return spec
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.strip().lower().endswith(".json")):
        return read_plan_file(Path(os.fspath(spec).strip()))
    if isinstance(spec, str):
        if whole := _standing_alone(spec):
            return whole
        if not re.search(r"[A-Za-z*]", spec) and not re.fullmatch(r"[1-9]?\d(\.\d+)*", spec.strip()):
            raise ValueError(f"{spec!r} is not a recompute spec; {number_hint(spec.strip()) or f'give {_FORMS}'}")
        spec = [spec]
    if not isinstance(spec, list | tuple | set | frozenset):
        hint = number_hint(str(spec))
        raise TypeError(
            f"recompute takes no bare number; {hint}" if hint else f"recompute takes {_FORMS}, not {spec!r}"
        )
    items = sorted(spec, key=str) if isinstance(spec, set | frozenset) else spec
    # A magic's line is split at spaces, so `50 %` arrives as two items.
    if all(isinstance(item, str) for item in items) and len(items) <= 3 and (whole := _standing_alone(" ".join(items))):
        return whole
    return _split(items) or "off"


def _standing_alone(text: str) -> str:
    """A preset, a budget or a peak in its one spelling, or "" for any other text."""
    text = text.strip()
    if text.lower() in PRESETS:
        return text.lower()
    if (peak := _PEAK.fullmatch(text)) and not text.endswith("+"):
        size = (peak[1] or peak[2] or "").strip()
        bytes_in(size, "a peak")
        return f"peak:{size.replace(' ', '')}"
    return text if budget_of(text) else ""


def number_hint(text: str) -> str:
    """How to write a number that lacks its unit, or "" if the text is no such number."""
    if not (number := _NUMBER.fullmatch(text)):
        return ""
    amount, unit = float(number[1] + (number[2] or "")), (number[3] or "").upper()
    if unit == "PERCENT" or (not unit and amount <= 1):
        return f"a share is written as '{amount * (1 if unit else 100):g}%'"
    if unit or amount > 1e5:
        return f"a size is written as '{amount:.12g}{unit[:1].strip('B')}B'"
    return f"a budget needs its unit, as in '{min(amount, 100):g}%' or '{amount:g}MB'"


def bytes_in(size: Any, what: str) -> float:
    """Of a size such as "4GB" or "512 MiB", or a number of bytes. `what` names it in an error."""
    if isinstance(size, bool) or not isinstance(size, str | int | float):
        raise TypeError(f"{what} is a size such as '4GB', not {reprlib.repr(size)}")
    text = size.strip() if isinstance(size, str) else f"{size:f}B"
    budget = None if text.startswith("-") or text.endswith("%") else budget_of(text)
    if budget is None or not 1 <= budget.amount < math.inf:
        raise ValueError(
            f"{what} is a size above zero with its unit, such as '4GB' or '512MiB', not {reprlib.repr(size)}"
        )
    return budget.amount


def peak_limit_of(spec: Spec) -> float | None:
    is_peak = isinstance(spec, str) and spec.startswith("peak:")
    return bytes_in(str(spec).removeprefix("peak:"), "a peak") if is_peak else None


def budget_of(spec: Spec) -> Budget | None:
    match = _BUDGET.fullmatch(spec) if isinstance(spec, str) else None
    if not match:
        return None
    amount, unit = float(match[1]), match[2].lower()
    if amount < 0 or (unit == "%" and amount > 100):
        raise ValueError(f"a budget is a size, or a share from 0% to 100%, not {spec!r}")
    if unit == "%":
        return Budget(amount / 100, is_share=True)
    base, power = 1024 if "i" in unit else 1000, {"b": 0, "k": 1, "m": 2, "g": 3, "t": 4}[unit[0]]
    return Budget(amount * base**power, is_share=False)


def entries_of(spec: Spec) -> list[SpecEntry]:
    return [] if isinstance(spec, str) else [_entry(text) for text in spec]


def _split(items: Iterable[Any]) -> tuple[str, ...]:
    texts = []
    for item in items:
        item = getattr(item, "name", item)  # a row of the plan table stands for its name
        if not isinstance(item, str):
            raise TypeError(f"a recompute list holds plan names and module patterns, not {reprlib.repr(item)}")
        texts += [text.strip() for text in item.split(",") if text.strip()]
    for text in texts:
        if len(text) <= MAX_NAME_LENGTH and _standing_alone(text):
            raise ValueError(f"{text!r} is a whole spec, and cannot be combined with plans, patterns or another spec")
        _entry(text)
    return tuple(texts)


def _entry(text: str) -> SpecEntry:
    if len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"{reprlib.repr(text)} is over {MAX_NAME_LENGTH} characters long, which no name is")
    name, *numbers = (part.strip() for part in text.split(":"))
    if not name or len(numbers) > 2 or not all(map(_INTEGER.fullmatch, numbers)):
        raise ValueError(f"{text!r} is not of the form name:strategy:count, such as 'Gelu+:1:-1'")
    strategy = int(numbers[0]) if numbers else 1
    count = int(numbers[1]) if len(numbers) > 1 else -1
    if strategy not in (0, 1, 2):
        raise ValueError(f"the strategy in {text!r} must be 0 (off), 1 (recompute) or 2 (compromise)")
    if count < -1:
        raise ValueError(f"the count in {text!r} must be -1 (all) or more")
    if numbers and not name.endswith("+"):
        raise ValueError(f"{text!r} has a strategy, but a plan's name ends with '+', as in 'Gelu+:1:-1'")
    as_given = name
    if name.endswith("+"):
        ops = [_ORTMODULE_NAMES.get(op.strip(), op.strip()) for op in name.split("+")]
        name = "".join(f"{op}+" for op in ops if op) or name
    return SpecEntry(name, as_given, strategy != 0 and count != 0, count)


def read_plan_file(path: Path) -> Spec:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the plan file {str(path)!r}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{str(path)!r} is over 1 MiB, which no plan file is")
    try:
        items = _decode(data.decode(json.detect_encoding(data)))
        if not isinstance(items, list | str):
            raise ValueError(f"it holds a {type(items).__name__}")
        texts = _split([items] if isinstance(items, str) else items)
        if stray := next((text for text in texts if not _entry(text).is_plan), None):
            raise ValueError(f"{stray!r} is not a plan's name, which ends with '+'")
    except (ValueError, TypeError) as error:
        raise ValueError(f"{str(path)!r} is not a JSON array of 'name:strategy:count' strings: {error}") from None
    return PlanFile(texts) or "off"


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
