"""One guard on all that classes and torch define. Dynamo assumes that this never changes, and in a notebook it does."""

import abc
import contextlib
import gc
import re
import weakref
from types import ModuleType
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version

REDEFINED = " was redefined"

_IMMUTABLE_TYPE = 1 << 8  # a flag of CPython's
_ABSENT = object()


class ClassMembers:
    """The members of the classes that one trace has met, as they were then.

    It covers every function and descriptor, and the other members whose names the traced code uses. torch's own
    functions count too, since those that enter the graph whole may call each other.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.inputs: list[str] = []  # the expressions that lead to the graph's inputs
        self._owners: dict[int, type | ModuleType] = {id(each): each for each in (torch, torch.nn.functional)}
        self._namespaces: list[dict[str, Any]] = []
        self._members: list[dict[str, Any]] = []
        self._versions: list[object] = []
        self._unrelated: set[tuple[type, Any]] = set()  # each class with what it was found not to be a subclass of
        self._reason = [""]  # Dynamo reads this list after the guard has failed
        self.meet(torch.nn.Parameter)

    def meet(self, kind: type) -> None:
        if id(kind) not in self._owners:
            self._owners.update((id(each), each) for each in kind.__mro__ if not each.__flags__ & _IMMUTABLE_TYPE)
            if type(kind) is not type:
                self.meet(type(kind))

    def note_check(self, kind: type, bases: Any) -> None:
        """`bases` is the second argument of `isinstance` or `issubclass`."""
        with contextlib.suppress(TypeError):  # a protocol with data members judges only instances
            if type(bases) is not type and not issubclass(kind, bases):
                self._unrelated.add((kind, bases))

    def guard(self, root: Any, output: Any) -> None:
        """Adds the guard to a finished trace. It holds only while this object lives."""
        self.names.update(*(code.co_names for code in output.traced_code))
        # An input of the graph is read anew in each call.
        self.names -= {re.findall(r"\w+", each)[-1] for each in self.inputs}
        self._namespaces = list(map(_namespace, self._owners.values()))
        self._members = list(map(self._relevant, self._namespaces))
        self._versions = self._current_versions()
        # Dynamo's cache is out of the garbage collector's sight, and a class may lead to the wrapper.
        holds = weakref.WeakMethod(self._holds)
        root.add_epilogue_lambda_guard(lambda _: (check := holds()) is not None and check(), self._reason, None)

    def _current_versions(self) -> list[object]:
        return [abc.get_cache_token(), *map(dict_version, self._namespaces)]

    def _holds(self) -> bool:
        versions = self._current_versions()
        if versions == self._versions:
            return True
        for owner, namespace, before in zip(self._owners.values(), self._namespaces, self._members, strict=True):
            now = self._relevant(namespace)
            for name in before.keys() | now.keys():
                if before.get(name, _ABSENT) is not now.get(name, _ABSENT):
                    self._reason[0] = f"{owner.__name__}.{name}{REDEFINED}"
                    return False
        for kind, bases in self._unrelated:
            if issubclass(kind, bases):
                self._reason[0] = f"the ancestry of {kind.__name__}{REDEFINED}"
                return False
        self._versions = versions
        return True

    def _relevant(self, namespace: dict[str, Any]) -> dict[str, Any]:
        return {
            name: member
            for name, member in namespace.copy().items()
            if name in self.names or callable(member) or hasattr(type(member), "__get__")
        }


def _namespace(owner: type | ModuleType) -> dict[str, Any]:
    """A class shows only a proxy of its dict, and a proxy has no version."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)
