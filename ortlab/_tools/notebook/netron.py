"""Netron inside the output of a cell. The installed package's files go to the page, so it needs no port and no host."""

import json
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources
from typing import Any

import onnx
from onnx import helper

from ortlab._step.blocks import paths_to
from ortlab._step.step import RegionInfo, Stage, Step, StepNode
from ortlab._step.units import printable
from ortlab._tools.views.document import muted, paragraph
from ortlab._tools.views.graph.regions import model_of, regions_of

from .outputs import packed, static

MOST_NODES = 3000  # Netron lays out in the page's own thread
_SCRIPTS = (
    "base", "browser", "dagre", "flatbuffers", "grapher", "json", "onnx", "onnx-proto", "protobuf", "tar", "text",
    "view", "xml", "zip",
)  # fmt: skip


def _pack(wanted: Iterable[tuple[RegionInfo, Stage]]) -> str:
    """Netron's files with these models, for netron.js. Equal models are there once."""
    models: dict[bytes, int] = {}
    places: dict[str, dict[Stage, int]] = {}
    for region, stage in wanted:
        places.setdefault(region.id, {})[stage] = models.setdefault(model_of(region, stage), len(models))
    files = _files_for(b"".join(models))
    return packed({"files": files, "models": [b64encode(model).decode() for model in models], "places": places})


def _fitting_regions(step: Step) -> set[str]:
    return {key for key, count in Counter(node.region for node in step.nodes).items() if key and count <= MOST_NODES}


def stored_netron(step: Step, nodes: Sequence[StepNode]) -> dict[str, Any]:
    """Netron with every stage of these nodes' regions, for an output whose readers have no kernel."""
    fitting = _fitting_regions(step)
    regions = [region for key, region in regions_of(step, nodes).items() if key in fitting]
    pack = _pack((region, stage) for region in regions for stage in region.stages)
    return {"regions": [region.id for region in regions], "pack": pack}


def pack_of_region(step: Step, key: str, stage: Stage) -> str:
    if key not in _fitting_regions(step):
        raise ValueError(f"This region has more than {MOST_NODES:,} nodes, which is Netron's limit. Save it as .onnx.")
    return _pack([(step.regions[key], stage)])


def _files_for(model: bytes) -> dict[str, str]:
    """The files that Netron needs to show this ONNX model, by name."""
    names = ["index.html", "grapher.css", *(f"{script}.js" for script in _SCRIPTS)]
    files = {name: _read(name) for name in names}
    # The manual of all operators is 6 MB. An operator's name occurs as plain bytes in a model that uses it.
    files["onnx-metadata.json"] = json.dumps([entry for entry in _manual() if entry["name"].encode() in model])
    return files


@cache
def _manual() -> list[dict[str, Any]]:
    entries = json.loads(_read("onnx-metadata.json"))
    return [{key: value for key, value in entry.items() if key != "examples"} for entry in entries]


def _read(name: str) -> str:
    return (resources.files("netron") / name).read_text(encoding="utf-8")


class NetronView:
    """The nodes of an exported file, or of one module in it, without the weights."""

    def __init__(self, outline: onnx.ModelProto, name: str, module: str | None) -> None:
        """A file with more nodes than Netron lays out in a page opens at its largest module that fits."""
        total = len(outline.graph.node)
        self.model = outline
        self.name = name
        self.caption = f"{name}: {total:,} nodes"
        if module is None and total <= MOST_NODES:
            return
        counts = Counter(each for node in outline.graph.node for each in _modules_around(node))
        fitting = [path for path, count in counts.most_common() if count <= MOST_NODES and path != "optimizer"]
        blocks = [path for path in fitting if path.rpartition(".")[2].isdigit()]
        shown = module or next(iter(blocks + fitting), "")
        if shown not in counts or counts[shown] > MOST_NODES:
            problem = f"has more than {MOST_NODES:,} nodes" if counts[shown] else "is no module with nodes in the file"
            raise ValueError(f"{shown!r} {problem}; try {', '.join((blocks + fitting)[:3]) or 'the Netron app'}")
        hint = "" if module else ". The whole is too large for a page; name another module to see that."
        self.model = _part(outline, shown)
        self.caption = f"{shown} in {name}: {counts[shown]:,} of {total:,} nodes{hint}"

    def __repr__(self) -> str:
        return printable(f"Netron on {self.caption}")

    def _repr_html_(self) -> str:
        model = self.model.SerializeToString()
        pack = packed({"files": _files_for(model), "model": b64encode(model).decode(), "name": self.name})
        start = f'showExported(document.currentScript.previousElementSibling, "{pack}");'
        script = "\n".join([static("netron.js"), start])
        waiting = muted("Netron shows here once the notebook is trusted.").html
        caption = paragraph(self.caption).html
        return f'{caption}<div class="ortlab-netron">{waiting}</div><script>{{\n{script}\n}}</script>'


def _modules_around(node: onnx.NodeProto) -> list[str]:
    """`blocks.0.mlp/backward/Gemm_7` lies in `blocks`, `blocks.0` and `blocks.0.mlp`."""
    match = re.match(r"(?!backward/|recompute/|sizes/)([^/ ]+)/", node.name)
    return paths_to(match[1]) if match else []


def _part(outline: onnx.ModelProto, module: str) -> onnx.ModelProto:
    graph = outline.graph
    nodes = [node for node in graph.node if module in _modules_around(node)]
    used = {name for node in nodes for name in (*node.input, *node.output)}
    inputs, outputs, constants, described = (
        [each for each in listed if each.name in used]
        for listed in (graph.input, graph.output, graph.initializer, graph.value_info)
    )
    part = helper.make_graph(nodes, module, inputs, outputs, constants, value_info=described)
    return helper.make_model(part, opset_imports=outline.opset_import, ir_version=outline.ir_version)
