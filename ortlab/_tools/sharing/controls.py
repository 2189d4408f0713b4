"""One control of ipywidgets as it stood: as text, and as HTML that cannot be moved."""

import html
import re
from collections.abc import Mapping
from typing import Any


def control_of(kind: str, state: Mapping[str, Any]) -> dict[str, str] | None:
    """None for a widget that shows nothing of its own, or what must not be published."""
    description, value = state.get("description") or "", _value_of(state)
    label = f"{description}: " if description else ""
    if kind in ("PasswordModel", "FileUploadModel"):
        return None
    if kind in ("HTMLModel", "HTMLMathModel"):
        markup = state.get("value", "")
        return _bundle(html.unescape(re.sub("<[^<>]*>", "", markup)), markup)
    if kind in ("IntProgressModel", "FloatProgressModel"):
        share = _share_of(state)
        bar = f'<progress value="{share:.3f}"></progress>'
        return _bundle(f"{label}|{'#' * round(10 * share):10}|", html.escape(label) + bar)
    if kind == "ButtonModel":
        return _bundle(f"[{description}]", f"<button disabled>{html.escape(description)}</button>")
    if value is None:
        return None
    text = f"{label}{value}"
    if kind == "CheckboxModel":
        box = f'<input type="checkbox" disabled{" checked" if value else ""}>'
        return _bundle(text, f"<div>{box} {html.escape(description)}</div>")
    if kind in ("IntSliderModel", "FloatSliderModel"):
        slider = f'<input type="range" value="{100 * _share_of(state):.0f}" style="vertical-align:middle" disabled>'
        return _bundle(text, f"<div>{html.escape(label)}{slider} {html.escape(str(value))}</div>")
    return _bundle(text, f"<div>{html.escape(text)}</div>")


def titles_of(state: Mapping[str, Any], chosen: int | None) -> dict[str, str] | None:
    """The titles of tabs or an accordion, with the open one in bold."""
    titles = dict(enumerate(state.get("titles", ()))) or state.get("_titles", {})  # the second in ipywidgets 7
    shown = [(title, int(at) == chosen) for at, title in titles.items() if title]
    marked = (f"<b>{html.escape(title)}</b>" if is_open else html.escape(title) for title, is_open in shown)
    return _bundle(" | ".join(title for title, _ in shown), f"<div>{' | '.join(marked)}</div>") if shown else None


def _value_of(state: Mapping[str, Any]) -> object:
    labels, index = state.get("_options_labels"), state.get("index")
    if labels and isinstance(index, int):
        return labels[index]
    if labels and isinstance(index, list):
        return ", ".join(labels[each] for each in index)
    return state.get("value")


def _share_of(state: Mapping[str, Any]) -> float:
    low = state.get("min", 0)
    return (state.get("value", 0) - low) / ((state.get("max", 100) - low) or 1)


def _bundle(text: str, markup: str) -> dict[str, str]:
    return {"text/plain": text, "text/html": markup}
