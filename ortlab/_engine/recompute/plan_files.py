"""Reads ORTModule's plan files, and translates the names of operators that only ORTModule has."""

import ast
import contextlib
import io
import itertools
import json
import re
import reprlib
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MAX_FILE_BYTES = 1 << 20
_BLANKS = tokenize.NL, tokenize.COMMENT
# ORTModule fuses a bias into these operators; here the bias belongs to the Gemm before them.
_OWN_NAMES = {f"Bias{op}": op for op in ("Gelu", "FastGelu", "Dropout")}
_OWN_NAMES |= {"BiasSoftmax": "Add+Softmax", "BitmaskDropout": "Dropout", "Reshape": ""}


def own_name(plan: str) -> str:
    """`Gelu+` for `BiasGelu+`."""
    ops = [_OWN_NAMES.get(op.strip(), op.strip()) for op in plan.split("+")]
    return "".join(f"{op}+" for op in ops if op) or plan


@contextlib.contextmanager
def read_plan_file(path: Path) -> Iterator[list[Any]]:
    """Gives the file's items. An error that is found in them within the block names the file."""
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
        yield [items] if isinstance(items, str) else items
    except (ValueError, TypeError) as error:
        raise ValueError(f"{str(path)!r} is not a JSON array of 'name:strategy:count' strings: {error}") from None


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
