"""Shortens a module's list of children: equal neighbours become a repeat, and runs of operators a group."""

from collections.abc import Sequence
from itertools import groupby

from .items import Item

LONGEST_PERIOD = 24
MOST_CHILDREN = 100


def fold(children: Sequence[Item], key: str, module: str) -> list[Item]:
    items = _group_operators(_fold_repeats(children, module), key, module)
    while len(items) > MOST_CHILDREN:  # so that every item can be opened, however flat the model
        pages = (items[start : start + MOST_CHILDREN // 2] for start in range(0, len(items), MOST_CHILDREN // 2))
        items = [Item.around(f"page:{page[0].key}", "group", module, page) for page in pages]
    return items


def _fold_repeats(items: Sequence[Item], module: str) -> list[Item]:
    signatures = [item.signature for item in items]
    folded: list[Item] = []
    start = 0
    while start < len(items):
        period, count = _best_repeat(items, signatures, start)
        end = start + period * count
        members = [_member(items[first : first + period], module) for first in range(start, end, period)]
        folded.append(members[0] if count == 1 else Item.around(f"repeat:{members[0].key}", "repeat", module, members))
        start = end
    return folded


def _best_repeat(items: Sequence[Item], signatures: list[int], start: int) -> tuple[int, int]:
    """The period and count of the repeat from `start` that covers most; (1, 1) if there is none."""
    best = 1, 1
    for period in range(1, min(LONGEST_PERIOD, (len(items) - start) // 2) + 1):
        pattern, count = signatures[start : start + period], 1
        while signatures[start + period * count : start + period * (count + 1)] == pattern:
            count += 1
        is_block = period == 1 and items[start].kind == "module"
        if count >= (2 if is_block else 4) and period * count > best[0] * best[1]:
            best = period, count
    return best


def _member(items: Sequence[Item], module: str) -> Item:
    key = f"turn:{items[0].key}"
    return items[0] if len(items) == 1 else Item.around(key, "group", module, _group_operators(items, key, module))


def _group_operators(items: Sequence[Item], key: str, module: str) -> list[Item]:
    """Keeps loose operators from drowning the modules, PythonOps, detaches and optimizers among them."""
    if all(item.kind == "operator" for item in items):
        return list(items)
    grouped: list[Item] = []
    for is_plain, run in groupby(items, _is_plain_operator):
        members = list(run)
        if is_plain and (len(members) > 1 or len(members[0].backward) > 1):
            run_key = f"run:{len(grouped)}:{key}"
            members = [Item.around(run_key, "group", module, fold(members, run_key, module))]
        grouped += members
    return grouped


def _is_plain_operator(item: Item) -> bool:
    node = item.nodes[0]
    return item.kind == "operator" and node.runs_in != "pythonop" and node.gradient != "stops" and not node.is_update
