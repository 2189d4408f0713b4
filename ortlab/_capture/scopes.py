"""Which module an operator belongs to, when one trace serves many modules."""

import functools
import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ortlab._base.torch_internals import modules
from ortlab._engine.origins import FROM_ROOT, ModulePaths, Origin, Scope

from .dynamo import conversion
from .sources import source_line


class Anchors:
    """The modules from which one trace reaches all others: the frame's own, then any that local variables hold."""

    def __init__(self, paths: ModulePaths, variables: Mapping[str, Any], running: nn.Module | None) -> None:
        self._paths = paths
        self._modules = {name: value for name, value in variables.items() if paths.find(value) is not None}
        self._has_self = "self" in self._modules
        outer = paths.model if running is None or paths.find(running) is None else running
        self._owner = self._modules.get("self", outer)
        self._variables: dict[str, str] = {}  # those in use beside the owner, with their paths when traced
        self._members: dict[int, dict[int, tuple[str, str]]] = {}
        self.owner_path = paths.find(self._owner) or ""
        self.title = self.owner_path or type(self._owner).__name__

    def annotate(self, graph: torch.fx.GraphModule) -> None:
        own = ("0:", type(self._owner).__name__)
        local_name = functools.cache(self._local_name)  # so that the nodes of a module share its name
        for node in graph.graph.nodes:
            if node.op != "placeholder":
                called = (local_name(*module) for module in conversion.called_modules(node))
                stack = dict.fromkeys([own, *filter(None, called)])
                source = source_line(*node.meta["source"]) if "source" in node.meta else ""
                node.meta["origin"] = Origin(tuple(stack), source)

    def forget_modules(self) -> None:
        """A trace must not keep a replaced layer alive."""
        self._modules, self._members, self._owner = {}, {}, self._paths.model

    def scope(self, code: CodeType | None) -> Scope:
        """The scope of the innermost running frame of `code`."""
        paths = self._paths
        frame: FrameType | None = modules.caller_frame()
        if not (self._has_self or self._variables):
            return paths.scope((paths.running(frame),))
        frame = next((each for each in modules.outwards(frame) if each.f_code is code), None)
        variables = frame.f_locals if frame else {}
        owner = paths.find(variables.get("self")) if self._has_self else None
        anchors = [paths.running(frame) if owner is None else owner]
        for name, traced_path in self._variables.items():
            anchors.append(paths.find(variables.get(name)) or traced_path)
        if sys.version_info < (3, 13):
            variables.clear()  # a snapshot, which would keep the frame's tensors alive
        return paths.scope(tuple(anchors))

    def _local_name(self, identity: int, variable: str) -> tuple[str, str] | None:
        holder = self._modules.get(variable) if variable != "self" else None
        if holder is not None and (found := self._below(holder).get(identity)):
            self._variables.setdefault(variable, self._paths.find(holder) or "")
            return f"{1 + list(self._variables).index(variable)}:{found[0]}", found[1]
        for anchor, module in ("0", self._owner), (FROM_ROOT, self._paths.model):
            if found := self._below(module).get(identity):
                return f"{anchor}:{found[0]}", found[1]
        return None

    def _below(self, module: nn.Module) -> dict[int, tuple[str, str]]:
        if id(module) not in self._members:
            self._members[id(module)] = {id(each): (path, type(each).__name__) for path, each in module.named_modules()}
        return self._members[id(module)]
