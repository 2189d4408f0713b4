"""ORT's own kernels widen bfloat16 to float32, which halves the speed where the processor can multiply it."""

import functools

import torch

from ortlab._base.errors import warn
from ortlab._base.processor import processor
from ortlab._ir.fragment import CONVOLUTIONS, MATRIX_PRODUCTS, Fragment

_HEAVY = MATRIX_PRODUCTS | CONVOLUTIONS | {"attention", "grouped_product"}


def has_instructions() -> bool:
    """Whether PyTorch and OpenVINO multiply bfloat16 in hardware here."""
    return bool(processor().bfloat16)


def is_multiplied_in_hardware(fragment: Fragment) -> bool:
    halves = (call for call in fragment.calls if call.meta.dtype == torch.bfloat16)
    return any(call.name in _HEAVY for call in halves) and has_instructions()


@functools.cache
def tell_of_handicap() -> None:
    """Once in a process."""
    cure = 'OpenVINO can, but only on Intel\'s processors. With provider="cpu" they run in ORT, more slowly.'
    if processor().runs_openvino:
        cure = "To run them in ORT at that speed, run `ortlab runtime openvino` in a terminal, and restart."
    cause = "which multiplies them in hardware here; ORT's own kernels cannot"
    warn(f"ortlab leaves bfloat16 layers to PyTorch, {cause}.\n{cure}")
