"""Names for the modules of a recorded cell, taken from the variables that hold them."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn

from .state import is_wrapped


class ModelNames:
    """Gives each module that a recorded block calls a path, such as `critic.layers.0`. A recorder has one.

    Modules are known by the id of their __dict__, which a wrapper shares with its model.
    """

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
        root, root_name, best_rank = module, type(module).__name__, (0, False)
        for variables in self._variables:
            for name, value in list(variables.items()):
                if issubclass(type(value), nn.Module) and not name.startswith("_"):
                    members = {id(vars(each)) for each in nn.Module.modules(value)}
                    rank = len(members), is_wrapped(value)
                    if id(vars(module)) in members and rank > best_rank:
                        root, root_name, best_rank = value, type(value).__name__ if name == "self" else name, rank
        return root, root_name

    def _adopt(self, root: nn.Module, name: str) -> None:
        if id(vars(root)) in self._paths:  # it has got a new layer
            name = self._paths[id(vars(root))][1]
        elif name in self.roots:
            name = next(each for count in itertools.count(2) if (each := f"{name}_{count}") not in self.roots)
        self.roots.setdefault(name, root)
        for path, module in nn.Module.named_modules(root, prefix=name):
            self._paths.setdefault(id(vars(module)), (module, path))
