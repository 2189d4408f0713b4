"""A table by identity, whose entries go when their keys do."""

import functools
import weakref
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class WeakTable(Generic[_Value]):
    """A WeakKeyDictionary runs Python when a key dies, and a Ctrl-C that lands in that code is lost. This runs none."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], _Value]] = {}

    def get(self, key: object) -> _Value | None:
        found = self._entries.get(id(key))
        return found[1] if found and found[0]() is key else None

    def __setitem__(self, key: object, value: _Value) -> None:
        forget = functools.partial(self._entries.pop, id(key))
        self._entries[id(key)] = weakref.ref(key, forget), value
