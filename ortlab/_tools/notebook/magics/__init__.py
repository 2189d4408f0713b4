"""The `%ort_*` magics. Each parses its line, calls a public function and displays the result."""

import pkgutil
from importlib import import_module

from IPython.core.interactiveshell import InteractiveShell

import ortlab

from .base import OrtMagics


def register(shell: InteractiveShell) -> None:
    """Registers the magics of every module in this folder."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    shell.register_magics(*OrtMagics.__subclasses__())
    shell.user_ns.setdefault("ortlab", ortlab)  # the code that results and messages offer must run when it is pasted
