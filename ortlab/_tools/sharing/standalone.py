"""Makes a notebook need no kernel, trust or other file: widgets become what they showed, and images go inside."""

import mimetypes
import os
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from html import escape, unescape
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from nbformat import NotebookNode, from_dict
from nbformat.v4 import new_output
from nbformat.v4.rwbase import rejoin_lines

from ortlab._tools.notebook.outputs import WIDGET_VIEW, without_links

_STATE = "application/vnd.jupyter.widget-state+json"
_SVG = "image/svg+xml"
_PNG = "image/png"
_HTML = "text/html"
_TEXT = "text/plain"
_PICTURES = {_SVG, _PNG, "image/jpeg", _HTML}
# As a text, most widgets give how they began: a progress bar at 0%, or a call with values that nobody may have seen.
_FIRST_STATE = re.compile(r"\A\w+\(|\d%\||\[00:00")
_UNSAVED = "(a widget, whose state was not saved with the notebook)"
_UNSAVED_NOTE = (
    "the state of a widget or progress bar is not in the notebook; add --execute, or switch on "
    "Settings > Save Widget State Automatically in JupyterLab and save it again"
)
CODE = r"(?P<code>^ *(?P<fence>```+|~~~+).*?^ *(?P=fence)|(?P<ticks>`+)[^`\n]+(?P=ticks))"
ON_THE_WEB = re.compile(r"[a-zA-Z][\w+.-]+:|//")
_ADDRESS = r"<[^<>\n]+>|(?:[^\s()]|\([^\s()]*\))+"
_IMAGE = re.compile(
    rf"{CODE}|!\[[^\[\]]*\]\(\s*(?P<inline>{_ADDRESS})|^ {{0,3}}\[[^\[\]]+\]:[ \t]*(?P<defined>{_ADDRESS})"
    r"""|<img\b[^<>]*?\ssrc=(?P<tag>"[^"]+"|'[^']+'|[^\s>]+)""",
    re.DOTALL | re.MULTILINE,
)


def freeze_widgets(notebook: NotebookNode, *, prefer_svg: bool) -> list[str]:
    """Returns notes. An untrusted JupyterLab refuses SVG, so a notebook keeps the PNG of a picture that has both."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    saved = notebook.metadata.pop("widgets", {}).get(_STATE, {})
    models = saved.get("state", saved)  # Colab leaves out that level
    shown = []
    for cell in cells:
        cell.outputs = [part for output in cell.outputs for part in _frozen(output, models, ())]
        shown += [output.data for output in cell.outputs if "data" in output]
    for data in shown:
        if {_SVG, _PNG} <= data.keys():
            del data[_PNG if prefer_svg else _SVG]
        if _HTML in data:
            data[_HTML] = without_links(data[_HTML])
    return [_UNSAVED_NOTE] if any(data.get(_TEXT, "").endswith(_UNSAVED) for data in shown) else []


def _frozen(output: NotebookNode, models: Mapping[str, Any], parents: tuple[str, ...]) -> Iterator[NotebookNode]:
    if "data" not in output:
        yield output
        return
    output.get("metadata", {}).pop("ortlab_widget_state_1", None)  # where 0.1.0 hid what was typed into widgets
    model_id = output.data.pop(WIDGET_VIEW, {}).get("model_id")
    if model_id is None or _PICTURES & output.data.keys():
        if output.data:  # a progress line that was cleared leaves an empty output
            yield output
    elif model_id in models:
        yield from _from_saved_state(model_id, models, parents)
    else:
        text = output.data.get(_TEXT, "")
        yield _display(_UNSAVED if _FIRST_STATE.search(text) else f"{text}\n{_UNSAVED}".lstrip("\n"))


def _from_saved_state(model_id: str, models: Mapping[str, Any], parents: tuple[str, ...]) -> Iterator[NotebookNode]:
    """What a widget of another library showed: its outputs, images and text, and the values of its controls."""
    if model_id in parents or model_id not in models:
        return
    model = models[model_id]
    parents = (*parents, model_id)
    state = model.get("state", {})
    kind = model.get("model_name")
    children = [child.removeprefix("IPY_MODEL_") for child in state.get("children", ())]
    if kind in ("TabModel", "AccordionModel", "StackModel"):
        chosen = state.get("selected_index", None if kind != "TabModel" else 0)
        children = [] if chosen is None else children[chosen : chosen + 1]
        titles = dict(enumerate(state.get("titles", ()))) or state.get("_titles", {})  # the second in ipywidgets 7
        if shown := {int(at): title for at, title in titles.items() if title}:
            marked = (f"<b>{escape(each)}</b>" if at == chosen else escape(each) for at, each in shown.items())
            yield _display(" | ".join(shown.values()), f"<div>{' | '.join(marked)}</div>")
    inside = [part for child in children for part in _from_saved_state(child, models, parents)]
    yield from _side_by_side(inside) if kind == "HBoxModel" else inside
    for output in _outputs_of(state):
        yield from _frozen(output, models, parents)

    if kind == "ImageModel" and state.get("format", "png") in ("png", "jpeg") and model.get("buffers"):
        yield new_output("display_data", {f"image/{state.get('format', 'png')}": model["buffers"][0]["data"]})
    elif control := _control_of(kind or "", state):
        yield control
    elif not {"children", "outputs"} & state.keys() and len(parents) == 1:
        yield _display("(a widget that needs a kernel)")


def _outputs_of(state: Mapping[str, Any]) -> list[NotebookNode]:
    """Colab stores their texts as lists of lines, and a stream's name as `stream`."""
    outputs = [from_dict(output) for output in state.get("outputs", ())]
    for output in outputs:
        if "stream" in output:
            output.name = output.pop("stream")
    return rejoin_lines(NotebookNode(cells=[NotebookNode(cell_type="code", outputs=outputs)])).cells[0].outputs


def _side_by_side(parts: list[NotebookNode]) -> list[NotebookNode]:
    """One line, such as a progress bar with its words, unless there are pictures or outputs among them."""
    if not parts or any(part.get("data", {}).keys() != {_TEXT, _HTML} for part in parts):
        return parts
    cells = "".join(f"<div>{part.data[_HTML]}</div>" for part in parts)
    row = f'<div style="display:flex;flex-wrap:wrap;align-items:center;gap:0 10px">{cells}</div>'
    return [_display(" ".join(part.data[_TEXT] for part in parts), row)]


def _display(text: str, markup: str | None = None) -> NotebookNode:
    return new_output("display_data", {_TEXT: text} if markup is None else {_TEXT: text, _HTML: markup})


def _control_of(kind: str, state: Mapping[str, Any]) -> NotebookNode | None:
    """None for a widget that shows nothing of its own, or what must not be published."""
    description = state.get("description") or ""
    value = state.get("value")
    if (options := state.get("_options_labels")) and (index := state.get("index")) is not None:
        value = ", ".join(options[each] for each in index) if isinstance(index, list) else options[index]
    label = f"{description}: " if description else ""
    if kind in ("PasswordModel", "FileUploadModel"):
        return None
    if kind in ("HTMLModel", "HTMLMathModel"):
        markup = state.get("value", "")
        return _display(unescape(re.sub("<[^<>]*>", "", markup)), markup)
    if kind in ("IntProgressModel", "FloatProgressModel"):
        share = _share_of(state)
        bar = f'<progress value="{share:.3f}"></progress>'
        return _display(f"{label}|{'#' * round(10 * share):10}|", escape(label) + bar)
    if kind == "ButtonModel":
        return _display(f"[{description}]", f"<button disabled>{escape(description)}</button>")
    if value is None:
        return None
    text = f"{label}{value}"
    if kind == "CheckboxModel":
        box = f'<input type="checkbox" disabled{" checked" if value else ""}>'
        return _display(text, f"<div>{box} {escape(description)}</div>")
    if kind in ("IntSliderModel", "FloatSliderModel"):
        slider = f'<input type="range" value="{100 * _share_of(state):.0f}" style="vertical-align:middle" disabled>'
        return _display(text, f"<div>{escape(label)}{slider} {escape(str(value))}</div>")
    return _display(text, f"<div>{escape(text)}</div>")


def _share_of(state: Mapping[str, Any]) -> float:
    low = state.get("min", 0)
    return (state.get("value", 0) - low) / ((state.get("max", 100) - low) or 1)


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
        kind = str(match.lastgroup)
        if kind == "code" or not (url := _data_url(unescape(match[kind].strip("<>\"'")), folder)):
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
