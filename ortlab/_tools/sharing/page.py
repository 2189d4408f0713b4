"""`ortlab.save_page`: everything about one model on one offline HTML page."""

import dataclasses
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

import ortlab
from ortlab._capture.state import state_of
from ortlab._engine.options import Options
from ortlab._tools.doctor.checkup import versions

from .files import check_destination, replace_file

if TYPE_CHECKING:
    from torch import nn

    from ortlab._tools.comparison.result import Comparison

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)


def save_page(wrapped: "nn.Module", path: str | PathLike[str], *, comparison: "Comparison | bool" = True) -> Path:
    """Writes the report, graph, recompute plans and comparison of the last step as one offline HTML file.

        wrapped(x, y).backward()
        ortlab.save_page(wrapped, "model.html")

    By default it runs `compare` on the last call's inputs. Pass a `Comparison` to show that one, or False for none.
    """
    options, path = state_of(wrapped).engine.options, Path(path)
    check_destination(path, ".html")
    if not isinstance(comparison, bool | ortlab.Comparison):
        raise TypeError(f"comparison must be True, False or a result of ortlab.compare, not {comparison!r:.60}")
    graph = ortlab.graph(wrapped)
    sections = {
        "Where the step ran": ortlab.report(wrapped)._repr_html_(),
        "Forward and backward": graph._page_html(),
        "What recompute can save": ortlab.plans(wrapped)._repr_html_(),
    }
    measured = ortlab.compare(wrapped) if comparison is True else comparison
    if measured:
        sections["Against plain PyTorch"] = measured._repr_html_()
    page = _TEMPLATES.get_template("page.html.jinja").render(
        model=graph.step.model,
        wrap_line=_wrap_line(options),
        sections=sections,
        versions=versions(),
        date=datetime.now(UTC).date().isoformat(),
    )
    replace_file(path, page)
    return path


def _wrap_line(options: Options) -> str:
    chosen: dict[str, Any] = dataclasses.asdict(options)
    if isinstance(options.recompute, tuple):
        chosen["recompute"] = list(options.recompute)
    return f"model = ortlab.wrap(model, {', '.join(f'{name}={value!r}' for name, value in chosen.items())})"
