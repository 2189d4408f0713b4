"""What one node of a Dynamo graph does in ATen, as a list of steps that equal nodes share."""

import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ortlab._base.flops import heavy_flops, is_heavy
from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals import tracing
from ortlab._engine import providers
from ortlab._engine.lower.lowering import refusal
from ortlab._engine.lower.table import why_unlisted
from ortlab._engine.providers import draw_mask
from ortlab._ir.dims import Dim, numel, tidy
from ortlab._ir.fragment import Call, Slot

from .nodes import meta_of, obstacle_of, order_of, same_storage

CHANGING_NUMBER = "it takes a Python number that changes between calls"
_UPDATE_STATISTICS = {"batch_norm", "native_batch_norm", "instance_norm"}  # which their schemas do not say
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


class TemplateWriter:
    """Writes one template while its node runs on fake tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.inputs = list(tensors)
        self.tensors = list(tensors)  # by slot
        self.slots = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.template = Template()

    def keep_whole(self, reason: str) -> None:
        self.template.whole = self.template.whole or reason

    def slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self.slots:
            self.keep_whole("it makes a tensor in a way that ortlab cannot follow")
        return Slot(self.slots.get(id(tensor), 0))

    def step_of(self, tensor: torch.Tensor) -> TemplateStep | None:
        at = self.slot(tensor).index - len(self.inputs)
        return self.template.steps[at] if at >= 0 else None

    def record(self, target: Any, args: Sequence[Any], result: Any, name: str = "") -> Any:
        name = name or tracing.operator_name(target)
        operands = leaves(args, torch.Tensor)
        shared = [each for each in operands if isinstance(result, torch.Tensor) and same_storage(each, result)]
        flops = 0 if shared else count_flops(name, args, result)
        self.template.flops += flops
        self.template.is_counted &= has_known_cost(target)
        tracked = name in _UPDATE_STATISTICS and args[5]
        updates = tuple(self.slot(each).index for each in leaves(args[3:5], torch.Tensor)) if tracked else ()
        if not isinstance(result, torch.Tensor):
            self.template.written |= set(updates)
            self.keep_whole(why_unlisted(target))
            return result
        if shared and shared[0] is result:
            return result
        plain = substitute(tuple(args), torch.SymInt, lambda size: tidy(tracing.to_dim(size)))
        call = Call(target, substitute(plain, torch.Tensor, self.slot), meta_of(result))
        if leaves(args, torch.SymFloat | torch.SymBool):
            self.keep_whole(CHANGING_NUMBER)
        obstacle = next(filter(None, map(obstacle_of, [*operands, result])), "") or self.template.whole
        metas = [meta_of(tensor) for tensor in self.tensors]
        try:
            reason = obstacle or refusal(call, metas, providers.for_device(call.meta.device))
        except Exception as error:
            raise RuleFault from error
        view_of = self.slot(shared[0]).index if shared else None
        self.template.steps.append(TemplateStep(call, name, order_of(result), view_of, reason, flops, updates))
        self.slots[id(result)] = len(self.tensors)
        self.tensors.append(result)
        return result

    def attempt(self, name: str, run: Callable[[], Any]) -> Any:
        """Keeps what `run` records, under one name, only if ORT can run all of it. Otherwise returns None."""
        template = self.template
        slots = self.slots
        count = len(self.tensors)
        self.template = replace(template, steps=list(template.steps))
        self.slots = dict(slots)
        try:
            result = run()
        except Exception as error:  # a definition may need sizes or values that fake tensors lack
            if own_fault(error):
                raise
            result = None
        steps = self.template.steps
        start = len(template.steps)
        is_followed = all(id(each) in self.slots for each in leaves(result, torch.Tensor))
        is_refused = any(step.refusal and step.call.target is not draw_mask for step in steps[start:])
        if result is None or not is_followed or is_refused or self.template.whole:
            self.template = template
            self.slots = slots
            self.tensors = self.tensors[:count]
            return None
        steps[start:] = [replace(step, name=name) for step in steps[start:]]
        return result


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
