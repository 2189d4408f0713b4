"""`ortlab.graph`: a step as an interactive picture, a still one, a text tree or files."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from html import escape
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from ortlab._base.errors import OrtlabError, whole_number
from ortlab._base.files import Destination, starts_with
from ortlab._step.plans import Spec
from ortlab._step.step import RegionInfo, Stage, Step, StepNode
from ortlab._step.units import printable
from ortlab._tools.views.graph.regions import find_region, model_of, regions_of
from ortlab._tools.views.graph.rendering import Still, View, stacked, text_of, with_software
from ortlab._tools.views.graph.scene import Scene, checked_module, nodes_within, scene_of
from ortlab._tools.views.graph.style import Color, Theme

from .kernel import kernel_shell
from .netron import pack_of_region, stored_netron
from .outputs import output_of, packed

if TYPE_CHECKING:
    from ortlab._tools.inspection import Subject

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><title>{title}</title></head>
<body style="max-width:1240px;margin:auto;padding:8px">{output}</body></html>
"""
NEEDS_VALUES = (
    "needs the step's values: run it under `with ortlab.record(values=True) as step:` or `%%ort_record --values`, "
    "and draw that step"
)


def graph(
    wrapped: "Subject", *, depth: int | None = None, module: str | None = None, color: Color = "engine"
) -> "StepGraph":
    """Show what ran in a wrapped model's last step, or in a recorded one, with forward and backward side by side.

    >>> ortlab.graph(model)
    >>> ortlab.graph(model, module="blocks.0", depth=2, color="stash").save("block.svg")

    `depth` is the number of levels to show; by default, as many as fit a laptop's screen. `module` keeps to one
    path of `named_modules()`. `color` is "engine", "stash" (bytes kept for backward) or "time" (by ORT's profiler);
    for a step that was recorded with values, it may be "activation" or "gradient" (their size, on a log scale).
    """
    from ortlab._tools.inspection import HeldStep, describe, last_step, recompute_of

    held = last_step(wrapped)
    step = describe(held, timed=color == "time")
    remark = ""
    if not isinstance(wrapped, HeldStep):
        held.inputs = ()  # an output that stays on screen must keep no tensor alive
        remark = pending_recompute(step, recompute_of(wrapped))
    timed = partial(describe, held, timed=True)
    return StepGraph(step, depth=depth, module=module, color=color, timed=timed, remark=remark)


def pending_recompute(step: Step, spec: Spec) -> str:
    """A sentence for a step that ran before its model's recompute spec was changed to this one."""
    if spec == step.recompute or not step.grad_enabled:
        return ""
    before, now = (each if isinstance(each, str) else " ".join(each) for each in (step.recompute, spec))
    return f"This step ran with recompute {before}. The model's new choice, {now}, shows after its next call."


class StepGraph:
    """One step, with what is expanded in it. A notebook shows it as a live picture, and `print` as a text tree."""

    def __init__(
        self,
        step: Step,
        *,
        depth: int | None = None,
        module: str | None = None,
        color: Color = "engine",
        timed: Callable[[], Step] | None = None,
        remark: str = "",
    ) -> None:
        """`timed` gives the step again with the times of its nodes. `remark` is a sentence to show above it."""
        self.step = step
        self._depth = None if depth is None else whole_number("depth", depth)
        self._module = checked_module(step, module)
        self._view: View = {"color": _checked_color(step, color)}  # in a notebook, it follows the reader's clicks
        self._timed = timed
        self._remark = remark
        self._netron: dict[str, Any] | None = None  # what the output holds of Netron

    @property
    def nodes(self) -> tuple[StepNode, ...]:
        """Every node, visible or not: forward in the order they ran, then backward."""
        return nodes_within(self.step, self._module)

    @property
    def regions(self) -> Mapping[str, RegionInfo]:
        return regions_of(self.step, self.nodes)

    def svg(self, theme: Theme = "light") -> str:
        """The picture as it is expanded and coloured now. The theme "auto" follows the reader's system."""
        return Still(self._scene, self._view, theme).svg

    def png(self, theme: Theme = "light") -> bytes:
        if theme == "auto":
            raise ValueError("a PNG cannot follow the reader's theme; choose 'light' or 'dark'")
        return with_software(Still(self._scene, self._view, theme).png(scale=2), "ortlab.graph")

    def save(
        self,
        path: str | PathLike[str],
        *,
        theme: Theme = "light",
        stage: Stage | None = None,
        region: str | None = None,
        netron: bool = False,
        force: bool = False,
    ) -> Path:
        """Write the interactive graph (.html), its picture (.svg, .png), the text tree (.txt), or one region (.onnx).

        >>> ortlab.graph(model).save("step.html")
        >>> ortlab.graph(model).save("block.onnx", region="blocks.0", stage="backward")

        The page needs no kernel and no network; `netron=True` puts Netron and the regions' models into it.
        `region` is a key of `.regions` or a module's path; by default it is the region that does most work.
        `stage` is "exported", "gradient", "optimized" (the default), "forward" or "backward".
        A file that is no saved graph is replaced only with `force=True`.
        """
        content: str | bytes
        match Path(path).suffix.lower():
            case ".html":
                graph_destination(path, force)  # a page with Netron takes seconds
                content = _PAGE.format(title=escape(self.step.model), output=self._html_without_kernel(netron))
            case ".onnx":
                content = model_of(*find_region(self.step, self.nodes, region, stage))
            case ".svg":
                content = self.svg(theme)
            case ".png":
                content = self.png(theme)
            case _:
                content = text_of(self._scene, self._view) + "\n"
        return graph_destination(path, force).write(content)

    def netron(self, stage: Stage | None = None, region: str | None = None) -> "StepGraph":
        """This graph with Netron already open, and stored in its output; the arguments are those of `save`.

        >>> ortlab.graph(model).netron("backward", "blocks.0")
        """
        found, stage = find_region(self.step, self.nodes, region, stage)
        opened = copy.copy(self)
        opened._netron = stored_netron(self.step, self.nodes) | {"opening": [found.id, stage]}
        return opened

    def __repr__(self) -> str:
        return printable(text_of(self._scene, self._view))

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._bundle(), {}

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if kernel_shell() is None:
            display(self._bundle(), raw=True)
            return
        from .link import KernelLink

        answers: dict[str, Callable[..., Any]] = {
            "view": lambda view: setattr(self, "_view", view),
            "time": self._scene_with_times,
            "netron": lambda key, stage: pack_of_region(self.step, key, stage),
        }
        display(KernelLink(answers, self._bundle))

    @cached_property
    def _scene(self) -> Scene:
        return scene_of(self.step, module=self._module, depth=self._depth, remark=self._remark)

    @property
    def _has_times(self) -> bool:
        return any(node.seconds is not None for node in self.step.nodes)

    def _scene_with_times(self) -> str:
        if self._timed and not self._has_times:
            timed = self._timed()
            if _fingerprint(timed) != _fingerprint(self.step):  # a later backward pass may skip rows, or run twice
                raise OrtlabError("This step went on after it was drawn, so it is no longer this one. Draw it again.")
            pairs = zip(self.step.nodes, timed.nodes, strict=True)
            self.step = replace(self.step, nodes=tuple(replace(node, seconds=twin.seconds) for node, twin in pairs))
            vars(self).pop("_scene", None)
        return packed(self._scene)

    def _bundle(self, link: str = "") -> dict[str, Any]:
        """The output as it stands. `link` is the id of its `KernelLink`."""
        still = Still(self._scene, self._view)
        png = stacked(still.png(scale=1, tallest=4000))
        content = {"kind": "graph", "scene": packed(self._scene), "view": self._view, "netron": self._netron}
        can_time = self._has_times or self._timed is not None
        return output_of(content | {"canTime": can_time}, png, still.text, link) | {"image/svg+xml": still.svg}

    def _html_without_kernel(self, with_netron: bool) -> str:
        alone = copy.copy(self)
        alone._timed = None
        if with_netron and not self._netron:
            alone._netron = stored_netron(self.step, self.nodes)
        return alone._bundle()["text/html"]


def graph_destination(path: str | PathLike[str], force: bool) -> Destination:
    """Where a graph is to be saved. Each format has its own sign of an earlier saved graph."""
    signs = {
        ".html": starts_with(r'<!DOCTYPE html>.{,300}<title>[^<]*</title></head>\s*<body[^>]*><div class="ortlab-'),
        ".svg": starts_with(r'<svg[^>]* class="og-(light|dark|auto)"'),
        ".png": starts_with(r"\x89PNG.{33}tEXtSoftware\0ortlab\.graph"),
        ".txt": starts_with(r"[^\n]*: (train|eval) · [^\n]*ward node[^\n]*\nforward( +stash +backward)?\n"),
        # Its IR version (field 1), its producer's name (2), and not that one's version (3), which an export has.
        ".onnx": starts_with(r"\x08.\x12\x06ortlab[^\x1a]"),
    }
    if (suffix := Path(path).suffix.lower()) not in signs:
        raise ValueError(f"cannot save {Path(path).name!r}: the name must end in .html, .svg, .png, .txt or .onnx")
    return Destination(path, "graph.save", signs[suffix], force=force)


def _checked_color(step: Step, color: Color) -> Color:
    if color not in get_args(Color):
        raise ValueError(f"color must be 'engine', 'stash', 'time', 'activation' or 'gradient', not {color!r}")
    if color in ("activation", "gradient") and not any(node.values for node in step.nodes):
        raise ValueError(f"color={color!r} {NEEDS_VALUES}")
    if color == "gradient" and not any(node.values for node in step.nodes if node.phase == "backward"):
        raise ValueError("color='gradient' needs a backward pass, and none ran while this step was recorded")
    return color


def _fingerprint(step: Step) -> list[tuple[object, ...]]:
    return [(node.id, node.op, node.shapes) for node in step.nodes]
