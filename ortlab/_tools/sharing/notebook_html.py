"""A notebook as one HTML page that fetches nothing. MathJax runs here and writes SVG, so it needs no script or font."""

import json
import re
import uuid
from collections.abc import Iterator
from html import escape
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import jinja2
import quickjs
from bs4 import BeautifulSoup, NavigableString
from bs4.element import PreformattedString
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

from ortlab._base.errors import OrtlabError
from ortlab._tools.notebook.outputs import with_one_script

from .standalone import CODE, ON_THE_WEB

# Jupyter's rules: a formula ends with its paragraph, and not within braces, as `$\text{of $g$}$` shows.
_BRACED = r"\{(?:\\.|[^\\{}]|\{(?:\\.|[^\\{}]|\{[^{}]*\})*\})*\}"
_TEX = rf"(?:(?!\n\s*\n)(?>\\.|{_BRACED}|[^`]))+?"
_FORMULA = re.compile(
    rf"{CODE}|\$\${_TEX}\$\$|\${_TEX}\$|\\begin(?P<name>\{{[a-zA-Z]+\*?\}}){_TEX}\\end(?P=name)"
    rf"|\\(?P<opened>\\\({_TEX}(?=\\\\\))|\\\[{_TEX}(?=\\\\\]))\\(?P<closed>..)|\\?(?P<dollar>\\\$)|\$",
    re.DOTALL | re.MULTILINE,
)
_MAY_HOLD_TEX = re.compile(r"\$|\\[(\[]|\\(?:begin|ref|eqref)\b")
_WITHOUT_TEX = "script, noscript, style, textarea, select, pre, code, svg, math, .mathjax_ignore, .tex2jax_ignore"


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
    notes = [*_typeset(page), *dict.fromkeys(_left_outside(page))]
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


def _typeset(page: BeautifulSoup) -> list[str]:
    """Replaces the formulas in Markdown, HTML and LaTeX, as JupyterLab does. Returns what was wrong with them."""
    texts = list(filter(_is_prose, page.find_all(string=_MAY_HOLD_TEX)))
    if not texts:
        return []
    # A new MathJax knows no macros yet. Only the package's copy of it is used, and none of its Python.
    folder = Path(str(distribution("django-static-mathjax").locate_file("mathjax/static/mathjax")))
    mathjax = quickjs.Context()
    mathjax.add_callable("read", lambda name: (folder / name).read_text(encoding="utf-8"))
    mathjax.eval(Path(__file__).with_name("formulas.js").read_text(encoding="utf-8"))
    while mathjax.execute_pending_job():
        pass
    result = json.loads(mathjax.eval(f"JSON.stringify(typeset({json.dumps(texts)}))"))
    for text, markup in zip(texts, result["parts"], strict=True):
        text.replace_with(PreformattedString(markup))
    page.select("body")[0].insert(0, PreformattedString(result["shared"]))
    return list(dict.fromkeys(result["problems"]))


def _is_prose(text: Any) -> bool:
    around = text.parent.css.closest
    return type(text) is NavigableString and bool(around(".jp-RenderedHTMLCommon")) and not around(_WITHOUT_TEX)


def _left_outside(page: BeautifulSoup) -> Iterator[str]:
    for element in page.select("[src], link[rel=stylesheet][href], object[data]"):
        address = str(element.get("src") or element.get("href") or element.get("data") or "")
        if address and not address.startswith("data:"):
            yield f"{address} is not inside the page"
    for link in page.select("a[href]"):
        address = str(link["href"]).partition("#")[0]
        if address and not ON_THE_WEB.match(address):
            yield f"the link to {address} works only if your reader has that file too"
