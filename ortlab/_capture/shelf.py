"""The latest traces of all wrappers, so that running a cell again does not trace an equal model again.

A trace is taken only where its guards hold. Its graph holds no weights, and each engine builds its own sessions.
"""

import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from types import CodeType, FunctionType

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
    settings: Hashable  # of the model, if the trace ends at a break; no guard covers the call that broke it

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


def settings_of(model: torch.nn.Module) -> Hashable:
    """The flags, names and functions that its modules hold, on which a graph break may depend."""
    values = (value for module in torch.nn.Module.modules(model) for value in vars(module).values())
    kept = (value for value in values if type(value) in (bool, int, str, type(None), FunctionType))
    return tuple(each.__code__ if type(each) is FunctionType else each for each in kept)


def take(frame: Frame, context: Hashable, model: torch.nn.Module, history: History) -> Shelved | None:
    with _lock:
        candidates = [each for each in reversed(_shelf) if each.code is frame.f_code and each.context == context]
    for each in candidates:
        if each.conversion.graph_break and each.settings != settings_of(model):
            continue
        if verdict := each.conversion.provenance.verdict_for(frame, history):
            return replace(each, conversion=replace(each.conversion, verdict=verdict))
    return None
