"""Keeps the state of other libraries' widgets, such as tqdm's bars, in the notebook for `ortlab publish`.

JupyterLab saves only a widget's first text ("0%") unless it is set to save widget state. So a cell that shows a widget
gets one empty output more, whose metadata follows that state.
"""

import json
import sys
import threading
import uuid
from base64 import b64encode
from typing import Any

from .cells import close_with_cell, kernel_shell

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
KEPT_STATE = "ortlab_widget_state_1"

_PAUSE_SECONDS = 0.5
_MOST_CHARACTERS = 5_000_000
_PRIVATE = "PasswordModel", "FileUploadModel"
_SHOWN = (
    "children", "outputs", "value", "description", "min", "max", "index", "_options_labels", "format",
    "selected_index", "titles", "_titles",
)  # fmt: skip


class _Keeper:
    """The widgets of one run of a cell, and the output that holds their state."""

    def __init__(self, widgets: dict[str, Any], shell: Any) -> None:
        """`widgets` are by their ids, with None for those that are closed already."""
        self._roots, self._watched, self._publisher = widgets, set[Any](), shell.display_pub
        self._timer: threading.Timer | None = None
        self._transient = {"display_id": uuid.uuid4().hex}
        self._publisher.publish({}, self._metadata(), transient=self._transient)
        close_with_cell(self)

    def close(self) -> None:
        for widget in self._watched:
            widget.unobserve(self._changed)
        self._roots, self._watched = {}, set()

    def _metadata(self) -> dict[str, Any]:
        models: dict[str, Any] = {name: {"state": {"children": []}} for name in self._roots}  # closed: shows nothing
        pending = list(self._roots.values())
        while pending:
            widget = pending.pop()
            if widget is None or widget.comm is None:
                continue
            if widget not in self._watched:
                self._watched.add(widget)
                widget.observe(self._changed)
            models[widget.model_id] = _model_of(widget)
            pending += getattr(widget, "children", ())
        text = json.dumps(models, default=str)
        return {KEPT_STATE: json.loads(text) if len(text) < _MOST_CHARACTERS else {}}

    def _changed(self, _change: object) -> None:
        if self._timer is None:
            self._timer = threading.Timer(_PAUSE_SECONDS, self._update)
            self._timer.daemon = True
            self._timer.start()

    def _update(self) -> None:
        self._timer = None
        if self._roots:
            self._publisher.publish({}, self._metadata(), transient=self._transient, update=True)


def _model_of(widget: Any) -> dict[str, Any]:
    """What it shows, in the form in which Jupyter saves a widget. A password or an upload is never written."""
    model: dict[str, Any] = {"model_name": widget._model_name, "state": {}}
    if widget._model_module.startswith("@jupyter-widgets/") and widget._model_name not in _PRIVATE:
        state = model["state"] = widget.get_state([key for key in widget.keys if key in _SHOWN])
        if isinstance(state.get("value"), bytes | memoryview):
            model["buffers"] = [{"data": b64encode(state.pop("value")).decode()}]
    return model


class _WidgetWatcher:
    """Notes which widgets the running cell displays."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._shown = shell, list[str]()

    def note(self, message: dict[str, Any]) -> dict[str, Any]:
        if view := message["content"].get("data", {}).get(WIDGET_VIEW):
            self._shown.append(view["model_id"])
        return message

    def finish_cell(self, result: Any) -> None:
        names, self._shown = self._shown, []
        if (ipywidgets := sys.modules.get("ipywidgets")) is None:
            return
        if isinstance(value := getattr(result, "result", None), ipywidgets.Widget) and value.comm:
            names.append(value.model_id)
        find = ipywidgets.widget_serialization["from_json"]  # gives the name back if that widget is closed
        found = {name: find(f"IPY_MODEL_{name}", None) for name in names}
        others = {name: each for name, each in found.items() if not type(each).__module__.startswith("ortlab.")}
        if others:
            _Keeper({name: None if isinstance(each, str) else each for name, each in others.items()}, self._shell)


def keep_widget_states() -> None:
    """Does nothing outside a Jupyter kernel, or a second time."""
    shell = kernel_shell()
    if shell is None or not hasattr(shell.display_pub, "register_hook"):
        return
    if not any(
        isinstance(getattr(each, "__self__", None), _WidgetWatcher) for each in shell.events.callbacks["post_run_cell"]
    ):
        watcher = _WidgetWatcher(shell)
        shell.display_pub.register_hook(watcher.note)
        shell.events.register("post_run_cell", watcher.finish_cell)
