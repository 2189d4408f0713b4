"""The versioned JSON file of a comparison."""

import json
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ortlab._base.files import Destination, starts_with

from .records import Findings

_FORMAT = "ortlab comparison"
_VERSION = 1
# Strict JSON has no infinity, and an error or a loss can be one. Only a tuple's adapter takes a config.
_ADAPTER = TypeAdapter(tuple[Findings], config=ConfigDict(ser_json_inf_nan="strings"))


def write(findings: Findings, path: Path, force: bool) -> None:
    destination = Destination(path, "Comparison.save", starts_with(rf'\{{\s*"format": "{_FORMAT}"'), force=force)
    (content,) = json.loads(_ADAPTER.dump_json((findings,)))
    destination.write(json.dumps({"format": _FORMAT, "version": _VERSION, **content}))


def read(path: Path) -> Findings:
    try:
        content = json.loads(path.expanduser().read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a saved ortlab comparison")
    if (version := content.get("version")) != _VERSION:
        raise ValueError(f"{path} has format version {version!r}, and this ortlab reads version {_VERSION}")
    try:
        (findings,) = _ADAPTER.validate_python((content,))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{path} is damaged at {'.'.join(map(str, first['loc'][1:]))}: {first['msg']}") from None
    timed = findings.finished
    if not timed or timed[0].kind != "pytorch" or not all(entry.samples for entry in timed):
        raise ValueError(f"{path} is damaged: timed samples are missing")
    return findings
