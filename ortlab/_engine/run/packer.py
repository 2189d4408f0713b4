"""Decides, call by call, whether a trace runs in its packed form."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ortlab._base.nested import substitute
from ortlab._base.readable import is_readable
from ortlab._base.torch_internals.tracing import has_saved_tensor_hooks
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.rows.forward import FEW_FLOPS, Packing
from ortlab._engine.rows.liveness import Marker, live_indices, places_among
from ortlab._ir.dims import evaluate

RunOperator = Callable[[Op, Callable[[Any], Any]], Any]  # given the operator, and what resolves its values and sizes
_WORTHWHILE = 0.03  # share of the FLOPs that packing must spare


class Packer:
    """One for each program that has a packed form. Both forms give the same results."""

    def __init__(self, inputs: Sequence[Value], packing: Packing, run_operator: RunOperator) -> None:
        self._inputs, self._packing, self._run_operator = inputs, packing, run_operator
        self._activations = [value for value in inputs if value.meta and not value.resident]
        self._has_packed = False

    def rows_to_pack(self, args: Sequence[Any], sizes: dict[Any, int]) -> list[torch.Tensor]:
        """The further inputs of the packed form, or none if this call is to run on all rows."""
        packing, bindings = self._packing, {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        values, flops = dict(zip(self._inputs, args, strict=True)), evaluate(packing.flops, bindings)
        if flops < FEW_FLOPS or not all(is_readable(values[value]) for value in self._activations):
            return []

        def resolve(leaf: Value | sympy.Expr) -> Any:
            return values[leaf] if isinstance(leaf, Value) else evaluate(leaf, bindings)

        try:
            for op in packing.prelude:
                values[op.result] = self._run_operator(op, resolve)
        except (IndexError, RuntimeError):  # the form with all rows raises it in its turn
            return []
        found = []
        for rows in packing.rows:
            batch, length = (evaluate(size, bindings) for size in (rows.live.batch or 1, rows.live.length))
            own = (Marker(marker.mark, substitute(marker.operands, Value, resolve)) for marker in rows.live.markers)
            found.append((live_indices(batch, length, own), batch * length))
            bindings[rows.count] = sympy.Integer(len(found[-1][0]))
        is_dense = all(len(indices) == total for indices, total in found)
        pays = not is_dense and evaluate(packing.spared_flops, bindings) >= _WORTHWHILE * flops
        self._has_packed |= pays
        # A dense batch among padded ones then builds nothing. Both runs of a checkpoint must decide alike, though.
        if not (pays or (self._has_packed and not has_saved_tensor_hooks())):
            return []
        return [each for indices, total in found for each in (indices, places_among(indices, total))]
