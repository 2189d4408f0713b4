"""The rows that a tree shows when some of its items are expanded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .items import Item


@dataclass(frozen=True, slots=True)
class Row:
    """A collapsed item, or a frame around the rows of an expanded one."""

    item: Item
    within: str  # the module of the enclosing frame, which names leave out
    rows: tuple["Row", ...] = ()
    repeat: Item | None = None  # on a frame: the repeat that it stands for


def rows_in(frame: Item, within: str, opened: Collection[str]) -> tuple[Row, ...]:
    return tuple(_row(child.stand_in, within, opened) for child in frame.children)


def flattened(rows: Sequence[Row]) -> list[Row]:
    return [each for row in rows for each in (row, *flattened(row.rows))]


def _row(item: Item, within: str, opened: Collection[str]) -> Row:
    if item.kind == "repeat" and item.key in opened:
        return Row(item, within, rows_in(item, within, opened), item)
    shown = item.handle
    if shown.key not in opened or not shown.children:
        return Row(item, within)
    inner = shown.module if shown.kind == "module" else within
    return Row(shown, within, rows_in(shown, inner, opened), item if item.kind == "repeat" else None)
