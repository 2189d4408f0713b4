"""Custom autograd Functions. `apply` is C code in newer versions of torch, so they are met at their `forward`."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function


def is_within_apply() -> bool:
    """`apply` switches forward-mode gradients off. So does inference mode, which makes this err towards True."""
    return not torch._C._is_fwd_grad_enabled()


def find_function(code: CodeType) -> tuple[type[Function], str] | None:
    """The Function, and the name of its method, that `code` is the body of."""
    for function in _subclasses(Function):
        for name in "forward", "setup_context":
            if getattr(getattr(function, name), "__code__", None) is code:
                return function, name
    return None


def running_forward(frame: FrameType | None) -> tuple[FrameType, type[Function], tuple[Any, ...]] | None:
    """The frame of the outermost `forward` of a Function around this one, with that Function and its arguments."""
    found = None
    while frame is not None and is_within_apply():
        if function := _function_with_forward(frame.f_code):
            found = frame, function
        frame = frame.f_back
    if found is None:
        return None
    names, more, _, variables = inspect.getargvalues(found[0])
    arguments = (*(variables.get(name) for name in names), *(variables.get(more, ()) if more else ()))
    function = function_of(arguments[0]) if arguments else None
    return found[0], function or found[1], arguments[1:] if function else arguments


@functools.lru_cache(1024)
def _function_with_forward(code: CodeType) -> type[Function] | None:
    found = find_function(code)
    return found[0] if found and found[1] == "forward" else None


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def function_of(context: object) -> type[Function] | None:
    """None if this is no context of a Function."""
    return context._forward_cls if isinstance(context, BackwardCFunction) else None  # type: ignore[attr-defined]


def has_backward(context: Any) -> bool:
    return bool(context.next_functions) and any(context.needs_input_grad)


def saved_so_far(context: Any) -> tuple[Any, ...]:
    return context.to_save or ()
