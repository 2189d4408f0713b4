"""What the kernel knows of the running cell, and of the name by which the notebook reaches a model."""

import sys
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

_MOST_MEMBERS = 200  # of one variable


def get_ipython() -> Any:
    """IPython's shell, or None. A script is spared the import."""
    return ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None


def kernel_shell() -> Any:
    """IPython's shell if this is a Jupyter kernel, and otherwise None."""
    return shell if hasattr(shell := get_ipython(), "kernel") else None


def is_unattended() -> bool:
    """Whether a program runs the notebook from top to bottom, as `ortlab publish --execute` does."""
    return _request().get("content", {}).get("allow_stdin") is False


def running_cell() -> str:
    """Its id, or "" where the front end sends none."""
    metadata = _request().get("metadata", {})
    return metadata.get("cellId") or metadata.get("colab", {}).get("cell_id") or ""


def _request() -> dict[str, Any]:
    shell = kernel_shell()
    return (shell.get_parent() if shell else None) or {}


def name_of(model: object) -> str | None:
    """Such as `net`, `learner.net` or `models['critic']`. None if there is none; `model` outside a notebook."""
    if not (shell := get_ipython()):
        return "model"
    return next((name for name, value in _named_values(shell.user_ns) if value is model), None)


def _named_values(namespace: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The user's variables, then their members, and then the members of those."""
    level = [(name, value) for name, value in list(namespace.items()) if name[0] != "_" and name not in ("In", "Out")]
    yield from level
    for _ in range(2):
        level = [pair for name, value in level for pair in islice(_members(name, value), _MOST_MEMBERS)]
        yield from level


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Runs none of the user's code."""
    from torch.nn import Module

    if type(value) in (list, tuple):
        yield from ((f"{name}[{index}]", each) for index, each in enumerate(value))
    elif type(value) is dict:
        yield from ((f"{name}[{key!r}]", each) for key, each in value.items() if type(key) in (str, int))
    elif type(value).__dictoffset__ and not issubclass(type(value), type | ModuleType):
        attributes = object.__getattribute__(value, "__dict__")
        is_built_module = issubclass(type(value), Module) and "training" in attributes
        children = Module.named_children(value) if is_built_module else ()
        for key, each in [*children, *attributes.items()]:
            if isinstance(key, str) and not key.startswith("_"):
                yield (f"{name}[{key}]" if key.isdigit() else f"{name}.{key}"), each
