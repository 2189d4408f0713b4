"""Which line and module an operator comes from. One graph can serve many modules, so it names them indirectly."""

import weakref
from dataclasses import dataclass
from types import FrameType

from torch import nn

from ortlab._base.torch_internals import modules

FROM_ROOT = "root"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an operator was written. Capture puts one in `node.meta["origin"]` of every traced node."""

    modules: tuple[tuple[str, str], ...]  # (local name, class name), outermost first; never empty
    source: str  # "file:line"


class ModulePaths:
    """named_modules() paths of one model. A wrapper and its model, which share a __dict__, are one module."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._paths: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._strangers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._scopes: dict[tuple[str, ...], Scope] = {}

    def refresh(self) -> None:
        self._paths = {id(vars(each)): (weakref.ref(each), path) for path, each in self.model.named_modules()}

    def find(self, module: object) -> str | None:
        if not isinstance(module, nn.Module):
            return None
        known = self._paths.get(id(vars(module)))
        if known is not None and known[0]() is not None:
            return known[1]
        if id(module) in self._strangers:
            return None
        self._strangers[id(module)] = module
        self.refresh()  # a layer can be replaced by an equal one without a new trace
        return self.find(module)

    def running(self, frame: FrameType | None) -> str:
        return self.find(modules.running_module(frame)) or ""

    def scope(self, anchors: tuple[str, ...]) -> "Scope":
        return self._scopes.get(anchors) or self._scopes.setdefault(anchors, Scope(weakref.ref(self), anchors))


class Scope:
    """Turns an Origin's local names, of the form "anchor:path below it", into named_modules() paths.

    Every call that comes through the same modules gets the same scope.
    """

    def __init__(self, paths: "weakref.ref[ModulePaths]", anchors: tuple[str, ...]) -> None:
        self._paths = paths
        self._anchors = {FROM_ROOT: ""} | {str(index): path for index, path in enumerate(anchors)}
        self._resolved: dict[str, str] = {}

    def path(self, local_name: str) -> str:
        if local_name not in self._resolved:
            anchor, _, below = local_name.partition(":")
            self._resolved[local_name] = self._canonical(".".join(filter(None, (self._anchors[anchor], below))))
        return self._resolved[local_name]

    def module_of(self, origin: Origin) -> str:
        """The path of the innermost module around an operator."""
        return self.path(origin.modules[-1][0])

    def _canonical(self, path: str) -> str:
        """A module with two parents is listed under the first."""
        paths = self._paths()
        try:
            return (paths and paths.find(paths.model.get_submodule(path))) or path
        except AttributeError:
            return path
