"""A notebook as one HTML page that fetches nothing."""

import re
import uuid
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import jinja2
from bs4 import BeautifulSoup
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

from ortlab._base.errors import OrtlabError
from ortlab._tools.notebook.outputs import with_one_script

from .formulas import typeset
from .images import CODE, ON_THE_WEB

# Jupyter's rules: a formula ends with its paragraph, and not within braces, as `$\text{of $g$}$` shows.
_BRACED = r"\{(?:\\.|[^\\{}]|\{(?:\\.|[^\\{}]|\{[^{}]*\})*\})*\}"
_TEX = rf"(?:(?!\n\s*\n)(?>\\.|{_BRACED}|[^`]))+?"
_FORMULA = re.compile(
    rf"{CODE}|\$\${_TEX}\$\$|\${_TEX}\$|\\begin(?P<name>\{{[a-zA-Z]+\*?\}}){_TEX}\\end(?P=name)"
    rf"|\\(?P<opened>\\\({_TEX}(?=\\\\\))|\\\[{_TEX}(?=\\\\\]))\\(?P<closed>..)|\\?(?P<dollar>\\\$)|\$",
    re.DOTALL | re.MULTILINE,
)


def to_html(notebook: NotebookNode, name: str) -> tuple[str, list[str]]:
    """The page, and notes on what its reader will miss."""
    template = Path(__file__).with_name("notebook.html.jinja")
    exporter = HTMLExporter(template_file=str(template), filters={"markdown2html": _markdown})
    exporter.log.disabled = True  # it counts the plots that have no alternative text
    try:
        markup, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": name}})
    except InvalidNotebook as error:
        raise OrtlabError(f"{name} is not a valid notebook: {error}") from None
    page = BeautifulSoup(with_one_script(markup), "html.parser")
    notes = [*typeset(page), *dict.fromkeys(_left_outside(page))]
    return str(page), notes


@jinja2.pass_context
def _markdown(context: Any, source: str) -> str:
    """Formulas come through unchanged, since a plain word stands in for each while the Markdown is read."""
    hidden: list[str] = []
    word = f"formula{uuid.uuid4().hex}"

    def hide(match: re.Match[str]) -> str:
        if match["code"]:
            return match[0]
        hidden.append(match["opened"] + match["closed"] if match["opened"] else match["dollar"] or match[0])
        return f"{word}{len(hidden) - 1}x"

    renderer = IPythonRenderer(escape=False, attachments=context.get("cell", {}).get("attachments", {}))
    markup = MarkdownWithMath(renderer=renderer).render(_FORMULA.sub(hide, source.replace("\r\n", "\n")))
    return re.sub(rf"{word}(\d+)x", lambda match: escape(hidden[int(match[1])], quote=False), markup)


def _left_outside(page: BeautifulSoup) -> Iterator[str]:
    for element in page.select("[src], link[rel=stylesheet][href], object[data]"):
        address = str(element.get("src") or element.get("href") or element.get("data") or "")
        if address and not address.startswith("data:"):
            yield f"{address} is not inside the page"
    for link in page.select("a[href]"):
        address = str(link["href"]).partition("#")[0]
        if address and not ON_THE_WEB.match(address):
            yield f"the link to {address} works only if your reader has that file too"
