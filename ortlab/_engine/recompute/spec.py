"""Recompute specs, and ORTModule's plan files."""

import ast
import io
import itertools
import json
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
_FORMS = "'off', 'cheap', 'layers', a budget such as '50%' or '300MB', plan names, module patterns, or a plan file"
_BUDGET = re.compile(r"([-+]?(?:\d++\.?\d*|\.\d+))\s*(%|[kmgt]i?b|b)", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d+")
# ORTModule fuses a bias into these operators; here the bias belongs to the Gemm before them.
_ORTMODULE_NAMES = {f"Bias{op}": op for op in ("Gelu", "FastGelu", "Dropout")} | {"BiasSoftmax": "Add+Softmax"}
_ORTMODULE_NAMES |= {"BitmaskDropout": "Dropout", "Reshape": ""}


@dataclass(frozen=True, slots=True)
class Budget:
    amount: float
    is_share: bool

    def bytes_of(self, stash_off: int) -> float:
        return self.amount * stash_off if self.is_share else self.amount


@dataclass(frozen=True, slots=True)
class Entry:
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
        if spec.strip().lower() in PRESETS:
            return spec.strip().lower()
        if budget_of(spec.strip()):
            return spec.strip()
        if not re.search(r"[A-Za-z*]", spec) and not re.fullmatch(r"[1-9]?\d(\.\d+)*", spec.strip()):
            raise ValueError(f"{spec!r} is not a recompute spec; give {_FORMS}")
        spec = [spec]
    if not isinstance(spec, list | tuple | set | frozenset):
        raise TypeError(f"recompute takes {_FORMS}, not {spec!r}")
    return _split(sorted(spec, key=str) if isinstance(spec, set | frozenset) else spec) or "off"


def budget_of(spec: Spec) -> Budget | None:
    match = _BUDGET.fullmatch(spec) if isinstance(spec, str) else None
    if not match:
        return None
    amount, unit = float(match[1]), match[2].lower()
    if amount < 0 or (unit == "%" and amount > 100):
        raise ValueError(f"a budget is a size, or a share from 0% to 100%, not {spec!r}")
    if unit == "%":
        return Budget(amount / 100, is_share=True)
    return Budget(amount * (1024 if "i" in unit else 1000) ** "bkmgt".index(unit[0]), is_share=False)


def entries_of(spec: Spec) -> list[Entry]:
    return [] if isinstance(spec, str) else [_entry(text) for text in spec]


def _split(items: Iterable[Any]) -> tuple[str, ...]:
    texts = []
    for item in items:
        item = getattr(item, "name", item)  # a row of the plan table stands for its name
        if not isinstance(item, str):
            raise TypeError(f"a recompute list holds plan names and module patterns, not {reprlib.repr(item)}")
        texts += [text.strip() for text in item.split(",") if text.strip()]
    for text in texts:
        _entry(text)
    return tuple(texts)


def _entry(text: str) -> Entry:
    if len(text) > MAX_NAME_LENGTH:
        raise ValueError(f"{reprlib.repr(text)} is over {MAX_NAME_LENGTH} characters long, which no name is")
    name, *numbers = (part.strip() for part in text.split(":"))
    if not name or len(numbers) > 2 or not all(map(_INTEGER.fullmatch, numbers)):
        raise ValueError(f"{text!r} is not of the form name:strategy:count, such as 'Gelu+:1:-1'")
    strategy, count = [*map(int, numbers), *(1, -1)[len(numbers) :]]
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
    return Entry(name, as_given, strategy != 0 and count != 0, count)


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


def write_plan_file(path: Path, entries: Iterable[tuple[str, bool, int]]) -> None:
    """Each entry is a plan's name, whether it is a compromise, and its count."""
    texts = [f"{name}:{2 if compromise else 1}:{count}" for name, compromise, count in entries]
    path.write_text(json.dumps(texts, indent=2) + "\n", encoding="utf-8")
