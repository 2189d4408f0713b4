"""Custom autograd Functions. `apply` is C code in newer versions of torch, so they are met at their `forward`."""

from collections.abc import Iterator
from types import CodeType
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
