"""Train PyTorch models on ONNX Runtime, and see what happens.

model = ortlab.wrap(model)    # in a notebook: %load_ext ortlab, then %ort_wrap model
model(x).sum().backward()     # ONNX Runtime runs forward and backward
print(ortlab.report(model))   # where the step ran, and why
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Comparison",
    "OrtlabError",
    "OrtlabWarning",
    "StrictError",
    "compare",
    "diff",
    "doctor",
    "estimate",
    "export",
    "graph",
    "panel",
    "plans",
    "record",
    "report",
    "save_page",
    "set_recompute",
    "transitions",
    "unwrap",
    "watch",
    "wrap",
]

# Names resolve on first use, so that `%load_ext ortlab` imports neither torch nor ORT.
_HOMES = {
    "wrap": "_capture.wrapping",
    "unwrap": "_capture.wrapping",
    "transitions": "_capture.wrapping",
    "record": "_tools.record.record",
    "diff": "_tools.record.diff",
    "watch": "_tools.watch.watch",
    "report": "_tools.inspection",
    "plans": "_tools.inspection",
    "set_recompute": "_tools.inspection",
    "export": "_tools.export.export",
    "graph": "_tools.notebook.graph",
    "panel": "_tools.notebook.panel",
    "compare": "_tools.comparison.compare",
    "Comparison": "_tools.comparison.result",
    "save_page": "_tools.sharing.save_page",
    "estimate": "_tools.estimate.estimate",
    "doctor": "_tools.doctor.checkup",
    "OrtlabError": "_base.errors",
    "StrictError": "_base.errors",
    "OrtlabWarning": "_base.errors",
}

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from ._base.errors import OrtlabError, OrtlabWarning, StrictError
    from ._capture.wrapping import transitions, unwrap, wrap
    from ._tools.comparison.compare import compare
    from ._tools.comparison.result import Comparison
    from ._tools.doctor.checkup import doctor
    from ._tools.estimate.estimate import estimate
    from ._tools.export.export import export
    from ._tools.inspection import plans, report, set_recompute
    from ._tools.notebook.graph import graph
    from ._tools.notebook.panel import panel
    from ._tools.record.diff import diff
    from ._tools.record.record import record
    from ._tools.sharing.save_page import save_page
    from ._tools.watch.watch import watch
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ortlab' has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name == "wrap" and "ipykernel" in sys.modules:
            from ._tools.progress import show_progress_in_cells

            show_progress_in_cells()
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """`%load_ext ortlab` calls this to register the `%ort_*` magics."""
    from ._tools.notebook.magics import register

    register(shell)
