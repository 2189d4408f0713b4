"""The latest traces of all wrappers, so that running a cell again does not trace an equal model again.

A trace is taken only where its guards hold. Its graph holds no weights, and each engine builds its own sessions.
"""

import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from types import CodeType

import torch

from ortlab._base.torch_internals.conversion import Conversion
from ortlab._base.torch_internals.frames import Frame
from ortlab._base.torch_internals.history import History

MAX_SHELVED = 64
MAX_NODES = 20_000  # in all of their graphs; a node takes some kilobytes


@dataclass(frozen=True, slots=True)
class Shelved:
    """A finished trace, kept until newer ones push it out."""

    code: CodeType
    context: Hashable  # the model's layout and the frame's place in it, on which the names in the graph depend
    conversion: Conversion
    graphs: dict[object, torch.fx.GraphModule]  # by the key under which the trace's code asks for its program
    anchor_names: tuple[str, ...]

    @property
    def nodes(self) -> int:
        return sum(len(each.graph.nodes) for each in self.graphs.values())


_lock = threading.Lock()
_shelf: deque[Shelved] = deque()


def put(trace: Shelved) -> None:
    holds_tensors = any(node.op == "get_attr" for each in trace.graphs.values() for node in each.graph.nodes)
    if holds_tensors or trace.nodes > MAX_NODES:
        return
    with _lock:
        _shelf.append(trace)
        while len(_shelf) > MAX_SHELVED or sum(each.nodes for each in _shelf) > MAX_NODES:
            _shelf.popleft()


def take(frame: Frame, context: Hashable, history: History) -> Shelved | None:
    with _lock:
        candidates = [each for each in reversed(_shelf) if each.code is frame.f_code and each.context == context]
    for each in candidates:
        if verdict := each.conversion.provenance.verdict_for(frame, history):
            return replace(each, conversion=replace(each.conversion, verdict=verdict))
    return None
