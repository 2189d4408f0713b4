"""The toggles, presets, slider and checkboxes."""

import html
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from ortlab._step.plans import Plan, Spec
from ortlab._step.units import format_bytes, format_seconds

from .trials import Mode, Prediction

_PRESETS = {
    "off": "Keep everything that backward needs",
    "cheap": "Rebuild what needs no matrix product or convolution",
    "layers": "Keep only the inputs of each block",
}


def styled(widget: Any, name: str) -> Any:
    return widget.add_class(f"op-{name}")


class Controls:
    """Reports what the user does, but not what `show` does."""

    def __init__(self, mode: Mode, on_mode: Callable[[], None], on_spec: Callable[[Spec], None]) -> None:
        self._on_spec = on_spec
        self._showing = threading.local()  # clicks may arrive on another thread while `show` runs
        self.training = _toggle({"train": True, "eval": False}, mode.training)
        self.gradients = _toggle({"gradients": True, "no_grad": False}, mode.gradients)
        self.engine = _toggle({"ORT": True, "PyTorch": False}, mode.ort)
        self.toggles = self.training, self.gradients, self.engine
        for toggle in self.toggles:
            toggle.observe(lambda _: on_mode(), "value")

        self.presets = widgets.ToggleButtons(options=list(_PRESETS), value=None, tooltips=list(_PRESETS.values()))
        self.presets.observe(lambda change: self._chose(change.new), "value")
        self.budget = widgets.IntSlider(100, min=1, max=100, continuous_update=False, description="budget, %")
        self.budget.observe(lambda change: self._chose(f"{change.new}%"), "value")
        self.checkboxes: dict[str, widgets.Checkbox] = {}
        self._figures: dict[str, widgets.HTML] = {}
        self._list = styled(widgets.VBox(), "plans")
        title = styled(widgets.HTML("Recompute"), "title")
        self.recompute = widgets.VBox([styled(widgets.HBox([title, self.presets]), "row"), self.budget, self._list])

    @property
    def mode(self) -> Mode:
        return Mode(*(toggle.value for toggle in self.toggles))

    def show(self, spec: Spec, prediction: Prediction) -> None:
        self._showing.now = True
        try:
            self.presets.value = spec if spec in _PRESETS else None
            if summary := prediction.summary:
                asked = isinstance(spec, str) and spec.endswith("%") and spec[:-1].isdigit()
                share = summary.stash_bytes / summary.stash_bytes_off if summary.stash_bytes_off else 1
                self.budget.value = int(str(spec)[:-1]) if asked else round(100 * share)
                self._show_plans(prediction.plans)
            for control in self.presets, self.budget, *self.checkboxes.values():
                control.disabled = summary is None
            (self.recompute.remove_class if summary else self.recompute.add_class)("op-idle")
        finally:
            self._showing.now = False

    def _show_plans(self, plans: Sequence[Plan]) -> None:
        if {plan.name for plan in plans} != self.checkboxes.keys():  # otherwise rows stay put under the pointer
            for row in self._list.children:
                close_all(row)
            self.checkboxes = {plan.name: self._checkbox(plan) for plan in plans}
            self._figures = {plan.name: styled(widgets.HTML(), "saving") for plan in plans}
            self._list.children = [widgets.HBox([box, self._figures[name]]) for name, box in self.checkboxes.items()]
        for plan in plans:
            self.checkboxes[plan.name].value = plan.enabled
            where = html.escape(", ".join(plan.modules[:4]) + ", …" * (len(plan.modules) > 4))
            self._figures[plan.name].value = (
                f'<span title="{where}">×{plan.count}</span><b>−{format_bytes(plan.saved_bytes)}</b>'
                f'<span title="estimated">+{format_seconds(plan.extra_seconds)}</span>'
            )

    def _checkbox(self, plan: Plan) -> widgets.Checkbox:
        box = widgets.Checkbox(plan.enabled, description=plan.name, tooltip=plan.name, indent=False)
        box.observe(lambda _: self._chose(self._checked() or "off"), "value")
        return box

    def _checked(self) -> tuple[str, ...]:
        return tuple(name for name, box in self.checkboxes.items() if box.value)

    def _chose(self, spec: Spec | None) -> None:
        if spec is not None and not getattr(self._showing, "now", False):
            self._on_spec(spec)


def close_all(widget: widgets.Widget) -> None:
    for child in getattr(widget, "children", ()):
        close_all(child)
    widget.close()


def _toggle(options: dict[str, bool], value: bool) -> widgets.ToggleButtons:
    return widgets.ToggleButtons(options=list(options.items()), value=value)
