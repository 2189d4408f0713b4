"""Replaces the widgets of a notebook by what they showed, which needs neither a kernel nor trust."""

from collections.abc import Iterator, Mapping
from typing import Any

import nbformat
from nbformat import NotebookNode

from ortlab._tools.notebook.outputs import WIDGET_VIEW, without_links

from .controls import control_of, titles_of

_STATE = "application/vnd.jupyter.widget-state+json"
_SVG, _PNG, _HTML, _TEXT = "image/svg+xml", "image/png", "text/html", "text/plain"
_PICTURES = {_SVG, _PNG, "image/jpeg", _HTML}
_UNSAVED = "(a widget, whose state was not saved with the notebook)"
_UNSAVED_NOTE = (
    "the state of a widget or progress bar is not in the notebook; add --execute, or switch on "
    "Settings > Save Widget State Automatically in JupyterLab and save it again"
)


def freeze_widgets(notebook: NotebookNode, *, prefer_svg: bool) -> list[str]:
    """Returns notes. An untrusted JupyterLab refuses SVG, so a notebook keeps the PNG of a picture that has both."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    models = notebook.metadata.pop("widgets", {}).get(_STATE, {}).get("state", {})
    shown = []
    for cell in cells:
        cell.outputs = [still for output in cell.outputs for still in _stills(output, models, ())]
        shown += [output.data for output in cell.outputs if "data" in output]
    for data in shown:
        if {_SVG, _PNG} <= data.keys():
            del data[_PNG if prefer_svg else _SVG]
        if _HTML in data:
            data[_HTML] = without_links(data[_HTML])
    return [_UNSAVED_NOTE] if any(data.get(_TEXT) == _UNSAVED for data in shown) else []


def _stills(output: NotebookNode, models: Mapping[str, Any], parents: tuple[str, ...]) -> Iterator[NotebookNode]:
    if "data" not in output:
        yield output
        return
    model_id = output.data.pop(WIDGET_VIEW, {}).get("model_id")
    if model_id is None or _PICTURES & output.data.keys():
        # An empty output is a cleared progress line, or the place where ortlab 0.1.0 hid what was typed into widgets.
        if output.data:
            yield output
    elif model_id in models:
        yield from _from_saved_state(model_id, models, parents)
    else:  # its text is that of its first moment, such as "0%"
        yield _display({_TEXT: _UNSAVED})


def _from_saved_state(model_id: str, models: Mapping[str, Any], parents: tuple[str, ...]) -> Iterator[NotebookNode]:
    """What a widget of another library showed: its outputs, images and text, and the values of its controls."""
    if model_id in parents or model_id not in models:
        return
    model, parents = models[model_id], (*parents, model_id)
    state, kind = model.get("state", {}), model.get("model_name")
    children = [child.removeprefix("IPY_MODEL_") for child in state.get("children", ())]
    if kind in ("TabModel", "AccordionModel", "StackModel"):
        chosen = state.get("selected_index", None if kind != "TabModel" else 0)
        children = [] if chosen is None else children[chosen : chosen + 1]
        if titles := titles_of(state, chosen):
            yield _display(titles)
    inside = [still for child in children for still in _from_saved_state(child, models, parents)]
    yield from _side_by_side(inside) if kind == "HBoxModel" else inside
    for output in state.get("outputs", ()):
        yield from _stills(nbformat.from_dict(output), models, parents)

    if kind == "ImageModel" and state.get("format", "png") in ("png", "jpeg") and model.get("buffers"):
        yield _display({f"image/{state.get('format', 'png')}": model["buffers"][0]["data"]})
    elif control := control_of(kind or "", state):
        yield _display(control)
    elif not {"children", "outputs"} & state.keys() and len(parents) == 1:
        yield _display({_TEXT: "(a widget that needs a kernel)"})


def _side_by_side(stills: list[NotebookNode]) -> list[NotebookNode]:
    """One line, such as a progress bar with its words, unless there are pictures or outputs among them."""
    if not stills or any(still.get("data", {}).keys() != {_TEXT, _HTML} for still in stills):
        return stills
    cells = "".join(f"<div>{still.data[_HTML]}</div>" for still in stills)
    row = f'<div style="display:flex;flex-wrap:wrap;align-items:center;gap:0 10px">{cells}</div>'
    return [_display({_TEXT: " ".join(still.data[_TEXT] for still in stills), _HTML: row})]


def _display(data: dict[str, str]) -> NotebookNode:
    return nbformat.v4.new_output("display_data", data)
