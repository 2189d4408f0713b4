"""Font files that come with matplotlib, which is slow to import, and the widths of text."""

import re
from importlib.util import find_spec
from pathlib import Path


def _folder() -> Path:
    spec = find_spec("matplotlib")
    return Path(spec.origin if spec and spec.origin else "").parent / "mpl-data/fonts"


def spare_fonts() -> list[str]:
    """A bare container has no fonts, and text would vanish."""
    return [str(path) for name in ("DejaVuSans", "DejaVuSans-Bold") if (path := _folder() / f"ttf/{name}.ttf").exists()]


def helvetica_widths(name: str) -> dict[str, float]:
    """Of each ASCII character, in ems."""
    metrics = (_folder() / f"pdfcorefonts/{name}.afm").read_text(encoding="latin-1")
    widths = re.findall(r"^C (\d+) ; WX (\d+)", metrics, re.MULTILINE)
    return {chr(int(code)): int(width) / 1000 for code, width in widths if int(code) < 128} | {"…": 1.0}
