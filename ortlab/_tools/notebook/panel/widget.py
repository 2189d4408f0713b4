"""The panel itself: after each change it redraws what is predicted, and then measures."""

from dataclasses import replace
from html import escape
from importlib.resources import files
from typing import Any

import ipywidgets as widgets

from ortlab._step.plans import CurvePoint, Spec
from ortlab._step.units import format_seconds
from ortlab._tools.comparison.experiment import one_line
from ortlab._tools.comparison.progress import Progress, observing_builds
from ortlab._tools.comparison.show.style import png
from ortlab._tools.inspection import set_recompute
from ortlab._tools.notebook.graph import Graph
from ortlab._tools.notebook.graph_widget import GraphWidget

from . import readouts
from .controls import Controls, close_all, styled
from .trials import Mode, Point, Trials
from .worker import Job, Worker

_OPENING_SECONDS = 4.0  # points measured by then are in the picture for readers without a kernel
_LINGER_SECONDS = 0.4  # a setting that is left sooner is never measured


class Panel(widgets.VBox):
    _is_open = False

    def __init__(self, trials: Trials) -> None:
        self._trials, self._mode = trials, trials.first_mode
        self._prediction = trials.predict(self._mode)
        self._trail: list[Point] = []
        self._curves: dict[Mode, tuple[CurvePoint, ...]] = {}
        self._requests: list[Spec] = []  # appended to by clicks, possibly on another thread
        self._choosing, self._measures = False, True
        self._worker = Worker()
        self._controls = Controls(self._mode, self._restart, self._request)
        super().__init__(self._lay_out())
        self.add_class("ortlab-panel")
        with Progress("Measuring", visible=True) as progress:
            progress.advance("plain PyTorch, then ORT", 0)
            self._worker.start(self._reporting_errors(self._open()), head_start=_OPENING_SECONDS)
        trials.state.engine.listeners.append(self._follow)
        self._is_open = True

    def _lay_out(self) -> list[widgets.Widget]:
        names = "status", "error", "stash", "code", "table", "table"
        self._status, self._error, self._stash, self._code, self._points, self._log = (
            styled(widgets.HTML(), name) for name in names
        )
        self._plot = styled(widgets.Image(value=png(readouts.draw_trail([], self._mode, (), None))), "plot")
        self._graph = GraphWidget(self._prediction.step, height=440, timed=lambda: self._trials.profile(self._mode))
        self._folds = widgets.Accordion([self._points, self._log])
        style = files(__package__).joinpath("panel.css").read_text(encoding="utf-8")
        side = styled(widgets.VBox([self._controls.recompute, self._stash]), "side")
        return [
            widgets.HTML(f"<style>{style}</style>", layout={"display": "none"}),
            styled(widgets.HBox([*self._controls.toggles, self._status]), "modes"),
            self._error,
            styled(widgets.HBox([side, self._plot]), "body"),
            self._code,
            self._graph,
            self._folds,
        ]

    def _request(self, spec: Spec) -> None:
        self._requests.append(spec)
        self._restart()

    def _restart(self, measures: bool = True) -> None:
        self._measures = measures
        self._say("updating")
        self._worker.start(self._reporting_errors(self._respond()))

    def _follow(self) -> None:
        """All panels of a model follow a choice made elsewhere, but only the newest spends time measuring it."""
        if not self._choosing:
            owners = [getattr(listener, "__self__", None) for listener in self._trials.state.engine.listeners]
            panels = [owner for owner in owners if isinstance(owner, Panel)]
            self._restart(measures=self is panels[-1] and not any(panel._choosing for panel in panels))

    def _reporting_errors(self, job: Job) -> Job:
        self._error.value = ""
        try:
            while True:
                with observing_builds(lambda message: self._say(message or "measuring")):
                    pause = next(job)
                yield pause
        except StopIteration:
            pass
        except Exception as error:
            self._error.value = f'<div role="alert">{escape(one_line(error))}</div>'
        self._show_tables()
        self._say(None)

    def _open(self) -> Job:
        self._show()
        self._say("measuring")
        plain = replace(self._mode, ort=False)
        self._trail.append((yield from self._trials.measure(plain)))
        self._show_plot(predicted=self._prediction.step.stashed_bytes)
        yield from self._measure()

    def _respond(self) -> Job:
        mode = self._controls.mode
        try:
            self._apply_request()
        finally:  # after a refusal too, so that the controls go back to what holds
            self._prediction, self._mode = self._trials.predict(mode), mode
            self._show()
        if self._measures:
            self._say("measuring")
            yield None
            self._show_plot(predicted=self._prediction.step.stashed_bytes)
            yield _LINGER_SECONDS
            yield from self._measure()

    def _apply_request(self) -> None:
        requests, self._requests = self._requests, []
        if requests:
            self._choosing = True
            try:
                set_recompute(self._trials.wrapped, requests[-1])
            finally:
                self._choosing = False

    def _measure(self) -> Job:
        self._trail.append((yield from self._trials.measure(self._mode)))
        self._show_plot()
        if self._mode.recomputes and self._mode not in self._curves:
            yield None
            self._curves[self._mode] = self._trials.curve(self._mode)
            self._show_plot()

    def _show(self) -> None:
        if not self._requests:  # a newer click must not be undone
            self._controls.show(self._trials.spec, self._prediction)
        self._stash.value = readouts.stash_html(self._mode, self._prediction)
        self._code.value = f"<code>{escape(readouts.code_line(self._trials.wrapped, self._trials.spec))}</code>"
        self._graph.show(self._prediction.step)
        self._show_tables()

    def _show_plot(self, predicted: int | None = None) -> None:
        curve = self._curves.get(self._mode, ())
        self._plot.value = png(readouts.draw_trail(self._trail, self._mode, curve, predicted))

    def _show_tables(self) -> None:
        log = self._trials.state.transitions
        rows = [(each.reason, ", ".join(each.needed), format_seconds(each.seconds)) for each in log]
        self._log.value = readouts.table_html([("what changed", "what was built", "cost"), *rows])
        self._points.value = readouts.table_html(readouts.trail_rows(self._trail))
        self._folds.titles = f"Measured points ({len(self._trail)})", f"Transitions ({len(log)})"

    def _say(self, activity: str | None) -> None:
        if activity:
            self._status.value = f'<span class="op-busy">{escape(activity)}…</span>'
        elif self._trail and (point := self._trail[-1]).label == self._trials.label(self._controls.mode):
            self._status.value = readouts.point_html(len(self._trail), point)
        else:
            self._status.value = ""

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._worker.stop()
            listeners = self._trials.state.engine.listeners
            listeners[:] = [listener for listener in listeners if listener != self._follow]
            for child in self.children:
                close_all(child)
            del self._trials
        super().close()

    def __repr__(self) -> str:
        if not self._is_open:
            return "a closed ortlab panel"
        lines = [
            f"ortlab panel of {self._prediction.step.model} (the controls need a running kernel)",
            readouts.code_line(self._trials.wrapped, self._trials.spec),
            " ".join(readouts.stash_words(self._mode, self._prediction)),
        ]
        points = readouts.trail_rows(self._trail)[1:]
        return "\n".join(lines + ["{}. {}: {} a step, {} kept, {} at the peak".format(*row) for row in points])

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        if not self._is_open:
            return {"text/plain": repr(self)}
        pictures = [bytes(self._plot.value)] * bool(self._trail) + [Graph(self._prediction.step).png()]
        return super()._repr_mimebundle_(**kwargs) | {
            "text/plain": repr(self),
            "image/png": readouts.stacked(*pictures),
        }
