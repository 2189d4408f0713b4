"""Which items of a step are expanded, and the rows that this leaves visible."""

from collections import defaultdict
from difflib import get_close_matches
from itertools import pairwise

from ortlab._step.step import Node, Step, TensorInfo

from .first_view import first_view
from .items import Item, is_within
from .rows import Row, flattened, rows_in
from .tree import build_tree

MOST_CARDS = 2000


class TooManyCards(Exception):
    def __init__(self, count: int) -> None:
        super().__init__(
            f"That would show {count:,} nodes, and the limit is {MOST_CARDS:,}. "
            "Collapse something first, or draw one module."
        )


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
        if was_empty or not self.nodes or self._count_cards() > MOST_CARDS:
            self.reset()

    def reset(self) -> None:
        self.opened: set[str] = set()
        self.notice = "" if self.nodes else " ".join(self.step.notes)
        if self.depth is None:
            self.opened = first_view(self.root, self.step.modules)
            return
        for _ in range(self.depth - 1):
            if not (closed := self._closed()):
                break
            try:
                self._change(self.opened | {item.handle.key for item in closed})
            except TooManyCards as error:
                self.notice = f"Not expanded to depth {self.depth}. {error}"
                break

    def rows(self) -> tuple[Row, ...]:
        return rows_in(self.root, self.module, self.opened)

    def visible(self) -> list[Row]:
        return flattened(self.rows())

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
            self._change(self.opened - {key} if key in self.opened else self.opened | {item.handle.key})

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
