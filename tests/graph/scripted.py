"""The drawing scripts, run without a browser."""

from ortlab._tools.views.graph.rendering import evaluate
from ortlab._tools.views.graph.scene import scene_of


class Outline:
    """Python's hold on outline.js. What is expanded carries over from one expression to the next."""

    def __init__(self, step, color="engine", **options):
        self.scene, self.view = scene_of(step, **options), {"color": color}

    def __call__(self, expression, **values):
        result, self.view = evaluate(f"[({expression}) ?? null, outline.view]", self.scene, self.view, **values)
        return result

    @property
    def names(self):
        return self("outline.visible().map((row) => nameOf(row.item, row.within))")

    def key_of(self, name):
        return self("outline.visible().map((row) => row.item.key)")[self.names.index(name)]

    def layout(self, room=932):
        """Its height, its cards by id, and its wires as pairs of cards."""
        plain = """({ height, cards, wires }) => [
            height,
            Object.fromEntries(cards.map(({ row: { item: { key, module } }, nodes, ...card }) => [
                card.id, { ...card, key, module }
            ])),
            wires.map(({ source, target }) => [source.id, target.id]),
        ]"""
        height, cards, wires = self(f"({plain})(new Layout(outline, room))", room=room)
        return height, cards, [(cards[source], cards[target]) for source, target in wires]

    def details(self, node):
        return self("(outline.selected = id, String(detailsOf(outline)))", id=f"node:{node.id}").replace("<wbr>", "")
