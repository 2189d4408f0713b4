"""Draws a scene without a browser, as SVG, PNG and text. QuickJS runs the same scripts as a page does."""

import functools
import io
import json
import re
from collections.abc import Mapping
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import quickjs
import resvg_py
from PIL import Image, PngImagePlugin

from .scene import Scene
from .style import Theme, stylesheet

View = Mapping[str, Any]  # a colour and, once someone has clicked, what is expanded and selected
_FONTS = Path(str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts")))  # it is slow to import
_HEADER_BYTES = 33  # the signature and the chunk that must come first


@functools.cache
def drawing_script() -> str:
    """The scripts share one scope, and none touches a page. None may need another's constants as it loads."""
    widths = {}  # of each ASCII character, in ems
    for weight, font in ("plain", "Helvetica"), ("bold", "Helvetica-Bold"):
        metrics = (_FONTS / f"pdfcorefonts/{font}.afm").read_text(encoding="latin-1")
        found = re.findall(r"^C (\d+) ; WX (\d+)", metrics, re.MULTILINE)
        widths[weight] = {chr(int(code)): int(width) / 1000 for code, width in found if int(code) < 128} | {"…": 1.0}
    sources = (path.read_text(encoding="utf-8") for path in sorted(Path(__file__).with_name("script").glob("*.js")))
    return "\n".join([f"const EMS = {json.dumps(widths, separators=(',', ':'))};", *sources])


def evaluate(expression: str, scene: Scene, view: View, **values: Any) -> Any:
    """The JSON value of JavaScript that may use `outline` and the given values."""
    context = quickjs.Context()  # a new one, since a context belongs to one thread
    context.eval(drawing_script())
    for name, value in {"scene": scene, "view": view, **values}.items():
        context.set(name, context.parse_json(json.dumps(value)))
    return json.loads(context.eval(f"const outline = new Outline(scene, view); JSON.stringify({expression})"))


class Still:
    """A view of a scene for those who run no script."""

    def __init__(self, scene: Scene, view: View, theme: Theme = "light") -> None:
        drawn = evaluate("stillOf(outline, theme, css)", scene, view, theme=theme, css=stylesheet(theme))
        self.svg, self.height, self.text = drawn

    def png(self, scale: float, tallest: int = 32_000) -> bytes:
        """A picture shrinks to stay under `tallest` pixels; many viewers refuse more than the default."""
        zoom = min(scale, tallest / (self.height + 400))
        # A bare container has no fonts, and text would vanish.
        fonts = [str(path) for name in ("", "-Bold") for path in _FONTS.glob(f"ttf/DejaVuSans{name}.ttf")]
        return resvg_py.svg_to_bytes(svg_string=self.svg, zoom=zoom, font_files=fonts, sans_serif_family="DejaVu Sans")


def text_of(scene: Scene, view: View) -> str:
    return evaluate("textTree(outline)", scene, view)


def with_software(png: bytes, name: str) -> bytes:
    """The same picture, saying in its metadata what made it."""
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", f"Software\0{name}".encode())
    return png[:_HEADER_BYTES] + chunk.getvalue() + png[_HEADER_BYTES:]


def stacked(*pictures: bytes) -> bytes:
    """One small PNG on white, of these below each other."""
    images = [Image.open(io.BytesIO(picture)).convert("RGBA") for picture in pictures]
    sheet = Image.new("RGB", (max(image.width for image in images), sum(image.height for image in images)), "white")
    top = 0
    for image in images:
        sheet.paste(image, ((sheet.width - image.width) // 2, top), image)
        top += image.height
    packed = io.BytesIO()
    sheet.quantize(255, Image.Quantize.MAXCOVERAGE).save(packed, format="png")
    return packed.getvalue()
