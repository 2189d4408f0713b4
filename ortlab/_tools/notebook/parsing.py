"""The line of a magic: flags, plain words, and a Python expression that must reach `eval` untouched."""

import argparse
import ast
import dis
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from ortlab._engine.recompute.spec import BUDGET_UNITS, parse_size

_STRING = r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_PIECE = re.compile(rf"{_STRING}|.", re.DOTALL)
_QUOTED_WORD = re.compile(rf"(--[\w-]+=)?({_STRING})")

_NUMBER_AT_END = re.compile(r"(^|[=:])[\d.]+$")
_LIKE_A_UNIT = re.compile(r"[bkmgt]|percent|gigs?|megs?|[a-z]*bytes?", re.IGNORECASE)


def split_words(line: str) -> Iterator[str]:
    """Splits at spaces outside brackets and quotes, so `model(x, max(1, -2))` is one word. Drops a comment."""
    word = ""
    depth = 0
    for piece in _PIECE.findall(line):
        if piece == "#" and not word:
            return
        if piece in "([{":
            depth += 1
        elif piece in ")]}":
            depth -= 1
        if depth > 0 or not piece.isspace():
            word += piece
        elif word:
            yield word
            word = ""
    if word:
        yield word


def parse_line(
    parser: argparse.ArgumentParser, line: str, expand: Callable[[str], str], variables: Container[str]
) -> argparse.Namespace:
    """Flags may stand before or after the expression. `expand` fills in `{name}` and `$name`, outside calls."""
    words: list[str] = []
    for word in split_words(line):
        if quoted := _QUOTED_WORD.fullmatch(word):
            word = (quoted[1] or "") + quoted[2][1:-1]
        word = word if "(" in word else expand(word)
        if words and _continues(words[-1], word, variables):
            words[-1] += word
        else:
            words.append(word)
    return parser.parse_intermixed_args(words, argparse.Namespace(line=line))


def _continues(before: str, word: str, variables: Container[str]) -> bool:
    """As in `4, 8, 16`, `50 %` and `3 MB`. So does the `G` of `4 G`, unless it may be a model's name."""
    is_unit = word not in variables if _LIKE_A_UNIT.fullmatch(word) else word.lower() in BUDGET_UNITS
    if is_unit and _NUMBER_AT_END.search(before):
        return True
    return word.startswith(",") or (before.endswith(",") and not word.startswith("-"))


def assigned_name() -> str | None:
    """The variable that the running magic's result goes to, as in `name = %magic`; "" for an attribute or an item."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name not in ("run_line_magic", "run_cell_magic"):
        frame = frame.f_back
    if (cell := frame.f_back) is None:
        return None
    following = next((each for each in dis.get_instructions(cell.f_code) if each.offset > cell.f_lasti), None)
    if following is None or not following.opname.startswith(("STORE_", "LOAD_")):
        return None
    return following.argval if following.opname.startswith("STORE_") else ""


def read_spec(words: list[str]) -> str | list[str]:
    """A recompute spec, from `50%`, `Gelu+ blocks.*.mlp`, `Gelu+,Softmax+` or `["Gelu+", "Softmax+"]`."""
    entries = [entry for word in words for entry in _entries_of(word)]
    return entries[0] if len(entries) == 1 else entries


def _entries_of(word: str) -> list[str]:
    if not word.startswith("["):
        return [entry for entry in word.split(",") if entry]
    try:
        return list(ast.literal_eval(word))
    except (SyntaxError, ValueError, TypeError):
        raise UsageError(f"{word} is not a list of strings") from None


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text}")
    return int(text)


def memory_size(text: str) -> str:
    try:
        parse_size(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def sizes(text: str) -> list[int]:
    try:
        return [int(size) for size in text.strip("[](), ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected whole numbers with commas, such as 8,16,32, not {text}") from None


@dataclass(frozen=True, slots=True)
class Target:
    """A model, and the call of it if one was written. The call has not run yet."""

    name: str
    model: Any
    function: Any = None  # the model, or one of its methods
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None

    def run(self) -> None:
        if self.function is not None:
            self.function(*self.args, **(self.kwargs or {}))

    def require_model(self) -> None:
        if isinstance(self.model, type):
            raise UsageError(f"{self.name} is a class, not an instance of it")
        if not is_model(self.model):
            raise UsageError(f"{self.name} is a {type(self.model).__name__}, not an nn.Module")

    def wrapped(self) -> Any:
        """The model, which must be a wrapper."""
        from ortlab._capture.state import is_wrapped, wrapped_part

        self.require_model()
        if is_wrapped(self.model):
            return self.model
        if part := wrapped_part(self.model):
            raise UsageError(f"{self.name} is not wrapped, but a part of it is: give {self.name}{part}")
        raise UsageError(f"{self.name} is not wrapped; run %ort_wrap {self.name} first")


def is_model(value: object) -> bool:
    from torch.nn import Module

    return isinstance(value, Module)


def find_target(source: str, namespace: dict[str, Any]) -> Target:
    """Reads `model`, `learner.model`, `model(**batch)` or `model.generate(prompt)`."""
    target = read_target(source, namespace)
    target.require_model()
    return target


def read_target(source: str, namespace: dict[str, Any]) -> Target:
    """Anything but a model's own call is evaluated, so the target's `model` may be any value."""
    tree = _parse(source)
    if not isinstance(tree, ast.Call):
        return Target(source, evaluate(source, namespace))
    name = ast.unparse(tree.func)
    function = evaluate(name, namespace)
    model = getattr(function, "__self__", function)
    collecting = ast.Call(_parse("lambda *args, **kwargs: (args, kwargs)"), tree.args, tree.keywords)
    args, kwargs = evaluate(ast.unparse(collecting), namespace)
    if not is_model(model):
        return Target(source, function(*args, **kwargs))
    return Target(name if model is function else name.rpartition(".")[0], model, function, args, kwargs)


def evaluate(source: str, namespace: dict[str, Any]) -> Any:
    try:
        return eval(compile(ast.Expression(_parse(source)), "<magic>", "eval"), namespace)
    except (NameError, AttributeError, LookupError) as error:
        # A misspelt submodule is reported from inside nn.Module.__getattr__.
        if traceback.extract_tb(error.__traceback__)[-1].name not in ("<module>", "__getattr__"):
            raise  # from inside the user's own code, where the traceback helps
        raise UsageError(f"there is no key {error}" if isinstance(error, KeyError) else str(error)) from None


def is_assignable(source: str) -> bool:
    return isinstance(_parse(source), ast.Name | ast.Attribute | ast.Subscript)


def _parse(source: str) -> ast.expr:
    try:
        return ast.parse(source, mode="eval").body
    except SyntaxError as error:
        raise UsageError(f"{source} is not a Python expression: {error.msg}") from None
