"""What one node of a Dynamo graph does in ATen, as a list of steps that equal nodes share."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ortlab._base.flops import heavy_flops, is_heavy
from ortlab._base.nested import substitute
from ortlab._base.torch_internals import tracing
from ortlab._ir.dims import Dim, numel, tidy
from ortlab._ir.fragment import Call, Slot

from .nodes import meta_of

CHANGING_NUMBER = "it takes a Python number that changes between calls"
_UNCOUNTED = re.compile(
    r"_?(linalg_(?!vector_norm).*|fft_.*|i?stft|.*_mm|addbmm|addmv|.*convolution.*|einsum|tensordot|inner|[bt]r?ilinear"
    r"|[cp]dist.*|(lstm|gru|rnn).*|.*_attention_.*|native_multi_head_attention|transformer_.*|matrix_.*|inverse"
    r"|cholesky.*|svd|qr|ctc_loss|embedding_bag)"
)


class RuleFault(Exception):
    """A rule failed where it should have lowered or refused. The cause is its error."""


def own_fault(error: Exception) -> Exception | None:
    """The error in ortlab's code behind this one, or None if fake tensors just cannot do what was asked."""
    if isinstance(error, RuleFault) and isinstance(error.__cause__, Exception):
        return error.__cause__
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_slip = isinstance(error, NameError | AttributeError | KeyError | AssertionError | ImportError)
    return error if is_slip and frame.f_globals.get("__name__", "").startswith("ortlab.") else None


@dataclass(frozen=True, slots=True)
class TemplateStep:
    """One ATen call of a template, and why ORT refuses it, if it does."""

    call: Call
    name: str
    order: tuple[int, ...] | None
    view_of: int | None
    refusal: str
    flops: Dim
    updates: tuple[int, ...]  # running statistics, which ORT may update


@dataclass
class Template:
    """The ATen calls of one node. Slots count the node's distinct tensors first, then the result of each step."""

    steps: list[TemplateStep] = field(default_factory=list)
    result: Any = None  # nested Slots
    written: frozenset[int] = frozenset()
    first: int = 0  # the slot that holds the first tensor's value at the end
    whole: str = ""  # why the node can only run as it was written
    flops: Dim = 0
    is_counted: bool = True

    def result_in(self, slots: Sequence[Any]) -> Any:
        return substitute(self.result, Slot, lambda slot: slots[slot.index])


def has_known_cost(target: Any) -> bool:
    """False for a library's own operator, and for those of PyTorch that hide products which are not counted here."""
    if not tracing.is_aten(target):
        return True
    return target.namespace == "aten" and not _UNCOUNTED.fullmatch(tracing.operator_name(target))


def count_flops(name: str, args: Sequence[Any], result: Any) -> Dim:
    """Two for each multiply-add of a product or convolution, and otherwise one for each element written."""
    first = result[0] if isinstance(result, list | tuple) and result else result
    if not isinstance(first, torch.Tensor):
        return 0
    if not is_heavy(name):
        return numel(meta_of(first).shape)
    shapes = [meta_of(each).shape if isinstance(each, torch.Tensor) else each for each in args]
    return tidy(heavy_flops(name, shapes, meta_of(first).shape))
