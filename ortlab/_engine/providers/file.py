"""An exported file, which any runtime with ONNX's standard operators can run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ortlab._base import ort_internals as runtime
from ortlab._engine.gradient.fusions import FUSIONS
from ortlab._ir.builder import Term
from ortlab._ir.graph import Node

from .base import Provider
from .cpu import costs
from .cpu.kernels import replace_slow_kernel


class FileProvider(Provider):
    """A file stands alone: it has no PyTorch to fall back on, and no layout that suits only this processor."""

    name = "file"
    device_type = "cpu"  # of the example, on which a draft is checked
    device_name = "the CPU"
    opset = 20  # the first with Gelu; the other operators mean what they do in the engine's own
    passes = (*FUSIONS, replace_slow_kernel)
    has_float64 = False
    has_pytorch = False
    seconds = staticmethod(costs.seconds)  # where it will run is not known, so this machine is the guide

    @staticmethod
    def in_standard_operators(node: Node, inputs: list[Any]) -> Term:
        """One of ORT's own operators in those of ONNX. ORT fuses them again when it loads the file."""
        return _STANDARD_FORMS[node.op](*inputs, **node.attributes)

    @staticmethod
    def open_file(path: Path) -> Any:
        """With default options, as its user will."""
        options = runtime.session_options(torch.get_num_threads())
        return runtime.ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


FILE = FileProvider()


def _product(a: Term, b: Term, transA: int = 0, transB: int = 0, alpha: float = 1.0) -> Term:
    def flipped(x: Term) -> Term:
        return x.apply("Transpose", perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])

    product = a.g.op("MatMul", flipped(a) if transA else a, flipped(b) if transB else b)
    return product if alpha == 1 else product * alpha


_STANDARD_FORMS: dict[str, Callable[..., Term]] = {
    "FusedMatMul": _product,
    "Gelu": lambda x: x.apply("Gelu"),
    "FastGelu": lambda x: x.apply("Gelu", approximate="tanh"),
    "QuickGelu": lambda x, alpha: x * (x if alpha == 1 else x * alpha).apply("Sigmoid"),
}
