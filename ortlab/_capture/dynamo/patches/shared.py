"""What the patches share: the state of the running conversion, and the ways to end a graph or add a guard."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import sympy
from torch._dynamo import exc
from torch._dynamo.guards import _get_closure_vars, install_guard

from ortlab._base.folders import TORCH_FOLDER

from .members import ClassMembers

CallSite = tuple[str, int, str, str]  # the caller's file and line, the callee's file and name

OWN_BREAK = "ortlab stops at "
_LIBRARIES = "ortlab", "torch", "transformers", "peft", "accelerate", "kernels", "trl", "diffusers"


class Refused(exc.TorchDynamoException):
    """The frame cannot be traced at all, not even up to a break."""

    def __init__(self, what: str) -> None:
        super().__init__(OWN_BREAK + what)


class Assumption(NamedTuple):
    """Something that a trace took to be true of its sizes."""

    formula: sympy.Basic
    line: tuple[str, int] | None  # the innermost outside torch
    asker: str | None = None  # the Python module that branched on it; None if an operator asked
    is_guarded: bool = True  # False if it follows from the guards, or from no size being below 2


@dataclass(slots=True)
class PatchState:
    """What the patches know of the conversion that is under way, and what they find out."""

    on_break: Callable[[Any], None]  # is given Dynamo's reason for each graph break
    would_break: Callable[[CallSite], bool]  # picks the calls that are not traced into
    on_branch: Callable[[Assumption], None]  # is told of each branch on a symbolic size
    faults: list[Exception] = field(default_factory=list)  # errors of our own, which Dynamo may swallow or wrap
    members: ClassMembers = field(default_factory=ClassMembers)
    has_side_effects: bool = False  # whether the trace changes Python objects, logs, or draws from `random`


running_conversions: list[PatchState] = []


def patch_state() -> PatchState:
    return running_conversions[-1]


def break_at(what: str) -> NoReturn:
    """Ends the graph here. `what` completes "tracing stops at ..."."""
    raise exc.Unsupported(OWN_BREAK + what, what)


def translators(innermost: Any) -> Iterator[Any]:
    """One for each Python frame that is being traced, innermost first."""
    while innermost is not None:
        yield innermost
        innermost = getattr(innermost, "parent", None)


def users_frame(innermost: Any) -> Any:
    """The translator of the innermost frame outside torch."""
    return next((tx for tx in translators(innermost) if not tx.f_code.co_filename.startswith(TORCH_FOLDER)), innermost)


def is_library(module: str) -> bool:
    """Whether the Python module belongs to a library that is written to give the same results when it is traced."""
    return module.partition(".")[0] in _LIBRARIES


def value_of(source: Any, output: Any) -> Any:
    """The object that one of Dynamo's sources leads to in the traced frame."""
    return source.get_value({"G": output.global_scope, "L": output.local_scope}, {}, {})


def add_guard(source: Any, check: Any, **options: Any) -> None:
    install_guard(source.make_guard(_bound(check, **options) if options else check))


@functools.lru_cache(4096)
def _bound(check: Any, **options: Any) -> Any:
    """Dynamo drops a repeated guard only if its function is the same object."""
    return functools.partial(check, **options)


def add_python_guard(builder: Any, code: str, shown: str, **functions: Any) -> None:
    """Adds a guard that is written in Python, and runs after all others. Its code may call the `functions`."""
    check = eval(f"lambda L: {code}", {"G": builder.scope["G"], **_get_closure_vars(), **functions})
    builder.guard_manager.root.add_epilogue_lambda_guard(check, [shown], None)
