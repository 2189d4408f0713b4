"""Names for the modules of a recorded cell, taken from the variables that hold them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .state import is_wrapped


class ModelNames:
    """A recorder has one. A wrapper and its model share a __dict__, and so a name."""

    def __init__(self, variables: list[Mapping[str, Any]]) -> None:
        self._variables = variables
        self._paths: dict[int, tuple[nn.Module, str]] = {}  # the module is held so that its id stays its own
        self.roots: dict[str, nn.Module] = {}  # by name

    def path_of(self, module: nn.Module) -> str:
        if id(vars(module)) not in self._paths:
            self._adopt(*self._root_of(module))
        return self._paths[id(vars(module))][1]

    def _root_of(self, module: nn.Module) -> tuple[nn.Module, str]:
        """The largest model in a variable that holds the module, by its wrapper's name if it has both.

        Failing that, the module itself under the name of its class.
        """
        named = [
            (value, name)
            for variables in self._variables
            for name, value in list(variables.items())
            if issubclass(type(value), nn.Module) and not name.startswith("_")
        ]
        holders = [
            ((len(members), is_wrapped(value)), value, type(value).__name__ if name == "self" else name)
            for value, name in named
            if id(vars(module)) in (members := {id(vars(each)) for each in nn.Module.modules(value)})
        ]
        return max(holders, key=lambda holder: holder[0])[1:] if holders else (module, type(module).__name__)

    def _adopt(self, root: nn.Module, name: str) -> None:
        if id(vars(root)) in self._paths:  # it has got a new layer
            name = self._paths[id(vars(root))][1]
        elif name in self.roots:
            name = next(each for count in range(2, 1 << 30) if (each := f"{name}_{count}") not in self.roots)
        self.roots.setdefault(name, root)
        for path, module in nn.Module.named_modules(root, prefix=name):
            self._paths.setdefault(id(vars(module)), (module, path))
