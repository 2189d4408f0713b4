"""`ortlab.graph`: the last step as a picture, a widget, a text tree or files."""

import copy
import sys
import weakref
from base64 import b64encode
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ortlab._base.errors import OrtlabError
from ortlab._step.step import Node, Region, Stage, Step
from ortlab._tools.views.graph.cards import COLORS, Color
from ortlab._tools.views.graph.outline import Outline
from ortlab._tools.views.graph.png import to_png
from ortlab._tools.views.graph.regions import checked_stage, find_region, regions_of
from ortlab._tools.views.graph.style import Theme
from ortlab._tools.views.graph.svg import Picture
from ortlab._tools.views.graph.text import to_text

if TYPE_CHECKING:
    import torch

    from .graph_widget import GraphWidget


def graph(
    wrapped: "torch.nn.Module", *, depth: int | None = None, module: str | None = None, color: Color = "engine"
) -> "Graph":
    """Show what ran in a wrapped model's last step, with forward and backward side by side.

    >>> ortlab.graph(model)
    >>> ortlab.graph(model, module="blocks.0", depth=2, color="stash").save("block.svg")

    `depth` is the number of levels to show; by default, as many as fit a laptop's screen. `module` keeps to one
    path of `named_modules()`. `color` is "engine", "stash" (bytes kept for backward) or "time" (by ORT's profiler).
    """
    from ortlab._tools.inspection import describe

    step = describe(wrapped, timed=color == "time")
    reference = weakref.ref(wrapped)  # an output that stays on screen must not keep the weights alive

    def timed() -> Step:
        if (model := reference()) is None:
            raise OrtlabError("The model has been deleted, so it cannot be timed.")
        return describe(model, timed=True)

    return Graph(step, depth=depth, module=module, color=color, timed=timed)


class Graph:
    """One step. A notebook shows it as a widget, and `print` as a text tree."""

    def __init__(
        self,
        step: Step,
        *,
        depth: int | None = None,
        module: str | None = None,
        color: Color = "engine",
        timed: Callable[[], Step] | None = None,
    ) -> None:
        if color not in COLORS:
            raise ValueError(f"color must be 'engine', 'stash' or 'time', not {color!r}")
        self._outline = Outline(step, depth=depth, module=module)
        self._color, self._timed = color, timed
        self._netron: tuple[Region, Stage] | None = None
        self._widget: GraphWidget | None = None

    @property
    def step(self) -> Step:
        return self._outline.step

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, visible or not: forward in the order they ran, then backward."""
        return self._outline.nodes

    @property
    def regions(self) -> Mapping[str, Region]:
        return regions_of(self.step, self.nodes)

    def svg(self, theme: Theme = "light") -> str:
        """The picture as it is expanded and coloured now. The theme "auto" follows the reader's system."""
        return self._picture().document(theme)

    def png(self, theme: Theme = "light") -> bytes:
        return to_png(self._picture(), theme, scale=2)

    def save(
        self,
        path: str | PathLike[str],
        *,
        theme: Theme = "light",
        stage: Stage | None = None,
        region: str | None = None,
    ) -> Path:
        """Write the picture (.svg, .png), the text tree (.txt), or one ORT region (.onnx).

        >>> ortlab.graph(model).save("block.onnx", region="blocks.0", stage="backward")

        `region` is a key of `.regions` or a module's path; by default it is the region that does most work.
        `stage` is "exported", "gradient", "optimized" (the default), "forward" or "backward".
        """
        path = Path(path).expanduser()
        match path.suffix.lower():
            case ".onnx":
                found, stage = self._region_at(region, stage)
                content = found.onnx(stage)
            case ".svg":
                content = self.svg(theme).encode()
            case ".png":
                content = self.png(theme)
            case ".txt":
                content = f"{self}\n".encode()
            case _:
                raise ValueError(f"cannot save {path.name!r}: the name must end in .svg, .png, .txt or .onnx")
        path.write_bytes(content)
        return path

    def netron(self, stage: Stage | None = None, region: str | None = None) -> "Graph":
        """This graph with Netron already open; the arguments are those of `save`.

        >>> ortlab.graph(model).netron("backward", "blocks.0")
        """
        opened = copy.copy(self)
        opened._outline, opened._widget = copy.copy(self._outline), None
        opened._netron = self._region_at(region, stage)
        return opened

    def __repr__(self) -> str:
        return to_text(self._outline)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The widget, and for a reader with no kernel its picture; an untrusted notebook shows only the PNG."""
        picture = self._picture()
        bundle: dict[str, Any] = {
            "text/plain": repr(self),
            "image/svg+xml": picture.document("light"),
            "image/png": b64encode(to_png(picture, "light", scale=1, tallest=4000)).decode(),
        }
        if _is_in_kernel():
            from .graph_widget import GraphWidget

            if self._widget is None:
                self._widget = GraphWidget(self._outline, color=self._color, timed=self._timed, netron=self._netron)
            view = {"version_major": 2, "version_minor": 1, "model_id": self._widget.model_id}
            bundle["application/vnd.jupyter.widget-view+json"] = view
        return bundle, {}

    def _picture(self) -> Picture:
        return Picture(self._outline, self._widget.color if self._widget else self._color)

    def _region_at(self, name: str | None, stage: Stage | None) -> tuple[Region, Stage]:
        region = find_region(self.step, self.nodes, name)
        return region, checked_stage(region, stage)


def _is_in_kernel() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
