"""The line between an output and the kernel that made it, for as long as that kernel lives."""

import os
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

import anywidget
import traitlets
from IPython.display import display

from ortlab._base.errors import OrtlabError

from .kernel import get_ipython, running_cell
from .outputs import WIDGET_VIEW, static

Bundle = dict[str, Any]
_links_by_cell: dict[str, WeakSet["KernelLink"]] = defaultdict(WeakSet)


class KernelLink(anywidget.AnyWidget):
    """A widget that is never displayed: it answers an output's questions, and keeps the stored output up to date.

    `bundle_for` gives the output as it stands, from the link's id. The link closes when its cell runs again.
    """

    _esm = static("link.mjs")
    identity = traitlets.Unicode().tag(sync=True)
    markup = traitlets.Unicode().tag(sync=True)  # the output's HTML, only where the link itself is displayed

    def __init__(self, answers: Mapping[str, Callable[..., Any]], bundle_for: Callable[[str], Bundle]) -> None:
        identity = uuid.uuid4().hex
        super().__init__(model_id=identity, identity=identity)
        self._answers = {**answers, "store": self.store}
        self._bundle_for = bundle_for
        self._publisher: Any = None  # that which displayed the output
        self._storing = threading.Lock()  # questions may arrive on a thread of their own
        self.on_msg(self._answer)
        if cell := running_cell():
            _links_by_cell[cell].add(self)
            get_ipython().events.register("pre_run_cell", _close_earlier_links)  # which takes a function only once

    def _ipython_display_(self) -> None:
        bundle = self._bundle_for(self.identity)
        if _hides_undisplayed_widgets():
            self.markup = bundle["text/html"]
            view = {"version_major": 2, "version_minor": 0, "model_id": self.identity}
            display(bundle | {WIDGET_VIEW: view}, raw=True)
        else:
            display(bundle, raw=True, display_id=self.identity)
            self._publisher = get_ipython().display_pub

    def store(self) -> None:
        """Replaces the output in the notebook, so that the saved file has it as it stands."""
        if self._publisher is None and not self.markup:
            return
        with self._storing:
            bundle = self._bundle_for(self.identity)
            if self.markup:
                self.markup = bundle["text/html"]
            if self._publisher:
                self._publisher.publish(bundle, transient={"display_id": self.identity}, update=True)

    def close(self) -> None:
        self._answers = {}
        self._publisher = None
        super().close()

    def _answer(self, _widget: object, question: dict[str, Any], _buffers: object) -> None:
        try:
            reply: dict[str, Any] = {"result": self._answers[question["action"]](*question["arguments"])}
        except Exception as error:  # raised in a widget's handler, it would reach only the log
            is_expected = isinstance(error, OrtlabError | ValueError)
            reply = {"error": str(error) if is_expected else f"{type(error).__name__}: {error}"}
        self.send({"number": question["number"], **reply})


def _close_earlier_links(_info: object = None) -> None:
    for link in _links_by_cell.pop(running_cell(), ()):
        link.close()


def _hides_undisplayed_widgets() -> bool:
    """Colab and VS Code load a widget only to display it. Jupyter loads every one."""
    in_vs_code = "__vsc_ipynb_file__" in getattr(get_ipython(), "user_ns", {})
    return in_vs_code or ("google.colab" in sys.modules and "COLAB_RELEASE_TAG" in os.environ)
