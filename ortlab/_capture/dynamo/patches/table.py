"""Every patch of Dynamo, in the order in which they are applied. Of two on one target, the later runs first."""

import contextlib
import functools
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from torch._dynamo import exc

from ortlab._base.attributes import replaced
from ortlab._base.folders import OWN_FOLDER

from . import adjustments, breaks, definition_guards, savings, value_guards
from .patch import Patch
from .shared import PatchState, running_conversions

PATCHES = [
    each
    for topic in (breaks, definition_guards, value_guards, adjustments, savings)
    for each in vars(topic).values()
    if isinstance(each, Patch)
]


@contextlib.contextmanager
def patched(state: PatchState) -> Iterator[None]:
    """For one conversion, under Dynamo's lock."""
    with contextlib.ExitStack() as stack:
        running_conversions.append(state)
        stack.callback(running_conversions.pop)
        for owner, name, patch in in_this_release():
            stack.enter_context(replaced(owner, name, _around(getattr(owner, name), patch, state)))
        yield


@functools.cache
def in_this_release() -> list[tuple[object, str, Patch]]:
    """The owner and the name of each target, with its patch."""
    found = []
    for patch in PATCHES:
        for target in patch.targets:
            path, _, releases = target.partition(" ")
            if ".".join(torch.__version__.split(".")[:2]) in SpecifierSet(releases):
                owner, _, name = path.rpartition(".")
                found.append((pkgutil.resolve_name(f"torch._dynamo.{owner}"), name, patch))
    return found


def _around(plain: Callable[..., Any], patch: Patch, state: PatchState) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:  # unlike a partial, this binds as a method
        try:
            if patch.replaces:
                return patch.function(plain, *args, **kwargs)
            patch.function(*args, **kwargs)
            return plain(*args, **kwargs)
        except exc.TorchDynamoException:
            raise
        except Exception as error:
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            if innermost.f_code.co_filename.startswith(OWN_FOLDER) and not isinstance(error, RecursionError):
                state.faults.append(error)
            raise

    return call
