"""Which items of a step are expanded, and the rows that this leaves visible."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

from ..._model.step import Node, Step
from .items import Item, is_within
from .tree import build_tree

MOST_CARDS = 2000
FIRST_VIEW_ROWS = 17.5  # what a laptop's screen holds
FRAME_ROWS = 0.9  # the heading and margins of an expanded item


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

    def toggle(self, key: str) -> None:
        """Expand or collapse an item. A repeat opens as its first member, which stands for them all."""
        if item := self.item(key):
            self._change(self.opened - {key} if key in self.opened else self.opened | {_handle(item).key})

    def toggle_members(self, key: str) -> None:
        """List every member of a repeat, or fold them again."""
        if item := self.item(key):
            self._change((self.opened ^ {key}) - {item.children[0].key})

    def reveal(self, key: str) -> None:
        way = self._ways[key]
        needed = {outer.key for outer in way[:-1]}
        for outer, inner in pairwise(way[:-1]):
            if outer.kind == "repeat" and inner is outer.children[0]:
                needed.remove(outer.key)
        try:
            self._change(self.opened | needed)
        except TooManyCards:
            self._change(needed)

    def search(self, text: str) -> list[tuple[Item, ...]]:
        """The way to each module and operator whose path, class or name has this text."""
        text = text.strip().casefold()
        found = [way for way in self._ways.values() if text and len(way) > 1 and text in self._names(way[-1])]
        items = {way[-1] for way in found}
        return [way for way in found if items.isdisjoint(way[:-1])]

    def _names(self, item: Item) -> str:
        if item.kind == "module":
            return f"{item.module}\n{self.step.modules.get(item.module, '')}".casefold()
        nodes = item.nodes if item.kind == "operator" else ()
        return "\n".join(
            f"{node.op} {'PythonOpGrad' * bool(node.python_op)} {'PyTorch' * (node.runs_in == 'torch')}"
            f" {'recomputed' * node.recomputed}"
            for node in nodes
        ).casefold()

    def _load(self, step: Step) -> None:
        self.step = step
        self.nodes = tuple(node for node in step.nodes if is_within(node.module, self.module))
        self.root = build_tree(self.nodes, step.modules, self.module)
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
        tried: set[Item] = set()
        while candidates := [item for item in self._closed() if item not in tried and _has_structure(_handle(item))]:
            item = max(candidates, key=lambda item: (_has_python_op(item), len(item.nodes)))
            tried.add(item)
            self.opened.add(_handle(item).key)
            if sum(map(_height, self.visible())) > FIRST_VIEW_ROWS:
                self.opened.remove(_handle(item).key)


def _handle(item: Item) -> Item:
    """The item that opens on a click."""
    return item.children[0] if item.kind == "repeat" and item.children[0].children else item


def _height(row: Row) -> float:
    return FRAME_ROWS if row.rows else 1.5 if row.item.kind == "operator" and _has_python_op(row.item) else 1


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
