"""An ONNX graph with exact symbolic shapes, in which every node remembers where it came from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from .dims import Dim, Shape
from .fragment import Call
from .precision import COMPUTE, HALF
from .regime import ANYWHERE, GraphTarget

MICROSOFT = "com.microsoft"
PYTORCH = "org.pytorch"  # the domain of nodes that PyTorch runs
LIVE_ROWS = "LiveRows"  # what the nodes that find, gather and spread the rows which matter are a part of
SIZES = "sizes"  # the input that holds the current value of every entry of Graph.size_table
PART_OF = "/part_"  # follows the name of a node in those of the nodes that a provider splits it into
RESHAPES = frozenset({"Reshape", "Identity", "Unsqueeze", "Squeeze"})
HEAVY = frozenset({"Gemm", "MatMul", "FusedMatMul", "Conv", "ConvTranspose", "ConvGrad"})


@dataclass(frozen=True, slots=True)
class Type:
    """The dtype and the shape of a value in an ONNX graph."""

    dtype: torch.dtype
    shape: Shape
    is_list: bool = False  # of tensors that have this shape when they are joined


@dataclass(frozen=True, slots=True)
class Handover:
    """The attribute `kernel` of a node that PyTorch runs, between two sessions of its region."""

    run: Callable[..., Sequence[torch.Tensor]]
    flops: Dim
    reason: str  # completes "left in PyTorch because ..."
    is_heavy: bool = True


@dataclass(frozen=True, slots=True)
class Place:
    """Where a node came from. The views and recompute read it; ORT never sees it."""

    call: int = 0  # the fragment's call that the node belongs to
    backward: bool = False
    counterpart: str = ""  # in backward: a result of the forward node that it differentiates or repeats
    stands_for: str = ""  # the slower ORT operator that it is a part of
    recomputed: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One ONNX operator. It never changes: a pass makes a new one."""

    name: str
    op: str
    inputs: tuple[str, ...]  # "" is an absent optional input; what a body reads from outside comes last
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    domain: str
    place: Place
    # In place of ORT's rule: each value that the gradient reaches, with the function from the result's to its own.
    gradient: Sequence[tuple[str, Callable[[Any], Any]]] | None = None

    @property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def handover(self) -> Handover | None:
        return self.attributes["kernel"] if self.domain == PYTORCH else None

    @property
    def is_heavy(self) -> bool:
        """Whether it holds a matrix product or a convolution."""
        if self.handover:
            return self.handover.is_heavy
        return self.op in HEAVY or any(node.is_heavy for body in self.bodies for node in body.nodes)


@dataclass(frozen=True, slots=True, eq=False)
class Body:
    """The nodes inside a branch or a loop. Their types and constants are in the tables of the graph around them."""

    nodes: tuple[Node, ...]
    parameters: tuple[str, ...]
    results: tuple[str, ...]
    captured: tuple[str, ...] = ()  # its names for the last inputs of its node, which later passes may rename
    flops: Dim = 0  # of all its runs together, at most

    def outer_values(self) -> list[str]:
        own = {"", *self.parameters, *(name for node in self.nodes for name in node.outputs)}
        return [name for node in self.nodes for name in node.inputs if name not in own]

    def operators(self) -> list[str]:
        """Those that do its work, with the bodies within it unfolded."""
        unfolded = ([op for body in node.bodies for op in body.operators()] or [node.op] for node in self.nodes)
        return [op for ops in unfolded for op in ops if op not in RESHAPES]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(self.operators()))


@dataclass
class Graph:
    """Nodes with the types of all their values. A Builder writes it, and a session runs it."""

    nodes: list[Node] = field(default_factory=list)  # in topological order
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    types: dict[str, Type] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    size_table: list[Dim] = field(default_factory=list)
    known: dict[str, Shape] = field(default_factory=dict)  # the contents of small integer tensors
    provider: GraphTarget = ANYWHERE  # for which it is written
    calls: tuple[Call, ...] = ()  # of its fragment, which the places of its nodes count
    half_calls: set[int] = field(default_factory=set)  # those whose floats are all of one half dtype

    def snapshot(self) -> "Graph":
        """Later passes leave the copy alone. The tables only ever grow, so they stay shared."""
        return replace(self, nodes=list(self.nodes), inputs=list(self.inputs), outputs=list(self.outputs))

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    def is_widening(self, node: Node) -> bool:
        """Whether the node makes a stored half value ready for arithmetic."""
        return (
            node.op == "Cast"
            and self.types[node.inputs[0]].dtype in HALF
            and self.types[node.outputs[0]].dtype == COMPUTE
        )

    def prune(self) -> None:
        self.nodes = ancestors(self.nodes, self.outputs)


def ancestors(nodes: Sequence[Node], values: Iterable[str]) -> list[Node]:
    """The nodes that `values` depend on, in their given order."""
    needed, kept = set(values), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def dependents(nodes: Sequence[Node], values: Iterable[str]) -> set[str]:
    """The values, and all that the nodes make from them."""
    found = set(values)
    for node in nodes:
        if found.intersection(node.inputs):
            found.update(node.outputs)
    return found
