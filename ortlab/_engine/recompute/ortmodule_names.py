"""Finds the plans that a name means, where ORTModule's graph has other operators than ours."""

import re
from collections.abc import Mapping, Sequence

from .probing import Candidate
from .uses import Use

Occurrence = tuple[Use, Candidate]
Plans = Mapping[str, Sequence[Occurrence]]

# `(?<![^+])` holds at the start of an operator's name: after a plus, or at the very start.
_LINEAR = re.compile(r"(?<![^+])(FusedMatMul|MatMul|Gemm)\+(Add\+)?")
_LAYOUT = re.compile(r"(?<![^+])(Squeeze|Unsqueeze)\+")
_PRODUCTS = "Gemm+", "MatMul+", "FusedMatMul+", "Conv+", "ConvTranspose+"
_FUSED_AROUND = {"FastGelu+": "Tanh", "Gelu+": "Erf"}  # ORTModule fuses these where a model writes them as arithmetic
_ARITHMETIC = {"Add", "Mul", "Div", "Pow"}


def places_of(name: str, plans: Plans) -> list[list[Occurrence]]:
    """Each place of the named subgraph in the step, as the occurrences of our plans that rebuild it there."""
    plain = _LAYOUT.sub("", name)
    # ORTModule starts no longer plan with a product, and a linear layer is a product and a sum there.
    longer = [product + plain for product in _PRODUCTS if product + plain in plans]
    for own in name, plain, *(longer if len(longer) == 1 else ()), _LINEAR.sub("Gemm+", plain):
        if own in plans:
            return [[each] for each in plans[own]]
    return _written_out(_FUSED_AROUND[name], plans) if name in _FUSED_AROUND else _fused_from(name, plans)


def is_moot(name: str, uses: Sequence[Use]) -> bool:
    """Long attention and large losses never stash their probabilities, so a plan for those has nothing left to do."""
    in_parts = {
        node.place.stands_for or node.op for use in uses for node in use.flow.forward if node.bodies or node.handover
    }
    return ("Attention" in in_parts and "Softmax+" in name) or any(f"{op}+" in name for op in in_parts - {"If"})


def _fused_from(name: str, plans: Plans) -> list[list[Occurrence]]:
    """A plan for the arithmetic of a written-out GELU means the one operator that this runs as."""
    ops = set(name.removesuffix("+").split("+"))
    fused = [own for own, function in _FUSED_AROUND.items() if ops <= _ARITHMETIC | {function}]
    occurrences = (each for own in fused for each in plans.get(own, ()))
    return [[(use, candidate)] for use, candidate in occurrences if candidate.value in use.flow.joint.written_gelus]


def _written_out(function: str, plans: Plans) -> list[list[Occurrence]]:
    """The plans within each module that only does arithmetic around the function."""
    by_module: dict[tuple[Use, str], list[Occurrence]] = {}
    for use, candidate in (each for occurrences in plans.values() for each in occurrences):
        by_module.setdefault((use, use.module_of(candidate.value)), []).append((use, candidate))
    return [found for (use, module), found in by_module.items() if _is_activation(function, use, module)]


def _is_activation(function: str, use: Use, module: str) -> bool:
    nodes = [node for node in use.flow.forward if use.modules[node.place.call] == module]
    ops = {node.place.stands_for or node.op for node in nodes if not use.flow.is_free(node)}
    return {function, "Mul"} <= ops <= _ARITHMETIC | {function}
