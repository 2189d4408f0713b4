"""The picture as PNG, drawn from its SVG."""

import resvg_py

from .fonts import spare_fonts
from .style import Theme
from .svg import Picture


def to_png(picture: Picture, theme: Theme, scale: float, tallest: int = 32_000) -> bytes:
    """A picture shrinks to stay under `tallest` pixels; many viewers refuse more than the default."""
    if theme == "auto":
        raise ValueError("a PNG cannot follow the reader's theme; choose 'light' or 'dark'")
    zoom = min(scale, tallest / (picture.height + 200))
    fonts = {"font_files": spare_fonts(), "sans_serif_family": "DejaVu Sans"}
    return resvg_py.svg_to_bytes(svg_string=picture.document(theme), zoom=zoom, **fonts)  # type: ignore[arg-type]
