"""Decides, run by run, whether a backward pass skips the rows of its gradient that are zero."""

import numpy as np
import sympy
import torch

from ortlab._engine.rows.backward import Skipping

from .measuring import NodeValues
from .pipeline import Pipeline
from .variant import Sized

RowCounts = dict[sympy.Symbol, int]
_WORTHWHILE = 0.1  # share of dead rows
_PROBED_COLUMNS = 5
_RUNS_BETWEEN_TRIES = 32


class Skipper:
    """One for each runner that could skip. Either way the gradients are the same, so a wrong guess only costs time."""

    def __init__(self, skipping: Skipping, pipeline: Pipeline) -> None:
        self.skipping, self.pipeline = skipping, pipeline
        self._runs_until_try = 0

    def seed_rows(self, sized: Sized) -> int | None:
        return None if self.skipping.seed_rows is None else sized.value_of(self.skipping.seed_rows)

    def is_worthwhile(self, seed: torch.Tensor, sized: Sized) -> bool:
        """Where the seed cannot show it, as that of a loss, the last runs are the guide."""
        rows = self.seed_rows(sized)
        if rows and _dead_rows(seed, rows) >= _WORTHWHILE * rows:
            return True
        self._runs_until_try -= 1
        return not self.skipping.shows_in_seed and self._runs_until_try < 0

    def run(
        self, stash: list[torch.Tensor], sized: Sized, counts: RowCounts, values: NodeValues | None
    ) -> list[torch.Tensor]:
        """Gives the gradients, and puts into `counts` how many rows it worked on."""
        results, sets = self.pipeline.run(stash, sized.table, values), self.skipping.sets
        counts.update({live.count: int(count) for live, count in zip(sets, results[-len(sets) :], strict=True)})
        return results[: -len(sets)]

    def learn_from(self, counts: RowCounts, sized: Sized) -> None:
        """Only for the user's own gradients: those of a check are made up."""
        sets = self.skipping.sets
        has_paid = any(counts[live.count] <= (1 - _WORTHWHILE) * sized.value_of(live.total) for live in sets)
        self._runs_until_try = 0 if has_paid else _RUNS_BETWEEN_TRIES


def _dead_rows(seed: torch.Tensor, rows: int) -> int:
    """An estimate, from a few columns."""
    words = seed.view(torch.int32 if seed.itemsize == 4 else torch.int16).numpy().reshape(rows, -1)
    probed = words[:, :: -(-words.shape[1] // _PROBED_COLUMNS)] << 1  # without the sign, which a zero may have
    return rows - int(np.count_nonzero(probed.any(1)))
