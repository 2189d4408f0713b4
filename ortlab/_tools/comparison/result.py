"""What `compare` returns."""

import os
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import storage
from .records import Findings
from .show.figures import draw_all
from .show.page import as_html
from .show.summary import summarize
from .show.table import as_rows, as_text


class Comparison:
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
        return [answer.text for answer in summarize(self._findings)]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One dict for each contender, plain PyTorch first. Times are in seconds and sizes in bytes."""
        return as_rows(self._findings)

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
        storage.write(self._findings, Path(path), force)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Comparison":
        """Read what `save` wrote. This needs no model and does not import torch."""
        return cls(storage.read(Path(path)))

    def __repr__(self) -> str:
        return as_text(self._findings)

    def _repr_html_(self) -> str:
        return as_html(self._findings)
