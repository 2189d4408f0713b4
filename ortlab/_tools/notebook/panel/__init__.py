"""The live panel: controls, the experiments that they start, and what those found."""

from collections.abc import Callable
from typing import Any

import torch

from ortlab._tools.arguments import check_function

from .trials import Trials
from .widget import Panel


def panel(wrapped: torch.nn.Module, *, loss: Callable[[Any], torch.Tensor] | None = None) -> Panel:
    """Live controls for modes and recompute, with the graph and a plot of measured memory against time.

        wrapped(x, y)
        ortlab.panel(wrapped)

    The experiments use the inputs of the last call, and leave the model's weights, gradients and mode alone.
    The recompute choice does apply to the model. `loss` is as in `compare`. `.close()` lets go of the model.
    """
    check_function("loss", loss)
    return Panel(Trials(wrapped, loss))
