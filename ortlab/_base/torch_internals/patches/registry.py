"""The list of patches, and what they share during one conversion."""

import contextlib
import functools
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar
from unittest import mock

from torch._dynamo import exc

from ortlab._base.folders import OWN_FOLDER
from ortlab._base.torch_internals.older_torch.names import OLDER_TARGETS

CallSite = tuple[str, int, str, str]  # the caller's file and line, the callee's file and name
_Replacement = TypeVar("_Replacement", bound=Callable[..., Any])

OWN_BREAK = "ortlab stops at "
_patches: list[tuple[str, Callable[..., Any]]] = []
_states: list["PatchState"] = []


class Preset(NamedTuple):
    """An attribute that the traced call sets from None. The guards expect the value that it is given."""

    owner: Any  # Dynamo's source of the object
    name: str
    value: Any


@contextlib.contextmanager
def presetting(presets: list[Preset], frame_globals: dict[str, Any], frame_locals: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for owner, name, value in presets:
            attributes = vars(owner.get_value({"G": frame_globals, "L": frame_locals}, {}, {}))
            if attributes.get(name, ...) is None:
                stack.callback(attributes.__setitem__, name, None)
                attributes[name] = value
        yield


@dataclass(slots=True)
class PatchState:
    """What the patches know of the conversion that is under way."""

    on_break: Callable[[Any], None]  # is given Dynamo's reason for each graph break
    would_break: Callable[[CallSite], bool]  # picks the calls that are not traced into
    faults: list[Exception] = field(default_factory=list)  # errors of our own, which Dynamo may swallow or wrap
    presets: list[Preset] = field(default_factory=list)


def patch_state() -> PatchState:
    return _states[-1]


def patch(*targets: str) -> Callable[[_Replacement], _Replacement]:
    """The function runs in place of each target, a name below `torch._dynamo`, and is given the original first."""

    def register(replacement: _Replacement) -> _Replacement:
        present = (OLDER_TARGETS.get(target, target) for target in targets)
        _patches.extend((target, replacement) for target in present if target)
        return replacement

    return register


def patch_if_present(*targets: str) -> Callable[[_Replacement], _Replacement]:
    """For a patch that only saves time, or that only some versions of torch need."""
    return patch(*(target for target in targets if hasattr(*_owner_and_name(target))))


def break_at(what: str) -> NoReturn:
    """Ends the graph here. `what` completes "tracing stops at ..."."""
    raise exc.Unsupported(OWN_BREAK + what, what)


def translators(innermost: Any) -> Iterator[Any]:
    """One for each Python frame that is being traced, innermost first."""
    while innermost is not None:
        yield innermost
        innermost = getattr(innermost, "parent", None)


def check_targets() -> None:
    """Raises if this version of torch has moved one."""
    for target, _ in _patches:
        getattr(*_owner_and_name(target))


@contextlib.contextmanager
def patched(shared: PatchState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _states.append(shared)
        stack.callback(_states.pop)
        for target, replacement in _patches:
            owner, name = _owner_and_name(target)
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), replacement, shared)))
        yield


def _owner_and_name(target: str) -> tuple[object, str]:
    path, _, name = target.rpartition(".")
    return _resolve(path), name


@functools.cache
def _resolve(path: str) -> object:
    return pkgutil.resolve_name(f"torch._dynamo.{path}")


def _around(plain: Callable[..., Any], replacement: Callable[..., Any], shared: PatchState) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:  # unlike a partial, this binds as a method
        try:
            return replacement(plain, *args, **kwargs)
        except exc.TorchDynamoException:
            raise
        except Exception as error:
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            if innermost.f_code.co_filename.startswith(OWN_FOLDER) and not isinstance(error, RecursionError):
                shared.faults.append(error)
            raise

    return call
