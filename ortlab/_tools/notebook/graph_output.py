"""What a graph shows now, in each form that a notebook or a page takes."""

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import Any

from ortlab._base.errors import OrtlabError
from ortlab._step.step import Step
from ortlab._tools.views.graph.png import stacked, to_png
from ortlab._tools.views.graph.scene import Scene, nodes_within, scene_of
from ortlab._tools.views.graph.scripting import Still, View, still_of
from ortlab._tools.views.graph.style import Theme

from .cells import kernel_shell
from .graph_netron import pack_of_region, stored_netron
from .outputs import output_html, packed

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><title>{title}</title></head>
<body style="max-width:1240px;margin:auto;padding:8px">{output}</body></html>
"""


@dataclass
class GraphOutput:
    """A step with what is expanded in it. While a notebook shows it, it follows the reader's clicks."""

    step: Step
    view: View = field(default_factory=lambda: {"color": "engine"})
    module: str = ""
    depth: int | None = None
    remark: str = ""
    timed: Callable[[], Step] | None = None  # gives the step again, with the times of its nodes
    netron: dict[str, Any] | None = None  # what the output holds of Netron

    @cached_property
    def scene(self) -> Scene:
        return scene_of(self.step, module=self.module, depth=self.depth, remark=self.remark)

    @property
    def has_times(self) -> bool:
        return any(node.seconds is not None for node in self.step.nodes)

    def still(self, theme: Theme = "light") -> Still:
        return still_of(self.scene, self.view, theme)

    def display(self) -> None:
        from IPython.display import display

        if kernel_shell() is None:
            display(self.bundle(), raw=True)
            return
        from .link import KernelLink

        answers: dict[str, Callable[..., Any]] = {
            "view": lambda view: setattr(self, "view", view),
            "time": self.scene_with_times,
            "netron": lambda key, stage: pack_of_region(self.step, key, stage),
        }
        display(KernelLink(answers, self.bundle))

    def bundle(self, link: str = "") -> dict[str, Any]:
        still = self.still()
        png = _small_png(still)
        content = self._content(self.netron, can_time=self.timed is not None)
        pictures = {"image/svg+xml": still.svg, "image/png": b64encode(png).decode()}
        return {"text/plain": still.text, "text/html": output_html(content, png, still.heading, link), **pictures}

    def html_without_kernel(self, with_netron: bool) -> str:
        still, netron = self.still(), self.netron
        if with_netron and not netron:
            netron = stored_netron(self.step, nodes_within(self.step, self.module))
        return output_html(self._content(netron, can_time=False), _small_png(still), still.heading)

    def page(self, with_netron: bool) -> str:
        return _PAGE.format(title=escape(self.step.model), output=self.html_without_kernel(with_netron))

    def scene_with_times(self) -> str:
        if self.timed and not self.has_times:
            timed = self.timed()
            if _fingerprint(timed) != _fingerprint(self.step):
                raise OrtlabError("The model's last step is no longer this one: run this cell again to see times.")
            self.step = timed
            vars(self).pop("scene", None)
        return packed(self.scene)

    def _content(self, netron: dict[str, Any] | None, *, can_time: bool) -> dict[str, Any]:
        content = {"kind": "graph", "scene": packed(self.scene), "view": self.view, "netron": netron}
        return content | {"canTime": can_time or self.has_times}


def _small_png(still: Still) -> bytes:
    return stacked(to_png(still, scale=1, tallest=4000))


def _fingerprint(step: Step) -> list[tuple[object, ...]]:
    return [(node.id, node.op, node.shapes) for node in step.nodes]
