"""Applies the allowlist to a fragment."""

import math
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals.tracing import number_arguments
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import surely_differ
from ortlab._ir.fragment import Call, Fragment, Meta, Slot
from ortlab._ir.graph import Place, Type
from ortlab._ir.precision import computed_in
from ortlab._ir.regime import GraphTarget, Regime

from . import half, pure, rules  # noqa: F401  (`rules` fills the table)
from .gelu_pattern import written_gelus
from .table import RANGES, RULES, IndexRange, Unsupported, overload, require, why_unlisted, wrong_dtype

MAX_RANK = 8
WOULD_WAIT = "to check its values for ORT would wait for the device"


def lower_call(g: Builder, target: Any, args: Sequence[Any], result: Meta | Type) -> Term:
    """Applies one operator's rule, and checks that it gives the shape that PyTorch does."""
    g.result = Type(computed_in(result.dtype), result.shape)
    g.precision = result.dtype
    term = RULES[target](g, *args).cast(computed_in(result.dtype))
    if surely_differ(term.shape, result.shape):
        raise Unsupported(f"ONNX would give shape {list(term.shape)} for {list(result.shape)}")
    return term


def lower(fragment: Fragment, wanted: Collection[int], regime: Regime) -> tuple[Builder, list[str]]:
    """Writes the forward graph of a fragment, and names each slot's value in it, before any rounding.

    `wanted` are the inputs that need a gradient. The outputs are the result, the updates and the runtime checks.
    """
    g = Builder(regime)
    g.graph.calls = fragment.calls
    g.graph.half_calls = {at for at, call in enumerate(fragment.calls) if half.is_all_half(call, fragment.metas)}
    terms = []
    for index, meta in enumerate(fragment.inputs):
        g.place = Place(next(at for at, call in enumerate(fragment.calls) if Slot(index) in call.slots))
        terms.append(half.widened_input(g, f"input_{index}", meta))
    g.trainable.update(terms[index].name for index in wanted)
    rounded, _ = half.rounding_of(fragment, regime.provider.rounds_factors)
    gelus = written_gelus(fragment)
    slots = [term.name for term in terms]
    for index, call in enumerate(fragment.calls):
        g.place = Place(index)
        if len(terms) in gelus:
            operand, approximate = gelus[len(terms)]
            term = lower_call(g, overload("gelu"), [terms[operand], approximate], call.meta)
        else:
            term = lower_call(g, call.target, half.operands_of(call, terms, fragment.metas), call.meta)
        slots.append(term.name)
        terms.append(term.rounded(call.meta.dtype) if len(terms) in rounded else term)
    # The result gets a node of its own, since it may be an input, a constant, or used by other nodes.
    g.graph.outputs = [terms[-1].apply("Identity").name, *g.updates.values(), *g.runtime_checks]
    return g, slots


def _holds_its_numbers(call: Call) -> bool:
    """PyTorch refuses to fill or bound a tensor with such a number. A factor or an addend it just rounds."""
    dtype = call.meta.dtype
    if dtype == torch.bool or call.name in ("add", "sub", "rsub", "mul", "div"):
        return True
    numbers = (
        leaves(call.args, int | float) if call.target is pure.overwritten else number_arguments(call.target, call.args)
    )
    if dtype.is_floating_point:
        return not any(torch.finfo(dtype).max < abs(number) < math.inf for number in numbers)
    return all(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max for number in numbers)


def refusal(call: Call, metas: Sequence[Meta], provider: GraphTarget) -> str:
    """Why the call must stay in PyTorch, or "" if the provider can run it. `metas` describes the slots."""
    inputs = {slot.index: metas[slot.index] for slot in call.slots}
    try:
        require(call.target in RULES, why_unlisted(call.target))
        if refused := provider.refused_operators.get(call.name):
            return refused
        for meta in *inputs.values(), call.meta:
            allowed = provider.result_types if meta is call.meta else provider.input_types
            require(meta.dtype in allowed, wrong_dtype(meta.dtype))
            require(meta.device == call.meta.device, "its tensors are on different devices")
            require(0 not in meta.shape, "ORT's kernels can crash on empty tensors")
            require(len(meta.shape) <= MAX_RANK, f"it has more than {MAX_RANK} dimensions")
        require(_holds_its_numbers(call), "one of its numbers overflows its dtype")
        require(not leaves(call.args, complex), "ORT has no complex numbers")
        g = Builder(Regime(provider))
        terms = {index: half.widened_input(g, f"input_{index}", meta) for index, meta in inputs.items()}
        lower_call(g, call.target, half.operands_of(call, terms, metas), call.meta)
        is_checked = call.target in RANGES or g.runtime_checks
        require(not (is_checked and provider.is_asynchronous), WOULD_WAIT)
    except Unsupported as reason:
        return str(reason)
    return next(filter(None, (provider.node_refusal(g.graph, node) for node in g.graph.nodes)), "")


def index_ranges(target: Any, args: Sequence[Any]) -> Sequence[IndexRange]:
    return RANGES[target](*args) if target in RANGES else ()


def index_checks(fragment: Fragment) -> Iterator[tuple[int, IndexRange]]:
    """Each range to check before the fragment runs, after the position of its call. `index.slot` is an input."""
    slots = [SimpleNamespace(slot=at, shape=meta.shape, dtype=meta.dtype) for at, meta in enumerate(fragment.metas)]
    for at, call in enumerate(fragment.calls):
        for each in index_ranges(call.target, substitute(call.args, Slot, lambda slot: slots[slot.index])):
            yield at, each
