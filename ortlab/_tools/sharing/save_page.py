"""`ortlab.save_page`: everything about one model on one offline HTML page."""

import contextlib
import dataclasses
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path

import jinja2
import torch

import ortlab
from ortlab._base.files import Destination, starts_with
from ortlab._capture.state import state_of
from ortlab._engine.recompute.spec import parse_spec
from ortlab._tools.comparison.headlines import wrap_line
from ortlab._tools.doctor.checkup import versions
from ortlab._tools.inspection import Subject, describe, last_step
from ortlab._tools.notebook.graph import StepGraph, pending_recompute

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
_is_saved_page = starts_with(r"<!DOCTYPE html>.{,200}<title>[^<]* on ONNX Runtime</title>.{,400}body > header h1")


def save_page(
    wrapped: Subject,
    path: str | PathLike[str],
    *,
    comparison: "ortlab.Comparison | bool" = True,
    netron: bool = False,
    force: bool = False,
) -> Path:
    """Writes the report, graph, recompute plans and comparison of one step as one offline HTML file.

        wrapped(x, y).backward()
        ortlab.save_page(wrapped, "model.html")

    The step is a wrapped model's last, or a recorded one. For a model, it runs `compare` on the last call's inputs;
    pass a `Comparison` to show that one, or False for none. `netron=True` puts Netron into the page.
    A file that `save_page` did not write is replaced only with `force=True`.
    """
    held = last_step(wrapped)
    step = describe(held)
    destination = Destination(path, "save_page", _is_saved_page, force=force, suffixes=[".html"])
    if not isinstance(comparison, bool | ortlab.Comparison):
        raise TypeError(f"comparison must be True, False or a result of ortlab.compare, not {comparison!r:.60}")
    if comparison is True:  # a reader cannot ask for times later, and they cost less than the comparison does
        step = describe(held, timed=True)
    sections = {
        "Where the step ran": ortlab.report(held)._repr_html_(),
        "Forward and backward": StepGraph(step)._html_without_kernel(netron),
        "What recompute can save": ortlab.plans(held)._repr_html_(),
    }
    wrapping = remark = ""
    if isinstance(wrapped, torch.nn.Module):
        options = state_of(wrapped).engine.options
        as_it_ran = dataclasses.replace(options, recompute=parse_spec(step.recompute))
        wrapping = wrap_line(dataclasses.asdict(as_it_ran), "model")
        remark = pending_recompute(step, options.recompute)
        if comparison is True:
            settings = None if as_it_ran == options else [dataclasses.asdict(each) for each in (as_it_ran, options)]
            with contextlib.ExitStack() as undo, torch.set_grad_enabled(step.grad_enabled):
                if wrapped.training != step.training:  # it may have gone back to training since a validation call
                    for module in wrapped.modules():
                        undo.callback(setattr, module, "training", module.training)
                    wrapped.train(step.training)
                comparison = ortlab.compare(wrapped, settings=settings)
            if step.calls > 1:
                remark += f" The comparison repeats only the last of the step's {step.calls} calls."
    if isinstance(comparison, ortlab.Comparison):
        sections["Against plain PyTorch"] = comparison._repr_html_()
    page = _TEMPLATES.get_template("save_page.html.jinja").render(
        model=step.model,
        wrap_line=wrapping,
        remark=remark,
        sections=sections,
        versions=versions(),
        date=datetime.now(UTC).date().isoformat(),
    )
    return destination.write(page)
