"""Font files that come with matplotlib, which is slow to import, and the widths of text."""

import functools
import re
from importlib.util import find_spec
from pathlib import Path

_LIKE_IN_WIDTH = str.maketrans("×·–µ", "+.0u")


def _folder() -> Path:
    spec = find_spec("matplotlib")
    return Path(spec.origin if spec and spec.origin else "").parent / "mpl-data/fonts"


def spare_fonts() -> list[str]:
    """A bare container has no fonts, and text would vanish."""
    return [str(path) for name in ("DejaVuSans", "DejaVuSans-Bold") if (path := _folder() / f"ttf/{name}.ttf").exists()]


@functools.cache
def _ems(bold: bool) -> dict[str, float]:
    metrics = (_folder() / f"pdfcorefonts/Helvetica{'-Bold' * bold}.afm").read_text(encoding="latin-1")
    widths = re.findall(r"^C (\d+) ; WX (\d+)", metrics, re.MULTILINE)
    return {chr(int(code)): int(width) / 1000 for code, width in widths if int(code) < 128} | {"…": 1.0}


def text_width(words: str, size: float, bold: bool = False) -> float:
    """In Helvetica, whose widths Arial and Liberation Sans share."""
    ems = _ems(bold)
    return size * sum(ems.get(char, 1.0 if ord(char) > 0x2E7F else 0.6) for char in words.translate(_LIKE_IN_WIDTH))
