"""Chooses what is expanded at first, so that the picture says much and still fits a laptop's screen."""

from collections.abc import Mapping, Sequence

from .items import Item
from .rows import Row, flattened, rows_in

TOO_FEW_ROWS, ENOUGH_ROWS, MOST_ROWS = 4, 12, 17.5


def first_view(root: Item, classes: Mapping[str, str]) -> set[str]:
    """Opens the way to a PythonOp first, then the largest modules. Operators are left for a click."""
    opened: set[str] = set()
    tried: set[Item] = set()
    while True:
        rows = flattened(rows_in(root, "", opened))
        closed = [item for item in _worth_opening(rows, classes) if item not in tried]
        largest = max(closed, key=lambda item: (_has_python_op(item), len(item.nodes)), default=None)
        if largest is None or (_height(rows) >= ENOUGH_ROWS and not _has_python_op(largest)):
            return opened
        # Modules of one class, like the stages of a CNN, read best when all or none are open.
        peers = [item for item in closed if item is largest or _are_peers(item, largest, classes)]
        tried.update(peers)
        wider = opened | {item.handle.key for item in peers}
        # Better to pan a little than to open on almost nothing.
        limit = 3 * MOST_ROWS if _height(rows) < TOO_FEW_ROWS else MOST_ROWS
        if _height(flattened(rows_in(root, "", wider))) <= limit:
            opened = wider


def _worth_opening(rows: Sequence[Row], classes: Mapping[str, str]) -> list[Item]:
    """Items with more than operators inside, of a class that is not open elsewhere."""
    seen = {_class_of(row.item, classes) for row in rows if row.rows} - {None, "Sequential"}
    closed = (row.item for row in rows if row.item.children and not row.rows)
    return [
        item
        for item in closed
        if _class_of(item.handle, classes) not in seen
        and (_has_python_op(item) or any(child.kind != "operator" for child in item.handle.children))
    ]


def _class_of(item: Item, classes: Mapping[str, str]) -> str | None:
    return classes.get(item.module) if item.kind == "module" else None


def _are_peers(first: Item, second: Item, classes: Mapping[str, str]) -> bool:
    are_siblings = first.module.rpartition(".")[0] == second.module.rpartition(".")[0]
    return are_siblings and first.kind == "module" and _class_of(first, classes) == _class_of(second, classes)


def _has_python_op(item: Item) -> bool:
    return any(node.runs_in == "pythonop" for node in item.forward)


def _height(rows: Sequence[Row]) -> float:
    """In collapsed modules."""
    total = 0.0
    for row in rows:
        if row.item.children:
            total += 0.8 if row.rows else 1
        else:
            total += 1.5 if _has_python_op(row.item) else 0.9 * max(1, len(row.item.backward))
    return total
