"""Train PyTorch models on ONNX Runtime, and see what happens."""

from importlib import import_module
from typing import Any

# Names resolve on first use, so that `%load_ext ortlab` imports neither torch nor ORT.
_HOMES = {
    "wrap": "_capture.wrapping",
    "unwrap": "_capture.wrapping",
    "transitions": "_capture.transitions",
    "report": "_inspection",
    "plans": "_inspection",
    "set_recompute": "_inspection",
    "graph": "_notebook.graph",
    "panel": "_notebook.panel",
    "compare": "_comparison.compare",
    "OrtlabError": "_errors",
    "StrictError": "_errors",
    "OrtlabWarning": "_errors",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ortlab' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
