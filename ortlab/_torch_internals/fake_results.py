"""What an ATen call gives on fake tensors, corrected where that is not what the CPU kernel gives."""

from collections.abc import Sequence
from typing import Any

import torch

from .tracing import call_in_schema_order, operator_name


def fake_result(target: Any, args: Sequence[Any]) -> Any:
    """Below autograd and with symbolic sizes, nll_loss would reach a stand-in that misreads its reduction."""
    if operator_name(target) not in ("cross_entropy_loss", "nll_loss", "nll_loss_nd"):
        return call_in_schema_order(target, args)
    with torch.no_grad(), torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False):
        return call_in_schema_order(target, args)
