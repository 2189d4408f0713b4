"""Train PyTorch models on ONNX Runtime, and see what happens.

model = ortlab.wrap(model)    # in a notebook: %load_ext ortlab, then %ort_wrap model
model(x).sum().backward()     # ONNX Runtime runs forward and backward
print(ortlab.report(model))   # where the step ran, and why
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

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
    "panel": "_tools.notebook.panel.widget",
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

    from ._base.errors import OrtlabError as OrtlabError
    from ._base.errors import OrtlabWarning as OrtlabWarning
    from ._base.errors import StrictError as StrictError
    from ._capture.wrapping import transitions as transitions
    from ._capture.wrapping import unwrap as unwrap
    from ._capture.wrapping import wrap as wrap
    from ._tools.comparison.compare import compare as compare
    from ._tools.comparison.result import Comparison as Comparison
    from ._tools.doctor.checkup import doctor as doctor
    from ._tools.estimate.estimate import estimate as estimate
    from ._tools.export.export import export as export
    from ._tools.inspection import plans as plans
    from ._tools.inspection import report as report
    from ._tools.inspection import set_recompute as set_recompute
    from ._tools.notebook.graph import graph as graph
    from ._tools.notebook.panel.widget import panel as panel
    from ._tools.record.diff import diff as diff
    from ._tools.record.record import record as record
    from ._tools.sharing.save_page import save_page as save_page
    from ._tools.watch.watch import watch as watch
else:
    __all__ = sorted(_HOMES)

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
    return [*_HOMES, "__version__"]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """`%load_ext ortlab` calls this to register the `%ort_*` magics."""
    from ._tools.notebook.magics import register

    register(shell)
