"""What a call finds out at its start from its masks, labels and sizes: which rows and which masks it needs.

All of it is fetched together, so that a GPU is waited for once at most.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from cachetools import FIFOCache
from torch import Tensor

from ortlab._base.nested import leaves, substitute
from ortlab._base.ort_internals import is_readable
from ortlab._base.torch_internals.autograd import saved_tensor_hooks
from ortlab._engine import providers
from ortlab._engine.partition.ops import Op, Trace, Value
from ortlab._engine.rows import plain_masks
from ortlab._engine.rows.forward import packing_of
from ortlab._engine.rows.liveness import Liveness, Marker, gradient_rows, known_ahead
from ortlab._ir.dims import Bindings, evaluate, is_static

from .rows import WORTH_SKIPPING, Foresight, Rows
from .variant import MAX_SIZES

RunOperator = Callable[[Op, Callable[[Any], Any]], Any]  # given the operator, and what resolves its values and sizes
Answers = Mapping[Liveness, Tensor]
FEW_FLOPS = 2e7  # below these, finding the live rows costs more than it could save
_WORTH_PACKING = 0.03  # share of the FLOPs that packing must spare
_PATIENCE = 4  # times as many calls pass before each further wait for a GPU, while none has found a dead row


class Outlook(NamedTuple):
    """How one call is to run. It gives the same results whichever way that is."""

    sizes: dict[Any, int]  # with the counts of packed rows, and 1 for each optional mask that is needed
    packed: Sequence[Tensor] = ()  # the further inputs of the packed form, if that is to run
    foresight: Foresight | None = None


class Lookahead:
    """One for each program. It changes the trace, so that optional masks can be left out."""

    def __init__(self, trace: Trace, run_operator: RunOperator) -> None:
        self._inputs = trace.inputs
        self._activations = [at for at, value in enumerate(trace.inputs) if value.meta and not value.resident]
        self._makers = trace.makers()
        self._run_operator = run_operator
        self._flops = trace.flops
        self._device = providers.device_among(op.result.meta for op in trace.ops if op.result.meta)
        is_small = is_static([self._flops]) and self._flops < FEW_FLOPS
        self.packing = None if is_small else packing_of(trace)
        on_accelerator = (each for each in trace.optional_masks if providers.is_accelerator(each.device))
        masks = [each for each in on_accelerator if each in known_ahead(trace)]
        self._masks: dict[sympy.Symbol, Liveness] = {}
        for mask in masks:
            marker = Marker(plain_masks.mark_if_needed, (trace.optional_masks[mask], mask))
            self._masks[sympy.Symbol(f"mask_{len(self._masks)}")] = Liveness(1, 1, frozenset([marker]))
            self._device = mask.device
        varying = set(trace.inputs)
        for op in trace.ops:
            if not varying.isdisjoint(op.operands):
                varying.add(op.result)
        # Whether it may differ between two calls of the same sizes.
        self._varies = functools.cache(lambda live: not varying.isdisjoint(leaves([*live.markers], Value)))
        self._rows = list(self.packing.rows) if self.packing else []
        waits = providers.for_device(self._device).is_asynchronous and any(map(self._varies, self._rows))
        must_wait = any(map(self._varies, self._masks.values()))
        self._may_rest = waits and not must_wait
        # A device that cannot count a gradient's rows without a wait learns them here, if it waits anyway.
        self._gradients, self._watched = gradient_rows(trace) if (waits or must_wait) and not is_small else ({}, [])
        self._rows = list(dict.fromkeys([*self._rows, *self._gradients.values()]))
        self._by_sizes = FIFOCache[tuple[int, ...], Answers](MAX_SIZES)
        self._has_packed = False
        self._calls = 0
        self._next_look = 0
        for form in [trace, self.packing.trace] if self.packing else [trace]:
            for mask, symbol in zip(masks, self._masks, strict=True):
                plain_masks.leave_out_unless_needed(form, mask, trace.optional_masks[mask], symbol)

    def look(self, args: Sequence[Any], sizes: dict[Any, int]) -> Outlook:
        if not (self._masks or self._rows):
            return Outlook(sizes)
        as_traced = Outlook(sizes | dict.fromkeys(self._masks, 1))
        if providers.is_capturing() or not all(is_readable(args[at]) for at in self._activations):
            return as_traced
        bindings = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        flops = evaluate(self._flops, bindings)
        rows = self._rows if flops >= FEW_FLOPS else []
        try:
            answers = self._answers([*self._masks.values(), *rows], args, bindings)
        except (IndexError, RuntimeError):  # the trace raises it in its turn
            return as_traced
        sizes = sizes | {symbol: int(answers[live]) for symbol, live in self._masks.items()}
        if not rows:
            return Outlook(sizes)
        packed = self._packed_rows(answers, bindings, flops)
        counts = {symbol: len(each.indices) for symbol, each in packed.items()}
        inputs = [tensor for each in packed.values() for tensor in each]
        return Outlook(sizes | counts, inputs, self._foresight(answers))

    def _answers(self, asked: list[Liveness], args: Sequence[Any], bindings: Bindings) -> Answers:
        key = tuple(map(int, bindings.values()))
        answers = dict(self._by_sizes.get(key, {}))
        varying = list(filter(self._varies, asked))
        self._calls += 1
        # Both runs of a checkpoint must decide alike.
        if self._may_rest and self._calls < self._next_look and not saved_tensor_hooks():
            for live in varying:
                answers[live] = torch.from_numpy(np.ones(evaluate(live.batch * live.length, bindings), bool))
        if missing := [live for live in asked if live not in answers]:
            answers.update(zip(missing, self._fetch(missing, args, bindings), strict=True))
            self._by_sizes[key] = {live: each for live, each in answers.items() if live not in varying}
            self._may_rest &= all(answers[live].numpy().mean() > 1 - WORTH_SKIPPING for live in varying)
            self._next_look = self._calls * _PATIENCE
        return answers

    def _fetch(self, asked: list[Liveness], args: Sequence[Any], bindings: Bindings) -> Sequence[Tensor]:
        values = dict(zip(self._inputs, args, strict=True))

        def resolve(leaf: Value | sympy.Expr) -> Any:
            if isinstance(leaf, Value) and leaf not in values:
                values[leaf] = self._run_operator(self._makers[leaf], resolve)
            return values[leaf] if isinstance(leaf, Value) else evaluate(leaf, bindings)

        found = []
        for live in asked:
            shape = evaluate(live.batch, bindings), evaluate(live.length, bindings)
            flags = torch.zeros(shape, dtype=torch.bool, device=self._device)
            for marker in live.markers:
                marker.mark(flags, *substitute(marker.operands, Value, lambda each: resolve(each).to(self._device)))
            found.append(flags.view(-1))
        return torch.cat(found).to(providers.default().device).split([len(each) for each in found])

    def _packed_rows(self, answers: Answers, bindings: Bindings, flops: int) -> dict[sympy.Symbol, Rows]:
        """By their counts; none if this call is to run on all rows."""
        if self.packing is None:
            return {}
        found = {each: Rows.of(answers[live]) for live, each in self.packing.rows.items()}
        counts = {each.count: sympy.Integer(len(rows.indices)) for each, rows in found.items()}
        is_dense = all(len(rows.indices) == len(rows.places) for rows in found.values())
        pays = not is_dense and evaluate(self.packing.spared_flops, {**bindings, **counts}) >= _WORTH_PACKING * flops
        self._has_packed |= pays
        # A dense batch among padded ones then builds nothing. Both runs of a checkpoint must decide alike, though.
        if not (pays or (self._has_packed and not saved_tensor_hooks())):
            return {}
        return {each.count: rows.to(each.indices.device) for each, rows in found.items()}

    def _foresight(self, answers: Answers) -> Foresight | None:
        sparse = {}
        for live in set(self._gradients.values()) if torch.is_grad_enabled() else ():
            rows = Rows.of(answers[live], keeps_dead_row=True)
            if len(rows.indices) <= (1 - WORTH_SKIPPING) * len(rows.places):
                sparse[live] = rows.to(self._device)
        by_value = {value: sparse[live] for value, live in self._gradients.items() if live in sparse}
        return Foresight(by_value, self._watched) if by_value else None
