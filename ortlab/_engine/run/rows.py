"""Decides, call by call, whether to leave out rows that change nothing: padding in forward, and zeros in backward."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from cachetools import FIFOCache

from ortlab._base.nested import leaves, substitute
from ortlab._base.ort_internals import is_readable
from ortlab._base.torch_internals.tracing import has_saved_tensor_hooks
from ortlab._engine import providers
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.rows.backward import Skipping
from ortlab._engine.rows.forward import FEW_FLOPS, Packing
from ortlab._engine.rows.liveness import Marker, live_flags, live_indices, places_among
from ortlab._ir.dims import Bindings, evaluate

from .variant import MAX_SIZES, Sized

RunOperator = Callable[[Op, Callable[[Any], Any]], Any]  # given the operator, and what resolves its values and sizes
_WORTH_PACKING = 0.03  # share of the FLOPs that packing must spare
RowCounts = dict[sympy.Symbol, int]
_WORTH_SKIPPING = 0.1  # share of dead rows
_PROBED_COLUMNS = 5
_RUNS_BETWEEN_TRIES = 32


class RowPacker:
    """One for each program that has a packed form. Both forms give the same results."""

    def __init__(self, inputs: Sequence[Value], packing: Packing, run_operator: RunOperator) -> None:
        self._inputs = inputs
        self._packing = packing
        self._run_operator = run_operator
        self._activations = [value for value in inputs if value.meta and not value.resident]
        self._has_packed = False
        read = leaves([marker.operands for rows in packing.rows for marker in rows.live.markers], Value)
        self._follows_from_sizes = set(inputs).isdisjoint([*read, *(x for op in packing.prelude for x in op.operands)])
        self._flags_by_sizes = FIFOCache[tuple[int, ...], Sequence[torch.Tensor]](MAX_SIZES)

    def rows_to_pack(self, args: Sequence[Any], sizes: dict[Any, int]) -> list[torch.Tensor]:
        """The further inputs of the packed form, or none if this call is to run on all rows."""
        packing = self._packing
        bindings = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        values = dict(zip(self._inputs, args, strict=True))
        flops = evaluate(packing.flops, bindings)
        if flops < FEW_FLOPS or not all(is_readable(values[value]) for value in self._activations):
            return []

        try:
            flags = self._flags_by_sizes.get(key := tuple(sizes.values())) or self._live_flags(values, bindings)
        except (IndexError, RuntimeError):  # the form with all rows raises it in its turn
            return []
        if self._follows_from_sizes:
            self._flags_by_sizes[key] = flags
        found = [(live_indices(each), len(each)) for each in flags]
        for rows, (indices, _) in zip(packing.rows, found, strict=True):
            bindings[rows.count] = sympy.Integer(len(indices))
        is_dense = all(len(indices) == total for indices, total in found)
        pays = not is_dense and evaluate(packing.spared_flops, bindings) >= _WORTH_PACKING * flops
        self._has_packed |= pays
        # A dense batch among padded ones then builds nothing. Both runs of a checkpoint must decide alike, though.
        if not (pays or (self._has_packed and not has_saved_tensor_hooks())):
            return []
        return [
            each.to(rows.indices.device, non_blocking=True)
            for rows, (indices, total) in zip(packing.rows, found, strict=True)
            for each in (indices, places_among(indices, total))
        ]

    def _live_flags(self, values: dict[Value, Any], bindings: Bindings) -> Sequence[torch.Tensor]:
        """For each set of rows. They are fetched together, so that a GPU is waited for once."""

        def resolve(leaf: Value | sympy.Expr) -> Any:
            return values[leaf] if isinstance(leaf, Value) else evaluate(leaf, bindings)

        for op in self._packing.prelude:
            values[op.result] = self._run_operator(op, resolve)
        flags = []
        for rows in self._packing.rows:
            batch, length = (evaluate(size, bindings) for size in (rows.live.batch or 1, rows.live.length))
            own = (Marker(marker.mark, substitute(marker.operands, Value, resolve)) for marker in rows.live.markers)
            flags.append(live_flags(batch, length, own, rows.indices.device))
        return torch.cat(flags).to(providers.default().device).split([len(each) for each in flags])


class RowSkipper:
    """One for each runner that could skip. Either way the gradients are the same, so a wrong guess only costs time."""

    def __init__(self, skipping: Skipping) -> None:
        self.skipping = skipping
        self._runs_until_try = 0

    def seed_rows(self, sized: Sized) -> int | None:
        return None if self.skipping.seed_rows is None else sized.value_of(self.skipping.seed_rows)

    def is_worthwhile(self, seed: torch.Tensor, sized: Sized) -> bool:
        """Where the seed cannot show it, as that of a loss, the last runs are the guide."""
        rows = self.seed_rows(sized)
        if rows and _dead_rows(seed, rows) >= _WORTH_SKIPPING * rows:
            return True
        self._runs_until_try -= 1
        return not self.skipping.shows_in_seed and self._runs_until_try < 0

    def learn_from(self, counts: RowCounts, sized: Sized) -> None:
        """Only for the user's own gradients: those of a check are made up."""
        sets = self.skipping.sets
        has_paid = any(counts[live.count] <= (1 - _WORTH_SKIPPING) * sized.value_of(live.total) for live in sets)
        self._runs_until_try = 0 if has_paid else _RUNS_BETWEEN_TRIES


def _dead_rows(seed: torch.Tensor, rows: int) -> int:
    """An estimate, from a few columns."""
    words = seed.view(torch.int32 if seed.itemsize == 4 else torch.int16).numpy().reshape(rows, -1)
    probed = words[:, :: -(-words.shape[1] // _PROBED_COLUMNS)] << 1  # without the sign, which a zero may have
    return rows - int(np.count_nonzero(probed.any(1)))
