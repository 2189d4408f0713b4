"""The installed Netron's own files, sent through the widget so that it needs no port and no outside host."""

import json
from functools import cache
from importlib import resources
from typing import Any

MOST_NODES = 3000  # Netron lays out in the page's own thread
_SCRIPTS = (
    "base", "browser", "dagre", "flatbuffers", "grapher", "json", "onnx", "onnx-proto", "protobuf", "tar", "text",
    "view", "xml", "zip",
)  # fmt: skip


def netron_files(model: bytes) -> bytes:
    """JSON of the files that Netron needs to show this ONNX model, by name."""
    names = ["index.html", "grapher.css", *(f"{script}.js" for script in _SCRIPTS)]
    files = {name: _read(name) for name in names}
    # The manual of all operators is 6 MB. An operator's name occurs as plain bytes in a model that uses it.
    files["onnx-metadata.json"] = json.dumps([entry for entry in _manual() if entry["name"].encode() in model])
    return json.dumps(files).encode()


@cache
def _manual() -> list[dict[str, Any]]:
    entries = json.loads(_read("onnx-metadata.json"))
    return [{key: value for key, value in entry.items() if key != "examples"} for entry in entries]


def _read(name: str) -> str:
    return (resources.files("netron") / name).read_text(encoding="utf-8")
