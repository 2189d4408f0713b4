"""A notebook as one HTML page that fetches nothing."""

from importlib.resources import files
from typing import Any

import jinja2
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode

from ortlab._base.errors import OrtlabError
from ortlab._tools.notebook.outputs import with_one_script

from .formulas import Typesetter


class _Renderer(IPythonRenderer):
    """nbconvert's Markdown, which would leave formulas to a script from the web."""

    def __init__(self, typesetter: Typesetter, **options: Any) -> None:
        super().__init__(escape=False, **options)
        self._typesetter = typesetter

    def inline_math(self, body: str) -> str:
        return self._typesetter.formula(body, is_block=False)

    def block_math(self, body: str) -> str:
        return self._typesetter.formula(body, is_block=True)

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(f"\\begin{{{name}}}{body}\\end{{{name}}}")

    def block_html(self, html: str) -> str:
        has_code = any(tag in html for tag in ("<script", "<style", "<code", "<pre"))
        return super().block_html(html if has_code else self._typesetter.among_text(html, is_html=True))


def to_html(notebook: NotebookNode, name: str) -> tuple[str, list[str]]:
    """The page, and what was wrong with its formulas."""
    typesetter = Typesetter()

    @jinja2.pass_context
    def markdown(context: Any, source: str) -> str:
        renderer = _Renderer(typesetter, attachments=context.get("cell", {}).get("attachments", {}))
        return MarkdownWithMath(renderer=renderer).render(source)

    template = files(__package__).joinpath("notebook.html.jinja").read_text(encoding="utf-8")
    filters = {"markdown2html": markdown, "typeset": typesetter.among_text, "typeset_html": typesetter.among_html}
    exporter = HTMLExporter(raw_template=template, filters=filters)
    exporter.log.disabled = True  # it counts the plots that have no alternative text
    try:
        page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": name}})
    except InvalidNotebook as error:
        raise OrtlabError(f"{name} is not a valid notebook: {error}") from None
    return with_one_script(page), list(dict.fromkeys(typesetter.problems))
