"""The picture as PNG, drawn from its SVG."""

import io

import resvg_py
from PIL import Image, PngImagePlugin

from .fonts import spare_fonts
from .scripting import Still

_HEADER_BYTES = 33  # the signature and the chunk that must come first


def to_png(still: Still, scale: float, tallest: int = 32_000) -> bytes:
    """A picture shrinks to stay under `tallest` pixels; many viewers refuse more than the default."""
    zoom = min(scale, tallest / (still.height + 400))
    fonts = {"font_files": spare_fonts(), "sans_serif_family": "DejaVu Sans"}
    return resvg_py.svg_to_bytes(svg_string=still.svg, zoom=zoom, **fonts)  # type: ignore[arg-type]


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
