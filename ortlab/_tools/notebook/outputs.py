"""An output that works by itself: its picture, its data and its script, in one piece of HTML.

Where scripts do not run, as in an untrusted notebook, the picture stays. It is no widget, since a front end shows an
error for a widget whose kernel is gone.
"""

import functools
import gzip
import hashlib
import json
import re
from base64 import b64encode
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

from ortlab._base.errors import first_line
from ortlab._tools.views.document import png_url
from ortlab._tools.views.graph.rendering import drawing_script
from ortlab._tools.views.graph.style import page_stylesheet

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

_SCRIPT = re.compile(r'<script class="ortlab-script".*?</script>', re.DOTALL)
_LINK = re.compile(r'(<div class="ortlab-output [^"]*") data-link="\w+"')
_LOADER = """(async (output) => {{
window.{name} ??= new Response(new Blob([Uint8Array.from(atob("{code}"), (char) => char.charCodeAt(0))]).stream()
  .pipeThrough(new DecompressionStream("gzip"))).text().then((textContent) => {{
    document.head.append(Object.assign(document.createElement("script"), {{ textContent }}));
    return window.{name}_start;
  }});
(await window.{name})(output);
}})(document.currentScript?.previousElementSibling);"""


def static(pattern: str) -> str:
    paths = sorted(Path(__file__).with_name("static").glob(pattern))
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def packed(value: Any) -> str:
    """JSON, gzip and base64, which every browser undoes without a library."""
    return _compressed(json.dumps(value, separators=(",", ":")))


def _compressed(text: str) -> str:
    return b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def output_of(content: Mapping[str, Any], png: bytes, text: str, link: str = "") -> dict[str, str]:
    """By MIME type. `content` is what output.js starts a view from, and `link` the id of its `KernelLink`."""
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    link_attribute = f' data-link="{link}"' if link else ""
    markup = (
        f'<div class="ortlab-output tex2jax_ignore mathjax_ignore"{link_attribute}>'
        f'<img src="{png_url(png)}" alt="{escape(first_line(text))}" style="max-width:100%">'
        f'<script type="application/json">{data}</script></div>{_script()}'
    )
    return {"text/plain": text, "text/html": markup, "image/png": b64encode(png).decode()}


def without_links(markup: str) -> str:
    """For a copy that will never meet the kernel."""
    return _LINK.sub(r"\1", markup)


def with_one_script(page: str) -> str:
    """On one page, the outputs can share their script. The last copy finds them all."""
    last = {match[0]: match.start() for match in _SCRIPT.finditer(page)}
    return _SCRIPT.sub(lambda match: match[0] if last[match[0]] == match.start() else "", page)


@functools.cache
def _script() -> str:
    """It is compressed, since every output of a notebook needs a copy of its own."""
    css = json.dumps(page_stylesheet("light") + page_stylesheet("dark") + static("*.css"))
    source = f"{drawing_script()}\n{static('*.js')}"
    # Outputs of two versions of ortlab may meet in one notebook, and each runs its own.
    name = f"ortlab_{hashlib.sha256((css + source).encode()).hexdigest()[:12]}"
    code = _compressed(f"window.{name}_start = (() => {{\n{source}\nreturn setUp({css});\n}})();")
    return f'<script class="ortlab-script">{_LOADER.format(name=name, code=code)}</script>'
