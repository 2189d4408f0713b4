"""Whether the Python that is being traced would catch the error of a tensor operator."""

import contextlib
from typing import Any

from ortlab._base.torch_internals.modules import TORCH_FOLDER

from .registry import translators

# No tensor operator fails with one of these once its trace has succeeded.
_PYTHON_ERRORS = {
    *("AssertionError", "AttributeError", "KeyError", "NameError", "TypeError", "UnboundLocalError"),
    *("ImportError", "ModuleNotFoundError", "OSError", "FileNotFoundError"),
    *("GeneratorExit", "KeyboardInterrupt", "StopIteration"),
}


def is_failure_caught(tx: Any) -> bool:
    return any(map(_may_catch, translators(tx)))


def _may_catch(tx: Any) -> bool:
    """Whether the frame is within a `try` or a `suppress` that would stop a tensor operator's error."""
    entry = tx.current_instruction.exn_tab_entry
    if entry is None or tx.f_code.co_filename.startswith(TORCH_FOLDER):
        return False
    if any(
        isinstance(getattr(each, "cm_obj", None), contextlib.suppress) for each in tx.active_generic_context_managers
    ):
        return True
    while entry is not None:
        if _catches_tensor_errors(tx.instructions, tx.indexof[entry.target]):
            return True
        entry = entry.target.exn_tab_entry
    return False


def _catches_tensor_errors(instructions: list[Any], start: int) -> bool:
    """Reads the `except` clauses of the handler at `start`. That of a `with` or a `finally` has none."""
    if instructions[start].opname != "PUSH_EXC_INFO":
        return False
    names: set[str] = set()
    at = start + 1
    while True:
        each = instructions[at]
        if each.opname == "POP_TOP":  # a bare `except`
            return True
        if each.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST"):
            names.add(each.argval)
        elif each.opname == "CHECK_EXC_MATCH":
            if names - _PYTHON_ERRORS:
                return True
            next_clause = next(jump.target for jump in instructions[at:] if jump.target)
            at = instructions.index(next_clause) - 1
        elif each.opname not in ("BUILD_TUPLE", "EXTENDED_ARG", "NOP"):
            return False
        at += 1
