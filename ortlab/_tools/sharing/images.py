"""Puts the local images that a notebook's Markdown shows into the notebook."""

import mimetypes
import os
import re
from base64 import b64encode
from html import unescape
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nbformat import NotebookNode

CODE = r"(?P<code>^ *(?P<fence>```+|~~~+).*?^ *(?P=fence)|(?P<ticks>`+)[^`\n]+(?P=ticks))"
ON_THE_WEB = re.compile(r"[a-zA-Z][\w+.-]+:|//")
_ADDRESS = r"<[^<>\n]+>|(?:[^\s()]|\([^\s()]*\))+"
_IMAGE = re.compile(
    rf"{CODE}|!\[[^\[\]]*\]\(\s*(?P<inline>{_ADDRESS})|^ {{0,3}}\[[^\[\]]+\]:[ \t]*(?P<defined>{_ADDRESS})"
    r"""|<img\b[^<>]*?\ssrc=(?P<tag>"[^"]+"|'[^']+'|[^\s>]+)""",
    re.DOTALL | re.MULTILINE,
)


def embed_images(notebook: NotebookNode, folder: Path) -> None:
    """A copy may be written anywhere, so a path from the notebook's folder would break."""
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _embedded(cell.source, folder)
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            for kind in {"text/markdown", "text/html"} & data.keys():
                data[kind] = _embedded(data[kind], folder)


def _embedded(text: str, folder: Path) -> str:
    def replace(match: re.Match[str]) -> str:
        kind = next((name for name in ("inline", "defined", "tag") if match[name]), None)
        url = _data_url(unescape(match[kind].strip("<>\"'")), folder) if kind else None
        if not kind or not url:
            return match[0]
        return text[match.start() : match.start(kind)] + (f'"{url}"' if kind == "tag" else url)

    return _IMAGE.sub(replace, text)


def _data_url(address: str, folder: Path) -> str | None:
    if ON_THE_WEB.match(address):
        return None
    for name in unquote(urlsplit(address).path), address:
        kind = mimetypes.guess_type(name)[0] or ""
        if kind.startswith("image/") and os.path.isfile(path := folder / name):  # noqa: PTH113 (a bad name must not raise)
            return f"data:{kind};base64,{b64encode(path.read_bytes()).decode()}"
    return None
