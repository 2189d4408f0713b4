"""Replaces the widgets of a notebook by pictures, which need neither a kernel nor trust."""

import html
from collections.abc import Iterator, Mapping
from typing import Any

import nbformat
from nbformat import NotebookNode

_VIEW = "application/vnd.jupyter.widget-view+json"
_STATE = "application/vnd.jupyter.widget-state+json"
_SVG, _PNG = "image/svg+xml", "image/png"
_PICTURES = {_SVG, _PNG, "image/jpeg", "text/html"}


def freeze_widgets(notebook: NotebookNode, *, prefer_svg: bool) -> None:
    """An untrusted JupyterLab refuses SVG, so a notebook keeps the PNG of a picture that has both."""
    models = notebook.metadata.pop("widgets", {}).get(_STATE, {}).get("state", {})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [still for output in cell.outputs for still in _stills(output, models, ())]
            for output in cell.outputs:
                if {_SVG, _PNG} <= output.get("data", {}).keys():
                    del output.data[_PNG if prefer_svg else _SVG]


def _stills(output: NotebookNode, models: Mapping[str, Any], parents: tuple[str, ...]) -> Iterator[NotebookNode]:
    if "data" not in output:
        yield output
        return
    model_id = output.data.pop(_VIEW, {}).get("model_id")
    if model_id in models and not _PICTURES & output.data.keys():
        yield from _from_saved_state(model_id, models, parents)
    elif output.data:  # a progress line that was cleared leaves an empty output
        yield output


def _from_saved_state(model_id: str, models: Mapping[str, Any], parents: tuple[str, ...]) -> Iterator[NotebookNode]:
    """What a widget of another library showed: its outputs, images and text, and the values of its controls."""
    if model_id in parents or model_id not in models:
        return
    model, parents = models[model_id], (*parents, model_id)
    state, kind = model.get("state", {}), model.get("model_name")
    for child in state.get("children", ()):
        yield from _from_saved_state(child.removeprefix("IPY_MODEL_"), models, parents)
    for output in state.get("outputs", ()):
        yield from _stills(nbformat.from_dict(output), models, parents)

    if kind == "ImageModel" and state.get("format", "png") in ("png", "jpeg") and model.get("buffers"):
        yield _display({f"image/{state.get('format', 'png')}": model["buffers"][0]["data"]})
    elif kind in ("HTMLModel", "HTMLMathModel"):
        yield _display({"text/html": state.get("value", "")})
    elif (value := _value_of(state)) is not None and kind not in ("PasswordModel", "FileUploadModel"):
        text = f"{state['description']}: {value}" if state.get("description") else str(value)
        yield _display({"text/plain": text, "text/html": f"<div>{html.escape(text)}</div>"})
    elif not {"children", "outputs"} & state.keys() and len(parents) == 1:
        yield _display({"text/plain": "(an interactive widget, which needs a running kernel)"})


def _value_of(state: Mapping[str, Any]) -> object:
    if "_options_labels" in state and isinstance(state.get("index"), int):
        return state["_options_labels"][state["index"]]
    return state.get("value")


def _display(data: dict[str, str]) -> NotebookNode:
    return nbformat.v4.new_output("display_data", data)
