"""Places the visible rows: forward runs down the left column, backward up the right one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ortlab._step.step import Node, Phase

from .outline import Outline
from .rows import Row

MARGIN = 80  # holds frames and the wires that skip rows
GUTTER = 120  # holds the stash
CARD_WIDTH, LONE_CARD_WIDTH = 326, 440
CARD_HEIGHT, NODE_HEIGHT, PYTHON_OP_HEIGHT = 26, 22, 42
GAP, FRAME_HEAD, FRAME_FOOT, TOP = 9, 22, 5, 34


@dataclass(frozen=True, slots=True, eq=False)
class Card:
    row: Row
    phase: Phase
    nodes: tuple[Node, ...]
    x: float
    y: float
    width: float
    height: float

    @property
    def middle(self) -> float:
        return self.y + self.height / 2


@dataclass(frozen=True, slots=True)
class Band:
    """The vertical extent of a row."""

    row: Row
    level: int
    top: float
    bottom: float


@dataclass(frozen=True, slots=True)
class Wire:
    source: Card
    target: Card
    lane: float | None  # the x at which it passes other cards; None between neighbours

    @property
    def recomputed(self) -> bool:
        return all(node.recomputed for node in self.source.nodes)


@dataclass(slots=True)
class Layout:
    two_sided: bool
    height: float = TOP
    cards: list[Card] = field(default_factory=list)
    bands: list[Band] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)

    @property
    def card_width(self) -> float:
        return CARD_WIDTH if self.two_sided else LONE_CARD_WIDTH

    @property
    def width(self) -> float:
        return 2 * MARGIN + (2 * CARD_WIDTH + GUTTER if self.two_sided else LONE_CARD_WIDTH)

    def left(self, phase: Phase) -> float:
        return MARGIN if phase == "forward" else MARGIN + CARD_WIDTH + GUTTER


def lay_out(outline: Outline) -> Layout:
    layout = Layout(two_sided=bool(outline.root.backward))
    for row in outline.rows():
        _place(layout, row, 0)
    links = _links(outline, layout)
    for phase in "forward", "backward":
        layout.wires += _route([card for card in layout.cards if card.phase == phase], links)
    return layout


def _place(layout: Layout, row: Row, level: int) -> None:
    top = layout.height
    if row.rows:
        layout.height += FRAME_HEAD
        for inner in row.rows:
            _place(layout, inner, level + 1)
        layout.bands.append(Band(row, level, top + 6, layout.height - 2))
        layout.height += FRAME_FOOT
        return
    item = row.item
    if item.children:
        each, backward = CARD_HEIGHT, [item.backward] * bool(item.backward)
    else:
        each = PYTHON_OP_HEIGHT if item.nodes[0].python_op else NODE_HEIGHT
        backward = [(node,) for node in reversed(item.backward)]
    height = max(len(backward), 1) * (each + GAP) - GAP
    if item.forward:
        y = top + (height - each) / 2
        layout.cards.append(Card(row, "forward", item.forward, layout.left("forward"), y, layout.card_width, each))
    for index, nodes in enumerate(backward):
        y = top + index * (each + GAP)
        layout.cards.append(Card(row, "backward", nodes, layout.left("backward"), y, layout.card_width, each))
    layout.bands.append(Band(row, level, top, top + height))
    layout.height += height + GAP


def _links(outline: Outline, layout: Layout) -> dict[Card, set[Card]]:
    """The cards that each card feeds."""
    edges = {(source, node.id) for node in outline.nodes for source in node.inputs}
    for band in sorted(layout.bands, key=lambda band: band.level):
        if band.row.repeat and band.row.repeat is not band.row.item:
            edges = _onto_first_member(edges, [member.nodes for member in band.row.repeat.children])
    card_of = {node.id: card for card in layout.cards for node in card.nodes}
    recomputed = {node.id for node in outline.nodes if node.recomputed}
    links = defaultdict(set)
    for source_id, target_id in edges:
        source, target = card_of.get(source_id), card_of.get(target_id)
        if source is None or target is None or source is target or source.phase != target.phase:
            continue
        # Between collapsed modules, rebuilt values would double every wire the other way.
        if source_id not in recomputed or not (source.row.item.children or target.row.item.children):
            links[source].add(target)
    return links


def _onto_first_member(edges: set[tuple[str, str]], members: Sequence[Sequence[Node]]) -> set[tuple[str, str]]:
    """One member is drawn for a whole repeat, so it takes over the others' wires to the outside."""
    twin, turn = {}, {}
    for index, nodes in enumerate(members):
        for node, first in zip(nodes, members[0], strict=True):
            twin[node.id], turn[node.id] = first.id, index
    return {
        (twin.get(source, source), twin.get(target, target))
        for source, target in edges
        if source not in turn or target not in turn or turn[source] == turn[target]
    }


def _route(column: Sequence[Card], links: dict[Card, set[Card]]) -> list[Wire]:
    """Wires from one card share a lane, and short ones take the inner lanes."""
    position = {card: index for index, card in enumerate(column)}
    wires, detours = [], []
    for source in column:
        following = position[source] + (1 if source.phase == "forward" else -1)
        targets = sorted(links.get(source, ()), key=position.__getitem__)
        wires += [Wire(source, target, None) for target in targets if position[target] == following]
        if far := [target for target in targets if position[target] != following]:
            # Each card has two slots, so that a wire can leave it in the lane by which another arrived.
            leaves_below = source.phase == "forward"
            slots = [2 * position[source] + leaves_below, *(2 * position[card] + (not leaves_below) for card in far)]
            detours.append(((2 << max(slots)) - (1 << min(slots)), source, far))
    taken: list[int] = []
    routed = []
    for span, source, far in sorted(detours, key=lambda detour: detour[0].bit_count()):
        lane = next((index for index, slots_taken in enumerate(taken) if not slots_taken & span), len(taken))
        if lane == len(taken):
            taken.append(0)
        taken[lane] |= span
        routed.append((lane, source, far))
    for lane, source, far in routed:
        offset = 14 + lane * min(7, 34 / len(taken))
        x = source.x - offset if source.phase == "forward" else source.x + source.width + offset
        wires += [Wire(source, target, x) for target in far]
    return wires
