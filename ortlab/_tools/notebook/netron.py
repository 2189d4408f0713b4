"""The installed Netron's own files, sent to the page so that it needs no port and no outside host."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources
from typing import Any

from ortlab._step.step import RegionInfo, Stage, Step, StepNode
from ortlab._tools.views.graph.regions import model_of, regions_of

from .outputs import packed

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
    files = netron_files(b"".join(models))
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


def netron_files(model: bytes) -> dict[str, str]:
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
