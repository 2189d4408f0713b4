"""Sets TeX with MathJax, as JupyterLab does. It runs here and writes SVG, so the page needs no script and no font."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path

import quickjs
from bs4 import BeautifulSoup, NavigableString
from bs4.element import PreformattedString

_MAY_HOLD_TEX = re.compile(r"\$|\\[(\[]|\\(?:begin|ref|eqref)\b")
_TAGS_WITHOUT_TEX = {"script", "noscript", "style", "textarea", "select", "pre", "code", "svg", "math"}
_CLASSES_WITHOUT_TEX = {"mathjax_ignore", "tex2jax_ignore"}


def typeset(page: BeautifulSoup) -> list[str]:
    """Replaces the formulas in the page's Markdown, HTML and LaTeX. Returns what was wrong with them."""
    texts = list(filter(_is_prose, page.find_all(string=_MAY_HOLD_TEX)))
    if not texts:
        return []
    result = json.loads(_mathjax().eval(f"JSON.stringify(typeset({json.dumps(texts)}))"))
    for text, markup in zip(texts, result["parts"], strict=True):
        text.replace_with(PreformattedString(markup))
    page.select("body")[0].insert(0, PreformattedString(result["shared"]))
    return list(dict.fromkeys(result["problems"]))


def _is_prose(text: NavigableString) -> bool:
    classes = {name for parent in text.parents for name in parent.get_attribute_list("class")}
    is_excluded = classes & _CLASSES_WITHOUT_TEX or any(parent.name in _TAGS_WITHOUT_TEX for parent in text.parents)
    return type(text) is NavigableString and "jp-RenderedHTMLCommon" in classes and not is_excluded


def _mathjax() -> quickjs.Context:
    """A new one, which knows no macros yet. Only the package's copy of MathJax is used, and none of its Python."""
    folder = Path(str(distribution("django-static-mathjax").locate_file("mathjax/static/mathjax")))
    context = quickjs.Context()
    context.add_callable("read", lambda name: (folder / name).read_text(encoding="utf-8"))
    context.eval(Path(__file__).with_suffix(".js").read_text(encoding="utf-8"))
    while context.execute_pending_job():
        pass
    return context
