"""The plans of a model in ORT: the subgraphs that can rebuild each stashed value, and the names that find them."""

import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby

from ortlab._ir.graph import LIVE_ROWS, Node

from .stash import Rebuilt
from .uses import NOTHING, Use

_NEGLIGIBLE = 0.01  # of the region's largest stashed value
_MOST_OPS_A_CALL = 6  # a longer lowering is named by its last node
_MINOR = 2  # a node this many times smaller than the rebuilt value is not part of the plan's name
# `(?<![^+])` holds at the start of an operator's name: after a plus, or at the very start.
_LINEAR = re.compile(r"(?<![^+])(FusedMatMul|MatMul|Gemm)\+(Add\+)?")
_LAYOUT = re.compile(r"(?<![^+])(Squeeze|Unsqueeze)\+")
_PRODUCTS = "Gemm+", "MatMul+", "FusedMatMul+", "Conv+", "ConvTranspose+"
_FUSED_AROUND = {"FastGelu+": "Tanh", "Gelu+": "Erf"}  # ORTModule fuses these where a model writes them as arithmetic
_ARITHMETIC = {"Add", "Mul", "Div", "Pow"}


class Candidate:
    """One way to rebuild one stashed value of one run: by repeating `nodes`, and stashing `instead` in its place."""

    def __init__(self, use: Use, value: str, nodes: Sequence[Node], rebuilt: Rebuilt, instead: set[str]) -> None:
        kept_bytes = sum(use.buffer(name)[1] for name in instead)
        self.value = value
        self.rebuilt = rebuilt
        self.saved_bytes = use.buffer(value)[1] - kept_bytes
        self.compromise = kept_bytes > 0
        self.is_heavy = any(node.is_heavy for node in nodes)
        # Its name is the operators in order, as in ORTModule. Small ones at the side, such as a mask's, are left out.
        least = math.prod(use.costs.shape(nodes[-1].outputs[0])) / _MINOR
        main = [node for node in nodes if math.prod(use.costs.shape(node.outputs[0])) >= least or node.is_heavy]
        main = [node for node in main if node.place.stands_for != LIVE_ROWS] or main  # so padding changes no name
        self.calls = tuple(dict.fromkeys(node.place.call for node in main))  # of the fragment, that the name stands for
        self.name = ""
        for _, of_call in groupby(main, lambda node: node.place.call):
            ops = [f"{op}+" for op, _ in groupby(_known_as(use, node) for node in of_call)]
            self.name += "".join(ops) if len(ops) <= _MOST_OPS_A_CALL else ops[-1]


Occurrence = tuple[Use, Candidate]
Plans = Mapping[str, Sequence[Occurrence]]  # by name


def _known_as(use: Use, node: Node) -> str:
    """Nodes that stand for one operator count as it."""
    mask = use.flow.producer.get(node.inputs[-1])
    is_dropout = node.op == "Mul" and mask and mask.op == "DequantizeLinear"
    return "Dropout" if is_dropout else node.place.stands_for or node.op


def _ways_to_rebuild(use: Use, value: str, kept: Sequence[str]) -> Iterator[Candidate]:
    """Ever longer subgraphs, up to the one that starts from kept values."""
    flow = use.flow
    pending = {value}
    nodes: list[Node] = []
    rebuilt = NOTHING
    for node in reversed(flow.forward):
        if pending.intersection(node.outputs):
            nodes.insert(0, node)
            rebuilt |= pending.intersection(node.outputs)
            pending = pending.difference(node.outputs) | set(flow.sources(node.inputs)).difference(kept)
            yield Candidate(use, value, nodes, rebuilt, pending)


def _candidates(use: Use) -> list[Candidate]:
    """For each stashed value, the whole subgraph that rebuilds it, and the best compromise if there is one."""
    flow = use.flow
    kept = use.stash(NOTHING)
    least = _NEGLIGIBLE * max((use.buffer(name)[1] for name in kept), default=0)
    found = []
    for value in kept:
        if value in flow.producer and flow.producer[value].outputs[0] == value:
            *shorter, whole = _ways_to_rebuild(use, value, kept)
            if whole.saved_bytes > least:
                found.append(whole)
            # A compromise must beat the whole subgraph in bytes, or spare its products.
            to_beat = least if whole.is_heavy else max(least, whole.saved_bytes)
            if light := [each for each in shorter if each.saved_bytes > to_beat and not each.is_heavy]:
                found.append(max(light, key=lambda each: each.saved_bytes))
    return found


def find_plans(uses: Sequence[Use]) -> Plans:
    """Each plan's occurrences, in the order of the step."""
    found: dict[Hashable, list[Candidate]] = {}
    plans: dict[str, list[Occurrence]] = {}
    for use in uses:
        key = use.flow, use.sizes, use.weights
        if key not in found:
            found[key] = _candidates(use)
        for candidate in found[key]:
            plans.setdefault(candidate.name, []).append((use, candidate))
    return plans


def select(occurrences: Sequence[Occurrence]) -> dict[Use, Rebuilt]:
    selection: dict[Use, Rebuilt] = {}
    for use, candidate in occurrences:
        selection[use] = selection.get(use, NOTHING) | candidate.rebuilt
    return selection


def places_of(name: str, plans: Plans) -> list[list[Occurrence]]:
    """Each place that a name means, as the occurrences that rebuild it there. The name may be ORTModule's."""
    plain = _LAYOUT.sub("", name)
    # ORTModule starts no longer plan with a product, and a linear layer is a product and a sum there.
    longer = [product + plain for product in _PRODUCTS if product + plain in plans]
    for own in name, plain, *(longer if len(longer) == 1 else ()), _LINEAR.sub("Gemm+", plain):
        if own in plans:
            return [[each] for each in plans[own]]
    return _written_out(_FUSED_AROUND[name], plans) if name in _FUSED_AROUND else _fused_from(name, plans)


def is_moot(name: str, uses: Sequence[Use]) -> bool:
    """Long attention and large losses never stash their probabilities, so a plan for those has nothing left to do."""
    nodes = (node for use in uses for node in use.flow.forward)
    in_parts = {node.place.stands_for or node.op for node in nodes if node.bodies or node.handover}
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
