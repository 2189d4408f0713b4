"""Groups, adds up and orders plain values. Keys keep the order in which they first came."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def grouped(values: Iterable[_Value], key: Callable[[_Value], _Key]) -> defaultdict[_Key, list[_Value]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return groups


def added_up(amounts: Iterable[tuple[_Key, Any]]) -> Counter[_Key]:
    totals = Counter[_Key]()
    for key, amount in amounts:
        totals[key] += amount
    return totals


def in_topological_order(needs: Mapping[_Key, Iterable[_Key]], rank: Callable[[_Key], Any]) -> Iterator[_Key]:
    """Each after all that it needs and, of those that are ready, the lowest rank first. No two ranks may be equal."""
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[tuple[Any, _Key]] = []
    while sorter.is_active():
        for each in sorter.get_ready():
            heappush(ready, (rank(each), each))
        _, first = heappop(ready)
        sorter.done(first)
        yield first
