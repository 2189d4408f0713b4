"""The scripts that draw a scene: their source for a page, and their results without a browser."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import quickjs

from ortlab._base.errors import first_line
from ortlab._tools.views.document import aligned

from .fonts import helvetica_widths
from .scene import Scene
from .style import Theme, stylesheet

View = Mapping[str, Any]  # a colour and, once someone has clicked, what is expanded and selected

# They share one scope, and none touches a page. Constants must stand before those that use them.
_NAMES = (
    "lists", "units", "items", "values", "captions", "shapes", "rows", "heat", "outline", "search", "layout", "cards",
    "picture", "details", "text",
)  # fmt: skip


@functools.cache
def drawing_script() -> str:
    widths = {"plain": helvetica_widths("Helvetica"), "bold": helvetica_widths("Helvetica-Bold")}
    sources = ((Path(__file__).with_name("script") / f"{name}.js").read_text(encoding="utf-8") for name in _NAMES)
    return "\n".join([f"const EMS = {json.dumps(widths, separators=(',', ':'))};", *sources])


def evaluate(expression: str, scene: Scene, view: View, **values: Any) -> Any:
    """The JSON value of JavaScript that may use `outline` and the given values."""
    context = quickjs.Context()  # a new one, since a context belongs to one thread
    context.eval(drawing_script())
    for name, value in {"scene": scene, "view": view, **values}.items():
        context.set(name, context.parse_json(json.dumps(value)))
    return json.loads(context.eval(f"const outline = new Outline(scene, view); JSON.stringify({expression})"))


@dataclass(frozen=True, slots=True)
class Still:
    """A view of a scene for those who run no script."""

    svg: str
    height: float
    text: str

    @property
    def heading(self) -> str:
        return first_line(self.text)


def still_of(scene: Scene, view: View, theme: Theme = "light") -> Still:
    parts = "[String(picture.document(theme, css)), picture.height, textTree(outline)]"
    expression = f"((picture) => {parts})(new Picture(outline))"
    svg, height, words = evaluate(expression, scene, view, theme=theme, css=stylesheet(theme))
    return Still(svg, height, _as_text(words))


def text_of(scene: Scene, view: View) -> str:
    return _as_text(evaluate("textTree(outline)", scene, view))


def _as_text(words: Mapping[str, Any]) -> str:
    header, *lines = aligned([words["header"], *(row["cells"] for row in words["rows"])], right=[1])
    body = [text for line, row in zip(lines, words["rows"], strict=True) for text in (line, row["secondLine"]) if text]
    return "\n".join([words["heading"], header, *body, *words["notices"]])
