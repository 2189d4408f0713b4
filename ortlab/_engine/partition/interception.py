"""Runs one node on fake tensors, and records each ATen call in a form that ORT may be able to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals import tracing
from ortlab._base.torch_internals.fake_results import fake_result
from ortlab._engine.lower import pure
from ortlab._engine.lower.reasons import why_unlisted
from ortlab._engine.lower.table import RULES
from ortlab._ir.precision import FLOATS

from .examples import same_storage
from .flops import count_flops
from .overwriting import without_writing
from .stand_ins import REWRITES, STAND_INS
from .templates import Template, TemplateWriter

_TO_DTYPE = torch.ops.aten.to.dtype
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}  # unrolled, they would be several times slower


@dataclass(frozen=True, slots=True)
class Setting:
    """What decides, beside its arguments, which ATen calls a node makes."""

    fake_mode: Any
    owns_first: bool  # a write to the first tensor is made pure
    autocast: torch.dtype | None
    is_conversion: bool  # the program itself asks for another dtype


class _CallHandler:
    """Decides for each ATen call of one node whether it is recorded as it is, or as other calls."""

    def __init__(self, tensors: Sequence[torch.Tensor], setting: Setting) -> None:
        self.recorder, self.owns_first = TemplateWriter(tensors), setting.owns_first
        self.autocasts = setting.autocast is not None and not setting.is_conversion
        self.grad_enabled = torch.is_grad_enabled()

    def handle(self, target: Any, args: list[Any]) -> Any:
        recorder, name = self.recorder, tracing.operator_name(target)
        if torch.is_grad_enabled() != self.grad_enabled:
            recorder.keep_whole("it switches gradients on or off")
        if written := leaves([args[at] for at in tracing.written_arguments(target)], torch.Tensor):
            return self.overwrite(target, args, written)
        result = fake_result(target, args)
        if self.autocasts and target is _TO_DTYPE and _is_between_floats(args[0], result):
            return recorder.record(pure.autocast, [args[0], result.dtype], result)
        if name in STAND_INS and (found := STAND_INS[name](recorder, target, args, result)) is not None:
            return found
        if target not in RULES and name not in _RECURRENT and leaves(result, torch.Tensor):
            definition = REWRITES.get(target) or tracing.definition_of(target)
            if definition and (found := self.expand(name, lambda: definition(*args))) is not None:
                return found
        return recorder.record(target, args, result)

    def expand(self, name: str, run: Callable[[], Any]) -> Any:
        with tracing.Interceptor(self.handle), tracing.autocast_reached(self.autocasts):
            return self.recorder.attempt(name, run)

    def overwrite(self, target: Any, args: list[Any], written: list[torch.Tensor]) -> Any:
        recorder, name = self.recorder, tracing.operator_name(target)
        if len(written) == 1 and written[0] is args[0]:
            found = self.expand(name, lambda: without_writing(recorder, target, args, self.owns_first))
            if found is not None:
                return found
        seen = {at for at, own in enumerate(recorder.inputs) for each in written if same_storage(own, each)}
        recorder.template.written |= seen
        recorder.template.flops += count_flops("", args, written[0])
        is_visible = seen - {0} if self.owns_first else seen
        recorder.keep_whole(
            "it changes a tensor in place that other code can see" if is_visible else why_unlisted(target)
        )
        return tracing.call_in_schema_order(target, args)


def _is_between_floats(x: torch.Tensor, result: torch.Tensor) -> bool:
    return x.dtype != result.dtype and {x.dtype, result.dtype} <= FLOATS


def _outline(result: Any) -> list[tuple[Any, ...]]:
    return [(each.dtype, *map(tracing.example_size, each.shape)) for each in leaves(result, torch.Tensor)]


def trace_call(run: Callable[[], Any], tensors: Sequence[torch.Tensor], expected: Any, setting: Setting) -> Template:
    """`expected` is Dynamo's own example of the result."""
    handler = _CallHandler(tensors, setting)
    autocast = torch.autocast("cpu", setting.autocast, enabled=setting.autocast is not None, cache_enabled=False)
    with autocast, tracing.intercept_aten(setting.fake_mode, handler.handle):
        result = run()
    recorder = handler.recorder
    if expected is not None and _outline(result) != _outline(expected):
        recorder.keep_whole("the shape or dtype of its result is uncertain")
    recorder.template.result = substitute(result, torch.Tensor, recorder.slot)
    recorder.template.first = recorder.slot(tensors[0]).index if tensors else 0
    return recorder.template
