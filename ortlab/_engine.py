"""The engine of one wrapper: turns traced graphs into programs and keeps what they share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._options import Options
from ._recording import Recording


class Engine:
    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        self.listeners: list[Callable[[], None]] = []
        self.configure(**options)

    def configure(self, *, recompute: Any = "off", fast: bool = False, strict: bool = False, gradients: Any = None) -> None:
        self.options = Options(recompute, fast, strict, gradients or "ort")

    def compile(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return lambda recording, scope, *args: graph(*args)

    def begin_call(self, training: bool) -> Recording:
        return Recording(training, torch.is_grad_enabled(), None)

    def finish_call(self, recording: Recording) -> None:
        self.last = recording
