"""Turns a write to a tensor that nothing else can see into a new value."""

from collections.abc import Iterator
from typing import Any

import torch

from ortlab._base.torch_internals import tracing
from ortlab._engine.lower import pure
from ortlab._ir.fragment import Call

from .examples import meta_of, same_storage
from .templates import TemplateWriter

aten = torch.ops.aten
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


def without_writing(recorder: TemplateWriter, target: Any, args: list[Any], owns_first: bool) -> torch.Tensor | None:
    """Records a write to the first argument as a new value of it, and of what it is a part of. None if it cannot."""
    tensor = args[0]
    wholes = list(_wholes(recorder, tensor))
    changed = [tensor, *(whole for whole, _ in wholes)]
    others = [each for each in recorder.tensors if all(each is not own for own in changed)]
    visible = recorder.inputs[owns_first:]
    if any(same_storage(each, tensor) for each in others + visible):
        return None
    new = _new_value(recorder, target, args)
    if new is None or meta_of(new) != meta_of(tensor):
        return None
    recorder.slots[id(tensor)] = recorder.slot(new).index
    for whole, view in wholes:
        scatter = [whole, new, *view.args[1:]]
        new = recorder.record(_SCATTERS[view.target], scatter, _like(whole))
        recorder.slots[id(whole)] = recorder.slot(new).index
    return tensor


def _wholes(recorder: TemplateWriter, part: torch.Tensor) -> Iterator[tuple[torch.Tensor, Call]]:
    """Each tensor that the part was cut from within this node, innermost first, with the call that cut it."""
    while (step := recorder.step_of(part)) and step.call.target in _SCATTERS and step.view_of is not None:
        part = recorder.tensors[step.view_of]
        yield part, step.call


def _new_value(recorder: TemplateWriter, target: Any, args: list[Any]) -> torch.Tensor | None:
    name, tensor = tracing.operator_name(target), args[0]
    if name in ("copy_", "fill_", "zero_"):
        return recorder.record(pure.overwritten, [tensor, 0 if name == "zero_" else args[1]], _like(tensor))
    functional = tracing.out_of_place(target)
    return functional and tracing.call_in_schema_order(functional, args)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    with tracing.unintercepted():
        return torch.empty_like(tensor)
