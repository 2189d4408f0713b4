"""Gives a wrapper its methods: `forward`, and others such as `generate`, whose calls of modules are captured."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from ortlab._base import interrupts
from ortlab._base.torch_internals import frames

from . import calls
from .state import STATE_SLOT, state_of
from .tracer import running

# Their own methods run no layers, and Lightning looks at which of them a class overrides.
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.")


def captured_methods(base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    """`forward`, and the public methods that `base` adds to nn.Module."""
    members = {name: (owner, member) for owner in reversed(base.__mro__) for name, member in vars(owner).items()}
    forward = (
        {"forward": base.forward} if inspect.isfunction(base.forward) and base.forward is not nn.Module.forward else {}
    )
    return forward | {
        name: member
        for name, (owner, member) in members.items()
        if inspect.isfunction(member)
        and not (name.startswith("_") or hasattr(nn.Module, name) or owner.__module__.startswith(_FRAMEWORKS))
        and not (inspect.isgeneratorfunction(member) or inspect.iscoroutinefunction(member))
    }


def capturing(name: str, function: Callable[..., Any], override: object = None) -> Callable[..., Any]:
    """The function as a wrapper's method. `override` is the model's attribute of that name, if it has one.

    A library that decorates the method leaves the result on the model, which must stay plain. So the method captures
    only while it is the outermost.
    """

    @functools.wraps(function)
    @frames.untraced
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(self, *args, **kwargs)
        state = getattr(self, STATE_SLOT, None)
        if state is None or self.__dict__.get(name) is not override:
            return function(state.model if state else self, *args, **kwargs)
        if name == "forward":
            return calls.call_model(state, MethodType(function, state.model), args, kwargs)
        if running.call or calls.current.method:
            return function(self, *args, **kwargs)
        if state.second_derivatives.have_been_seen and calls.repeats_plain_call(state, (self, *args), kwargs):
            return function(state.model, *args, **kwargs)
        return interrupts.deferring(calls.run_method, state, function, (self, *args), kwargs)

    return method


_CAPTURING = capturing("", capturing).__code__


class OverriddenMethod:
    """Stands in a wrapper's class for a method that an attribute of the model overrides, and captures that."""

    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self._name = name
        self._method = method

    @frames.untraced_with_callees
    def __get__(self, wrapper: nn.Module | None, owner: type | None = None) -> Any:
        if wrapper is None:
            return self._method
        override = wrapper.__dict__.get(self._name)
        if override is None:
            return MethodType(self._method, wrapper)
        if torch.compiler.is_dynamo_compiling():
            return override
        if isinstance(override, MethodType) and override.__self__ is state_of(wrapper).model:
            return MethodType(capturing(self._name, override.__func__, override), wrapper)
        method = capturing(self._name, lambda _, *args, **kwargs: override(*args, **kwargs), override)
        return functools.wraps(override)(functools.partial(method, wrapper))

    def __set__(self, wrapper: nn.Module, value: object) -> None:
        """With this, Python asks the class before the attributes that the wrapper shares with the model."""
        setattr(state_of(wrapper).model, self._name, value)

    def __delete__(self, wrapper: nn.Module) -> None:
        delattr(state_of(wrapper).model, self._name)


def for_plain_model(value: Any, wrapper: nn.Module) -> Any:
    """A method of the wrapper becomes the model's own. Any other value stays as it is."""
    if isinstance(value, functools.partial) and getattr(value.func, "__code__", None) is _CAPTURING:
        return inspect.unwrap(value, stop=lambda each: each is not value)
    if not isinstance(value, MethodType) or value.__self__ is not wrapper:
        return value
    function: Any = value.__func__
    is_capturing = getattr(function, "__code__", None) is _CAPTURING
    return MethodType(function.__wrapped__ if is_capturing else function, state_of(wrapper).model)
