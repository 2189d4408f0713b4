"""The live rows of a call, and whether a backward pass leaves out the others."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ortlab._base.torch_internals.autograd import base_of
from ortlab._base.torch_internals.tracing import version
from ortlab._engine import providers
from ortlab._engine.partition.ops import Value
from ortlab._engine.rows.backward import Skipping

from .variant import Sized

RowCounts = dict[sympy.Symbol, int]
WORTH_SKIPPING = 0.1  # share of dead rows
_PROBED_COLUMNS = 5
_RUNS_BETWEEN_TRIES = 32
_DISTINCT_COUNTS = 64  # counts are rounded up, so that few sets of sizes occur


class Rows(NamedTuple):
    """The live ones among the rows of a call, with a few others to make up a round count."""

    indices: Tensor
    places: Tensor  # of each of all rows among them

    @classmethod
    def of(cls, flags: Tensor, keeps_dead_row: bool = False) -> "Rows":
        """A row that is left out has the place after the last or, with `keeps_dead_row`, that of a dead one."""
        is_kept = flags.numpy().copy()
        dead = np.flatnonzero(~is_kept)
        step = max(len(flags) // _DISTINCT_COUNTS, 2)
        count = len(flags) - len(dead)
        least = max(count + keeps_dead_row, 1)
        is_kept[dead[: least + -least % step - count]] = True
        indices = np.flatnonzero(is_kept)
        places = np.full(len(flags), dead[0] if keeps_dead_row and len(dead) else len(indices))
        places[indices] = np.arange(len(indices))
        return cls(torch.from_numpy(indices), torch.from_numpy(places))

    def to(self, device: torch.device) -> "Rows":
        """A copy from memory that is not pinned may wait for the device."""
        if self.indices.device == device:
            return self
        sources = self if self.indices.device != providers.default().device else map(Tensor.pin_memory, self)
        return Rows(*(each.to(device, non_blocking=True) for each in sources))


class Foresight:
    """The rows at which one call's gradients can be other than zero, as long as they all come from its loss.

    Its other results, such as logits, are watched. The call's own readers get an alias of each, so that autograd's
    hooks can tell, without reading a number, whether a result gets any gradient but the one from its alias.
    A hook of the user's may change that one unseen.
    """

    def __init__(self, rows: dict[Value, Rows], watched: Collection[Value]) -> None:
        self._rows = rows
        self._watched = watched
        self._holds = True

    def rows_of(self, value: Value) -> Rows | None:
        return self._rows.get(value) if self._holds else None

    def attend(self, value: Value, values: dict[Value, Any], skips: bool, results: dict[Value, Tensor]) -> None:
        """After a region has given the value. A watched one goes into `results`, and its alias takes its place."""
        result = values.get(value)
        if result is None or result.grad_fn is None:
            return
        if skips:
            own = result if base_of(result) is None else base_of(result)
            own.grad_fn.foreseen = partial(self.rows_of, value)
        if value in self._watched:
            results[value] = result
            values[value] = self._alias_of(result)

    def _alias_of(self, result: Any) -> Tensor:
        self._holds &= base_of(result) is None  # after a write to a view, gradients pass its node by
        alias = result.view_as(result)
        number = result.output_nr
        sent: list[tuple[Tensor, int]] = []

        def on_leaving(gradients: Sequence[Tensor | None], _: Any) -> None:
            sent[:] = [(each, version(each)) for each in gradients if each is not None]

        def on_arriving(gradients: Sequence[Tensor | None]) -> None:
            self._holds &= not any(map(_has_users_hook, handles))
            if (arrived := gradients[number]) is not None:
                self._holds &= any(each is arrived and version(each) == seen for each, seen in sent)
            sent.clear()

        alias.grad_fn.register_hook(on_leaving)
        with result.register_hook(Tensor.detach) as on_tensor:  # only to learn where the tensor's later hooks will be
            handles = on_tensor, result.grad_fn.register_prehook(on_arriving)
        return alias


def _has_users_hook(handle: RemovableHandle) -> bool:
    """Whether one is registered in the same place as the handle's."""
    functions = (getattr(hook, "func", hook) for hook in (handle.hooks_dict_ref() or {}).values())
    return not all(str(getattr(each, "__module__", "")).startswith("ortlab.") for each in functions)


class RowSkipper:
    """One for each runner that could skip. Either way the gradients are the same, so a wrong guess only costs time."""

    def __init__(self, skipping: Skipping) -> None:
        self.skipping = skipping
        self._runs_until_try = 0

    def seed_rows(self, sized: Sized) -> int | None:
        return None if self.skipping.seed_rows is None else sized.value_of(self.skipping.seed_rows)

    def is_worthwhile(self, seed: Tensor, sized: Sized, foreseen: Rows | None) -> bool:
        """Where the seed cannot show it, as that of a loss, the last runs are the guide."""
        rows = self.seed_rows(sized)
        if self.skipping.is_given_rows:
            return foreseen is not None and len(foreseen.places) == rows
        if rows and _dead_rows(seed, rows) >= WORTH_SKIPPING * rows:
            return True
        self._runs_until_try -= 1
        return not self.skipping.shows_in_seed and self._runs_until_try < 0

    def rows_in(self, seed: Tensor, sized: Sized) -> Rows:
        """For a check, which may wait for the device."""
        flags = seed.view(self.seed_rows(sized) or 1, -1).any(1)
        return Rows.of(flags.to(providers.default().device), keeps_dead_row=True)

    def learn_from(self, counts: RowCounts, sized: Sized) -> None:
        """Only for the user's own gradients: those of a check are made up."""
        sets = self.skipping.sets
        has_paid = any(counts[live.count] <= (1 - WORTH_SKIPPING) * sized.value_of(live.total) for live in sets)
        self._runs_until_try = 0 if has_paid else _RUNS_BETWEEN_TRIES


def _dead_rows(seed: Tensor, rows: int) -> int:
    """An estimate, from a few columns."""
    words = seed.view(torch.int32 if seed.itemsize == 4 else torch.int16).numpy().reshape(rows, -1)
    probed = words[:, :: -(-words.shape[1] // _PROBED_COLUMNS)] << 1  # without the sign, which a zero may have
    return rows - int(np.count_nonzero(probed.any(1)))
