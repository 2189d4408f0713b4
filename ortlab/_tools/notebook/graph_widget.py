"""The interactive graph. The kernel keeps what is expanded and draws; the page pans, zooms and sends clicks."""

from collections.abc import Callable
from pathlib import Path
from threading import RLock
from typing import Any

import anywidget
import traitlets

from ortlab._base.errors import OrtlabError
from ortlab._step.step import Node, Region, Stage, Step
from ortlab._tools.views.graph.captions import heading, summary
from ortlab._tools.views.graph.cards import Color
from ortlab._tools.views.graph.details import item_details, node_details, step_details
from ortlab._tools.views.graph.items import Item
from ortlab._tools.views.graph.outline import Outline, TooManyCards
from ortlab._tools.views.graph.regions import checked_stage, find_region, largest_region, regions_of
from ortlab._tools.views.graph.search import search
from ortlab._tools.views.graph.style import palette, stylesheet
from ortlab._tools.views.graph.svg import Picture

from .graph_netron import MOST_NODES, netron_files

_STATIC = Path(__file__).with_name("static")


def _static(*names: str) -> str:
    return "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in names)


def _themes() -> str:
    rules = []
    for theme in "light", "dark":
        variables = "".join(f"--og-{name}:{value};" for name, value in palette(theme).items())
        rules.append(f".og-{theme}{{color-scheme:{theme};{variables}}}{stylesheet(theme)}")
    return "".join(rules)


class GraphWidget(anywidget.AnyWidget):
    _esm = _static("viewport.js", "netron.js", "graph.js")  # anywidget takes one module
    _css = _themes() + _static("graph.css")

    picture = traitlets.Dict().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    found = traitlets.Dict().tag(sync=True)
    settings = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        step: Step | Outline,
        *,
        height: int | None = None,
        color: Color = "engine",
        timed: Callable[[], Step] | None = None,
        netron: tuple[Region, Stage] | None = None,
    ) -> None:
        first_netron = {"region": netron[0].id, "stage": netron[1]} if netron else None
        super().__init__(settings={"height": height, "canTime": timed is not None, "netron": first_netron})
        self._outline = step if isinstance(step, Outline) else Outline(step)
        self.color, self._timed = color, timed
        self._selected = self._query = ""
        self._match = -1
        self._asked_at = 0.0  # by the page's clock, so that it can tell a late answer
        self._lock = RLock()  # `show` may come from a worker thread
        self._draw()
        self.on_msg(self._receive)

    @property
    def step(self) -> Step:
        return self._outline.step

    def show(self, step: Step) -> None:
        """Swap in another step of the same model; expansion, pan and zoom stay."""
        with self._lock:
            self._outline.show(step)
            if self.color == "time":
                self.color = "engine"  # until it is timed, so that a failure leaves a true picture
                self._attempt(lambda: self._recolor("time"))
            self._draw()

    def _receive(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        actions: dict[str, Callable[..., None]] = {
            "toggle": self._toggle,
            "members": self._toggle_members,
            "select": self._select,
            "reset": self._reset,
            "color": self._recolor,
            "search": self._search,
            "netron": self._open_netron,
            "netronSelect": self._select_onnx_node,
        }
        with self._lock, self.hold_sync():
            self._asked_at = message["time"]
            self._attempt(lambda: actions[message["action"]](*message["arguments"]))
        self.send({"type": "done"})

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:  # raised in a widget's handler, it would reach only the log
            is_expected = isinstance(error, TooManyCards | OrtlabError | ValueError)
            self.send({"type": "notice", "text": str(error) if is_expected else f"{type(error).__name__}: {error}"})

    def _draw(self) -> None:
        outline, picture = self._outline, Picture(self._outline, self.color)
        with self.hold_sync():
            self.picture = {
                "svg": picture.body(),
                "legend": picture.legend(),
                "width": picture.width,
                "height": picture.height,
                "title": heading(outline),
                "summary": summary(outline),
                "notice": outline.notice,
                "color": self.color,
                "hasBackward": bool(outline.root.backward),
                "hasRegions": any(node.region for node in outline.nodes),
            }
            self._select(self._selected)
            self._publish_matches()

    def _toggle(self, key: str) -> None:
        self._outline.toggle(key)
        self._outline.notice = ""
        self._selected = self._card_for(key)
        self._draw()

    def _toggle_members(self, key: str) -> None:
        self._outline.toggle_members(key)
        self._selected = self._card_for(key)
        self._draw()

    def _reset(self) -> None:
        self._outline.reset()
        self._selected = ""
        self._draw()

    def _recolor(self, color: Color) -> None:
        if color == "time" and self._timed and all(node.seconds is None for node in self.step.nodes):
            timed = self._timed()
            if _fingerprint(timed) != _fingerprint(self.step):
                raise OrtlabError("The model's last step is no longer this one. Draw it again to see times.")
            self._outline.show(timed)
        self.color = color
        self._draw()

    def _card_for(self, key: str) -> str:
        """The id of what is drawn for an item, which may be the frame of its first member or its repeat's card."""
        for row in self._outline.visible():
            first_member = row.item.children[0].key if row.item.kind == "repeat" else None
            if key in (row.item.key, row.repeat and row.repeat.key, None if row.rows else first_member):
                side = "frame" if row.rows else "forward" if row.item.forward else "backward"
                return f"{side}:{row.item.key}" if row.item.children else row.item.key
        return ""

    def _resolve(self, card: str) -> tuple[Item | None, Node | None]:
        kind, _, name = card.partition(":")
        return self._outline.find_node(name) if kind == "node" else (self._outline.item(name), None)

    def _select(self, card: str) -> None:
        item, node = self._resolve(card)
        self._selected = card if item else ""
        if item is None:
            details = step_details(self._outline)
        else:
            details = node_details(self._outline, item, node) if node else item_details(self._outline, item)
        self.selection = {"id": self._selected, "details": details, "askedAt": self._asked_at}

    def _search(self, query: str, move: int) -> None:
        """Mark the matches of a query, or with `move` go to the next or the previous one."""
        if query != self._query:
            self._query, self._match = query, -1
        if move and (matches := search(self._outline, query)):
            self._match = (max(self._match, 0) if move < 0 else self._match) + move
            self._match %= len(matches)
            self._go_to(*matches[self._match])
        else:
            self._publish_matches()

    def _go_to(self, item: Item, node: Node | None) -> None:
        self._outline.reveal(item)
        self._selected = f"node:{node.id}" if node else self._card_for(item.key)
        self._draw()

    def _publish_matches(self) -> None:
        matches = search(self._outline, self._query)
        self.found = {
            "count": len(matches),
            "index": self._match,
            "matches": [match.item.key for match in matches],
            "holders": sorted({item.key for match in matches for item in self._outline.way_to(match.item)}),
        }

    def _open_netron(self, name: str | None, stage: Stage | None) -> None:
        item, node = self._resolve(self._selected)
        step, nodes = self.step, self._outline.nodes
        chosen = largest_region(step, [node] if node else item.nodes) if item and name is None else None
        region = chosen or find_region(step, nodes, name)
        stage = checked_stage(region, stage if stage in region.stages else None)
        if (count := sum(other.region == region.id for other in step.nodes)) > MOST_NODES:
            raise ValueError(
                f"This region has {count:,} nodes, and Netron gets at most {MOST_NODES:,}. Save it as .onnx."
            )
        model = region.onnx(stage)
        message = {
            "type": "netron",
            "region": region.id,
            "regions": [[key, other.module or step.model] for key, other in regions_of(step, nodes).items()],
            "stage": stage,
            "stages": region.stages,
            "node": node.onnx_name if node and node.region == region.id else "",
        }
        self.send(message, [netron_files(model), model])

    def _select_onnx_node(self, region: str, name: str) -> None:
        for node in self._outline.nodes:
            if (node.region, node.onnx_name) == (region, name) and (item := self._outline.find_node(node.id)[0]):
                self._go_to(item, node)


def _fingerprint(step: Step) -> list[tuple[object, ...]]:
    return [(node.id, node.op, node.shapes) for node in step.nodes]
