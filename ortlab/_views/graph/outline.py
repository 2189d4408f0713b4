"""Which items of a step are expanded, and the rows that this leaves visible."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

from ..._model.step import Node, Step, TensorInfo
from .items import Item, is_within
from .tree import build_tree

MOST_CARDS = 2000
FIRST_VIEW_ROWS = 17.5  # what a laptop's screen holds
FEWEST_ROWS, ENOUGH_ROWS = 5, 12
FRAME_ROWS = 0.8  # the heading and margins of an expanded item


class TooManyCards(Exception):
    def __init__(self, count: int) -> None:
        super().__init__(
            f"That would show {count:,} nodes, and the limit is {MOST_CARDS:,}. "
            "Collapse something first, or draw one module."
        )


@dataclass(frozen=True, slots=True)
class Row:
    """A collapsed item, or a frame around the rows of an expanded one."""

    item: Item
    within: str  # the module of the enclosing frame, which names leave out
    rows: tuple["Row", ...] = ()
    repeat: Item | None = None  # on a frame: the repeat that it stands for

    def walk(self) -> Iterator["Row"]:
        yield self
        for row in self.rows:
            yield from row.walk()


class Outline:
    """A step's tree with what is expanded in it. It never holds more than MOST_CARDS visible nodes."""

    def __init__(self, step: Step, *, depth: int | None = None, module: str | None = None) -> None:
        if depth is not None and (isinstance(depth, bool) or not isinstance(depth, int) or depth < 1):
            raise ValueError(f"depth must be a whole number from 1 up, not {depth!r}")
        self.module, self.depth = _checked_module(step, module), depth
        self._load(step)
        self.reset()

    def show(self, step: Step) -> None:
        """Take another step of the same model, and keep what is expanded."""
        was_empty = not self.nodes
        self._load(step)
        if was_empty or self._count_cards() > MOST_CARDS:
            self.reset()

    def reset(self) -> None:
        self.opened: set[str] = set()
        self.notice = ""
        if self.depth is None:
            self._open_what_fits()
            return
        for _ in range(self.depth - 1):
            if not (closed := self._closed()):
                break
            try:
                self._change(self.opened | {_handle(item).key for item in closed})
            except TooManyCards as error:
                self.notice = f"Not expanded to depth {self.depth}. {error}"
                break

    def rows(self) -> tuple[Row, ...]:
        return self._rows_in(self.root, self.module)

    def visible(self) -> list[Row]:
        return [row for top in self.rows() for row in top.walk()]

    def item(self, key: str) -> Item | None:
        return self._ways[key][-1] if key in self._ways else None

    def find_node(self, node_id: str) -> tuple[Item | None, Node | None]:
        """A node, after the operator item that holds it."""
        operators = (way[-1] for way in self._ways.values() if way[-1].kind == "operator")
        return next(((item, node) for item in operators for node in item.nodes if node.id == node_id), (None, None))

    def output(self, item: Item) -> tuple[TensorInfo, ...]:
        """What an item hands on in forward; its last node may only update a buffer."""
        inside = {node.id for node in item.forward}
        leaving = [node for node in item.forward if not self._readers[node.id] <= inside] or item.forward
        return leaving[-1].shapes[:1] if leaving else ()

    def toggle(self, key: str) -> None:
        """Expand or collapse an item. A repeat opens as its first member, which stands for them all."""
        if item := self.item(key):
            self._change(self.opened - {key} if key in self.opened else self.opened | {_handle(item).key})

    def toggle_members(self, key: str) -> None:
        """List every member of a repeat, or fold them again."""
        if item := self.item(key):
            self._change((self.opened ^ {key}) - {item.children[0].key})

    def reveal(self, item: Item) -> None:
        """Expand what hides an item; if that is too much, collapse all else."""
        way = self.way_to(item)
        needed = {outer.key for outer in way[:-1]}
        for outer, inner in pairwise(way[:-1]):
            if outer.kind == "repeat" and inner is outer.children[0]:
                needed.remove(outer.key)
        try:
            self._change(self.opened | needed)
        except TooManyCards:
            self._change(needed)

    def way_to(self, item: Item) -> tuple[Item, ...]:
        """The items from the root down to this one."""
        return self._ways[item.key]

    def _load(self, step: Step) -> None:
        self.step = step
        self.nodes = tuple(node for node in step.nodes if is_within(node.module, self.module))
        self.root = build_tree(self.nodes, step.modules, self.module)
        self._readers: dict[str, set[str]] = defaultdict(set)
        for node in step.nodes:
            for source in node.inputs:
                self._readers[source].add(node.id)
        self._ways = {way[-1].key: way for way in self.root.walk()}

    def _rows_in(self, frame: Item, within: str) -> tuple[Row, ...]:
        return tuple(self._row(child, within) for child in frame.children)

    def _row(self, item: Item, within: str) -> Row:
        if item.kind == "module" and [child.kind for child in item.children] == ["repeat"]:
            item = item.children[0]
        if item.kind == "repeat" and item.key in self.opened:
            return Row(item, within, self._rows_in(item, within), item)
        shown = _handle(item)
        if shown.key not in self.opened or not shown.children:
            return Row(item, within)
        inner = shown.module if shown.kind == "module" else within
        return Row(shown, within, self._rows_in(shown, inner), item if item.kind == "repeat" else None)

    def _closed(self) -> list[Item]:
        return [row.item for row in self.visible() if not row.rows and row.item.children]

    def _count_cards(self) -> int:
        leaves = (row.item for row in self.visible() if not row.rows)
        return sum(bool(item.forward) + bool(item.backward) if item.children else len(item.nodes) for item in leaves)

    def _change(self, opened: set[str]) -> None:
        before, self.opened = self.opened, opened
        if (count := self._count_cards()) > MOST_CARDS:
            self.opened = before
            raise TooManyCards(count)

    def _open_what_fits(self) -> None:
        """The way to a PythonOp first, then the largest modules. Operators are left for a click."""
        height = sum(map(_height, self.visible()))
        while closed := [item for item in self._closed() if _has_structure(_handle(item))]:
            largest = max(closed, key=lambda item: (_has_python_op(item), len(item.nodes)))
            if height >= ENOUGH_ROWS and not _has_python_op(largest):
                return
            peers = {_handle(item).key for item in closed if item is largest or self._are_peers(item, largest)}
            self.opened |= peers
            # Better to pan a little than to open on almost nothing.
            limit = FIRST_VIEW_ROWS if height >= FEWEST_ROWS else 3 * FIRST_VIEW_ROWS
            if (height := sum(map(_height, self.visible()))) > limit:
                self.opened -= peers
                return

    def _are_peers(self, first: Item, second: Item) -> bool:
        """Like the stages of a CNN, which read best when all or none are open."""
        if first.kind != "module" or second.kind != "module":
            return False
        same_class = self.step.modules.get(first.module) == self.step.modules.get(second.module)
        return same_class and self.way_to(first)[-2] is self.way_to(second)[-2]


def _handle(item: Item) -> Item:
    """The item that opens on a click."""
    return item.children[0] if item.kind == "repeat" and item.children[0].children else item


def _height(row: Row) -> float:
    if row.item.kind == "operator":
        return 1.5 if _has_python_op(row.item) else 0.9 * max(1, len(row.item.backward))
    return FRAME_ROWS if row.rows else 1


def _has_python_op(item: Item) -> bool:
    return any(node.runs_in == "pythonop" for node in item.forward)


def _has_structure(item: Item) -> bool:
    return _has_python_op(item) or any(child.kind != "operator" for child in item.children)


def _checked_module(step: Step, module: str | None) -> str:
    if module is None or module == "":
        return ""
    if not isinstance(module, str):
        raise TypeError(f"module must be a path from named_modules(), not a {type(module).__name__}")
    if any(is_within(node.module, module) for node in step.nodes):
        return module
    if module in step.modules:
        raise ValueError(f"the module {module!r} ran no operator in this step")
    nearest = [path for path in step.modules if path.endswith(f".{module}")] or get_close_matches(module, step.modules)
    hint = f"; did you mean {' or '.join(map(repr, nearest[:3]))}?" if nearest else ""
    raise ValueError(f"{step.model} has no module {module!r}{hint}")
