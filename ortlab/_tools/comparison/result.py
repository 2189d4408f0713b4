"""What `compare` returns, and the versioned JSON file that it is saved as."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from pydantic import ConfigDict, TypeAdapter, ValidationError

from ortlab._base.files import Destination, starts_with
from ortlab._tools.views.document import Displayable, Document, side_by_side

from .findings import Entry, Findings, Speedup, typical
from .headlines import summarize
from .plots import draw_all
from .summary import document_of

_FORMAT = "ortlab comparison"
_VERSION = 1
# Strict JSON has no infinity, and an error or a loss can be one. Only a tuple's adapter takes a config.
_ADAPTER = TypeAdapter(tuple[Findings], config=ConfigDict(ser_json_inf_nan="strings"))


class Comparison(Displayable):
    """The result of `ortlab.compare`. It displays itself, and holds no model and no tensor.

    result = ortlab.compare(model, (x,))
    pandas.DataFrame(result.rows)
    result.figures["timeline"].savefig("timeline.pdf")
    result.save("laptop.json")
    ortlab.Comparison.load("laptop.json")
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def summary(self) -> list[str]:
        """Is it the same, is it faster, where is the memory, and what to switch on: a few sentences each."""
        return [str(answer) for answer in summarize(self._findings)]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One dict for each contender, plain PyTorch first. Times are in seconds and sizes in bytes."""
        plain = self._findings.entries[0]
        blank = dict.fromkeys(_measured(plain, plain))
        return [
            {"name": entry.name, "error": entry.error, **(blank if entry.error else _measured(plain, entry))}
            for entry in self._findings.entries
        ]

    @property
    def figures(self) -> dict[str, Figure]:
        """New figures, of those that have data: time, memory, timeline, recompute, modules, sweep and training."""
        return draw_all(self._findings)

    @property
    def environment(self) -> dict[str, str]:
        """The versions and hardware that it was measured on."""
        return dict(self._findings.environment)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write everything, samples included, as versioned JSON. Only `force` replaces a file of another kind."""
        destination = Destination(path, "Comparison.save", starts_with(rf'\{{\s*"format": "{_FORMAT}"'), force=force)
        (content,) = json.loads(_ADAPTER.dump_json((self._findings,)))
        destination.write(json.dumps({"format": _FORMAT, "version": _VERSION, **content}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Comparison":
        """Read what `save` wrote. This needs no model and does not import torch."""
        path = Path(path)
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
        return cls(findings)

    def _document(self) -> Document:
        return document_of(self._findings, lambda: side_by_side(self.figures))


def _measured(plain: Entry, entry: Entry) -> dict[str, Any]:
    gain = Speedup(plain.samples, entry.samples)
    memory = entry.memory
    row: dict[str, Any] = {
        "step_seconds": typical(entry.samples),
        "forward_seconds": typical(entry.samples, "forward"),
        "backward_seconds": typical(entry.samples, "backward"),
        "first_call_seconds": entry.first_seconds,
        "speedup": gain.ratio,
        "speedup_low": gain.low,
        "speedup_high": gain.high,
        "speed": None if entry is plain else gain.verdict,
        "peak_bytes": memory and memory.peak,
        "weight_bytes": memory and memory.weights,
        "gradient_bytes": memory and max(moment.gradients for moment in memory.timeline),
        "activation_bytes": memory and memory.activations,
        "kept_bytes": memory and memory.kept,
        "pool_bytes": memory and memory.pool,
        "ort_share": entry.ort_share,
        "provider": entry.provider,
        "agreement": entry.agreement and entry.agreement.verdict,
    }
    for group in "outputs", "gradients", "buffers":
        difference = entry.agreement.differences.get(group) if entry.agreement else None
        row[f"{group.removesuffix('s')}_error"] = difference and difference.relative
        row[f"{group.removesuffix('s')}_error_at"] = difference and difference.where
    return row | {
        "samples": [asdict(sample) for sample in entry.samples],
        "modules": [asdict(module) for module in entry.modules],
        "sweep": [asdict(point) for point in entry.sweep],
        "losses": list(entry.losses),
    }
