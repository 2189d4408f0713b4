"""The `%ort_*` magics. Each parses its line, calls a public function and displays the result."""

import pkgutil
from importlib import import_module
from types import MethodType

import ortlab

from .base import MAGICS, Shell


def register(shell: Shell) -> None:
    """Registers the magics of every module in this folder."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    for function, kind in MAGICS.items():
        shell.register_magic_function(MethodType(function, shell), kind)
    shell.user_ns.setdefault("ortlab", ortlab)  # the code that results and messages offer must run when it is pasted
