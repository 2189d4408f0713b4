"""Applies the allowlist to a fragment."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._ir.builder import Builder, Term
from .._ir.fragment import Call, Fragment, Meta, Slot, leaves, substitute
from .._ir.graph import Place, Type
from . import rules  # noqa: F401  (fills the table)
from .reasons import why_unlisted
from .table import RULES, IndexRange, Unsupported, require

RESULT_TYPES = frozenset({torch.float32, torch.int64, torch.bool})
INPUT_TYPES = RESULT_TYPES | {torch.int32, torch.uint8}
MAX_RANK = 8


@dataclass
class Lowered:
    """The graph's outputs are the result, the new values of `updated`, and then the doubts."""

    builder: Builder
    slots: list[str]  # the ONNX value of each slot
    updated: list[int]  # inputs that the fragment overwrites, such as running statistics


def lower_call(g: Builder, target: Any, args: Sequence[Any], result: Meta) -> Term:
    g.result = Type(result.dtype, result.shape)
    term = RULES[target].lower(g, *args).cast(result.dtype)
    pairs = zip(term.shape, result.shape, strict=False)
    if term.rank != len(result.shape) or any(a != b for a, b in pairs if isinstance(a, int) and isinstance(b, int)):
        raise Unsupported(f"ONNX would give shape {list(term.shape)} for {list(result.shape)}")
    return term


def start(fragment: Fragment) -> tuple[Builder, list[Term]]:
    g = Builder()
    return g, [g.input(f"input_{index}", meta.dtype, meta.shape) for index, meta in enumerate(fragment.inputs)]


def finish(g: Builder, terms: Sequence[Term]) -> Lowered:
    """Declares the outputs, given the term of every slot."""
    slots = [term.name for term in terms]
    # The result gets a node of its own, since it may be an input, a constant, or used by other nodes.
    result = terms[-1].apply("Identity")
    g.graph.outputs = [result.name, *g.updates.values(), *g.doubts]
    return Lowered(g, slots, [slots.index(name) for name in g.updates])


def lower(fragment: Fragment) -> Lowered:
    g, terms = start(fragment)
    for index, call in enumerate(fragment.calls):
        g.place = Place(index)
        terms.append(lower_call(g, call.target, substitute(call.args, Slot, lambda s: terms[s.index]), call.meta))
    return finish(g, terms)


def refusal(call: Call, metas: Sequence[Meta]) -> str:
    """Why the call must stay in PyTorch, or "" if ORT can run it. `metas` describes the slots."""
    inputs = {slot.index: metas[slot.index] for slot in leaves(call.args, Slot)}
    try:
        require(call.target in RULES, why_unlisted(call.target))
        for meta in *inputs.values(), call.meta:
            allowed = RESULT_TYPES if meta is call.meta else INPUT_TYPES
            require(meta.dtype in allowed, f"ORT lacks trustworthy training kernels for {meta.dtype}")
            require(0 not in meta.shape, "ORT's kernels can crash on empty tensors")
            require(len(meta.shape) <= MAX_RANK, f"it has more than {MAX_RANK} dimensions")
        require(not leaves(call.args, complex), "ORT has no complex numbers")
        g = Builder()
        terms = {index: g.input(f"input_{index}", meta.dtype, meta.shape) for index, meta in inputs.items()}
        lower_call(g, call.target, substitute(call.args, Slot, lambda slot: terms[slot.index]), call.meta)
    except Unsupported as reason:
        return str(reason)
    return ""


def index_ranges(target: Any, args: Sequence[Any]) -> Sequence[IndexRange]:
    ranges = RULES[target].ranges
    return ranges(*args) if ranges else ()
