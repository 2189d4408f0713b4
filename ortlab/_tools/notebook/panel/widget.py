"""The panel itself: after each change it redraws what is predicted, and then measures."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch
import traitlets

from ortlab._capture.wrapping import transitions
from ortlab._step.plans import CurvePoint, Spec
from ortlab._tools.arguments import check_function
from ortlab._tools.comparison.experiment import one_line
from ortlab._tools.notebook.kernel import is_unattended, kernel_shell
from ortlab._tools.notebook.link import Bundle, KernelLink
from ortlab._tools.notebook.netron import pack_of_region
from ortlab._tools.notebook.outputs import output_of, packed
from ortlab._tools.progress import Progress, observing_builds
from ortlab._tools.views.document import png_url
from ortlab._tools.views.graph.rendering import Still, View, stacked
from ortlab._tools.views.graph.scene import scene_of

from . import readouts
from .trials import Mode, Point, Trials

Job = Iterator[float | None]  # yields wherever it may be abandoned, optionally with the seconds to wait

_GATHER_SECONDS = 0.05  # clicks this close together are one change
_BREATH_SECONDS = 0.02
_OPENING_SECONDS = 4.0  # the cell waits this long for the first points, and the rest are measured after it
_LINGER_SECONDS = 0.4  # a setting that is left sooner is never measured
_CHANGED = "The model has changed since these figures were made. Click any control to start again from it."


def panel(wrapped: torch.nn.Module, *, loss: Callable[[Any], torch.Tensor] | None = None) -> "Panel":
    """Live controls for modes and recompute, with the graph and a plot of measured memory against time.

        wrapped(x, y)
        ortlab.panel(wrapped)

    The experiments use the inputs of the last call, and leave the model's weights, gradients and mode alone.
    The recompute choice does apply to the model. `loss` is as in `compare`. `.close()` lets go of the model.
    """
    check_function("loss", loss)
    return Panel(Trials(wrapped, loss))


class _Worker:
    """Runs the panel's one job on the thread that runs the user's cells, and only while no cell is running.

    A kernel may deliver clicks on another thread, in the middle of the user's training loop.
    Going through the event loop of the cell that opened the panel keeps experiments and cells from ever overlapping.
    """

    def __init__(self) -> None:
        self.job: Job | None = None  # any other is abandoned
        self._loop: asyncio.AbstractEventLoop | None = None
        if not is_unattended():  # a program that runs a notebook leaves no time between cells
            with suppress(RuntimeError):
                self._loop = asyncio.get_running_loop()

    def start(self, job: Job, head_start: float = 0) -> None:
        """Abandons the job in progress. The new one runs here for `head_start` seconds or, with no loop, to its end."""
        self.job = job
        deadline = time.monotonic() + head_start
        with suppress(StopIteration):
            while self._loop is None or self._loop.is_closed() or time.monotonic() < deadline:
                next(job)
            self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._advance, job)

    def _advance(self, job: Job) -> None:
        if job is self.job:
            with suppress(StopIteration):
                asyncio.get_running_loop().call_later(next(job) or _BREATH_SECONDS, self._advance, job)


class Panel(KernelLink):
    """The kernel's half of a panel; panel.js shows its traits. It holds its model until it is closed."""

    facts = traitlets.Dict().tag(sync=True)
    scene = traitlets.Unicode().tag(sync=True)
    presets = traitlets.Dict().tag(sync=True)  # the facts and scene of each preset, for readers without a kernel
    trail = traitlets.Dict().tag(sync=True)
    status = traitlets.Dict().tag(sync=True)

    _open_panels: list["Panel"] = []  # oldest first

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._mode = self._wanted_mode = trials.first_mode
        self._prediction = trials.predict(self._mode)
        self._points: list[Point] = []
        self._curves: dict[Mode, tuple[CurvePoint, ...]] = {}
        self._presets: dict[Mode, dict[str, Any]] = {}
        self._requests: list[Spec] = []  # appended to by clicks, possibly on another thread
        self._newest_click = 0  # the page numbers them, and ignores facts from before its last
        self._answered_click = 0
        self._view: View = {"color": "engine"}
        self._plot = b""
        self._error = ""
        self._serials = count()
        self._choosing = False
        self._has_page = False
        self._worker = _Worker()
        answers: dict[str, Callable[..., Any]] = {
            "mode": self._want,
            "choose": self._request,
            "view": self._take_view,
            "time": lambda: packed(scene_of(self._prediction.timed())),
            "netron": lambda key, stage: pack_of_region(self._prediction.step, key, stage),
        }
        super().__init__(answers, self._bundle)
        self._open_panels.append(self)
        trials.engine.listeners.append(self._follow)
        if shell := kernel_shell():
            shell.events.register("post_run_cell", self._check_model)
        try:
            self._show()
            with Progress("Measuring", "plain PyTorch, then the wrapped model"):
                self._worker.start(self._reporting_errors(self._open()), head_start=_OPENING_SECONDS)
        except BaseException:  # a Ctrl-C must not leave a panel that nobody can close
            self.close()
            raise
        self.markup = self._bundle(self.identity)["text/html"]  # so that it can be put into a box of ipywidgets

    def _want(self, mode: dict[str, Any], click: int = 0) -> None:
        self._wanted_mode = Mode(**mode)
        self._restart(click)

    def _request(self, spec: str | list[str], click: int = 0) -> None:
        self._requests.append(spec if isinstance(spec, str) else tuple(spec))
        self._restart(click)

    def _take_view(self, view: View) -> None:
        self._view = view
        self._has_page = True

    def _restart(self, click: int = 0, measures: bool = True) -> None:
        self._newest_click = max(self._newest_click, click)
        self._worker.start(self._reporting_errors(self._respond(measures)))

    def _follow(self) -> None:
        """All panels of a model follow a choice made elsewhere, but only the newest spends time measuring it."""
        if not self._choosing:
            panels = [panel for panel in self._open_panels if panel._trials.wrapped is self._trials.wrapped]
            self._restart(measures=self is panels[-1] and not any(panel._choosing for panel in panels))

    def _check_model(self, _result: object = None) -> None:
        """Any cell may change the model, or give its name to another."""
        code = readouts.code_line(self._trials, self._mode, self._prediction.spec)
        if (code, self._trials.has_changed) != (self.facts["code"], self.facts["isStale"]):
            self._show_facts()
            self.store()

    def _reporting_errors(self, job: Job) -> Job:
        self._error = ""
        try:
            while True:
                with observing_builds(lambda message: self._say(message or "measuring")):
                    pause = next(job)
                yield pause
        except StopIteration:
            pass
        except Exception as error:
            self._error = one_line(error)
            if self._answered_click == self._newest_click:
                self._wanted_mode = self._mode
            self._show_facts()
        self._show_trail()
        self._say("")
        if not self._has_page:  # a page asks for this itself, when no control is being held
            self.store()

    def _open(self) -> Job:
        self._say("measuring")
        self._show_presets()
        yield from self._measure()

    def _respond(self, measures: bool) -> Job:
        self._say("updating")
        self._answered_click = self._newest_click  # first, since another may come at any moment
        mode = self._wanted_mode
        if self._trials.has_changed:
            self._points = []
            self._plot = b""
        if self._trials.catch_up():
            self._curves.clear()
            self._presets.clear()
        requests, self._requests = self._requests, []
        try:
            if requests:
                self._choosing = True
                self._trials.choose(requests[-1], mode)
        finally:  # a refusal stands beside the figures that it speaks of
            self._choosing = False
            self._prediction = self._trials.predict(mode)
            self._mode = mode
            self._show()
        yield None
        self._show_presets()
        if measures:
            self._say("measuring")
            self._show_plot(predicted=self._prediction.step.stashed_bytes)
            yield _LINGER_SECONDS
            yield from self._measure()

    def _measure(self) -> Job:
        """A trail begins with plain PyTorch."""
        for mode in dict.fromkeys([self._mode if self._points else replace(self._mode, ort=False), self._mode]):
            point = yield from self._trials.measure(mode)
            if self._trials.has_changed:  # by a cell between two experiments
                return
            self._points.append(point)
            self._show_plot(predicted=None if mode == self._mode else self._prediction.step.stashed_bytes)
        if self._mode.recomputes and self._mode not in self._curves:
            yield None
            self._curves[self._mode] = self._trials.curve(self._mode)
            self._show_plot()

    def _show(self) -> None:
        self._scene = scene_of(self._prediction.step)
        with self.hold_sync():
            self.scene = packed(self._scene)
            self.presets = self._presets.get(self._mode, {})
            self._show_facts()
            self._show_trail()

    def _show_facts(self) -> None:
        is_stale = self._trials.has_changed
        self.facts = readouts.facts_of(self._trials, self._mode, self._prediction) | {
            "error": _CHANGED if is_stale else self._error,
            "isStale": is_stale,
            "click": self._answered_click,
            "serial": next(self._serials),
        }

    def _show_presets(self) -> None:
        mode = self._mode
        if mode.recomputes and mode not in self._presets:
            predictions = {name: self._trials.predict(mode, name) for name in readouts.PRESETS}
            self.presets = self._presets[mode] = {
                name: {"facts": readouts.facts_of(self._trials, mode, each), "scene": packed(scene_of(each.step))}
                for name, each in predictions.items()
            }

    def _show_plot(self, predicted: int | None = None) -> None:
        if self._points:
            self._plot = readouts.trail_png(self._points, self._mode, self._curves.get(self._mode, ()), predicted)
        self._show_trail()

    def _show_trail(self) -> None:
        tables = readouts.tables_of(self._points, transitions(self._trials.wrapped))
        self.trail = {"plot": png_url(self._plot) if self._plot else "", **tables}

    def _say(self, activity: str) -> None:
        is_current = self._points and self._points[-1].label == self._trials.label(self._mode)
        point = readouts.point_words(len(self._points), self._points[-1]) if is_current else ""
        self.status = {"activity": activity, "point": point, "serial": next(self._serials)}

    def _bundle(self, link: str = "") -> Bundle:
        if self not in self._open_panels:
            return {"text/plain": repr(self)}
        graph = Still(self._scene, self._view).png(scale=1.5, tallest=4000)
        png = stacked(self._plot, graph) if self._plot else stacked(graph)
        traits = {name: getattr(self, name) for name in ("facts", "scene", "presets", "trail", "status")}
        return output_of({"kind": "panel", "view": self._view, **traits}, png, repr(self), link)

    def close(self) -> None:
        if self in self._open_panels:
            self._open_panels.remove(self)
            self._worker.job = None
            self._trials.engine.listeners.remove(self._follow)
            if shell := kernel_shell():
                shell.events.unregister("post_run_cell", self._check_model)
            del self._trials
            super().close()

    def __repr__(self) -> str:
        if self not in self._open_panels:
            return "a closed ortlab panel"
        return readouts.as_text(self._prediction.step.model, self.facts, self._points)

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return self._bundle()
