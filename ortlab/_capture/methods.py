"""Methods such as `generate` and `training_step`: they run as plain Python, and the modules they call are captured."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

import torch
from torch import nn

from ortlab._base import interrupts
from ortlab._base.torch_internals import frames, modules
from ortlab._base.torch_internals.checkpoints import second_runs

from . import calls
from .sources import caller_of
from .state import STATE_SLOT, State, state_of
from .traced_call import run_plain, running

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
        return interrupts.deferring(_run_method, state, function, (self, *args), kwargs)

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


@frames.untraced
def _run_method(state: State, plain_method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    caller = caller_of((*args, *kwargs.values())) if torch.is_grad_enabled() else None
    if caller and calls.expects_second_derivatives(state, caller):
        return calls.WrapperCall(state, caller).run_to_end(plain_method, (state.model, *args[1:]), kwargs)
    return _capture_children(state, caller, plain_method, args, kwargs)


@frames.untraced
def _capture_children(state: State, caller: Hashable, plain_method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    method = MethodCall(state, caller)
    try:
        method.intercept()
        result = run_plain(plain_method, args, kwargs)
    except BaseException as error:
        method.release()
        method.end_call(error)
        raise
    method.release()
    method.end_call()
    return result


@frames.untraced
def _run_again(state: State, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The second run, in backward, of a checkpoint in a method's body."""
    if running.call or calls.current.method:
        return function(*args, **kwargs)
    return interrupts.deferring(_capture_children, state, None, function, args, kwargs)


class MethodCall:
    """One run of a wrapper's public method, during which the calls of the model's modules are intercepted.

    Together they count as one call of the wrapper. Without gradients, a module that is called again begins the next.
    """

    def __init__(self, state: State, caller: Hashable) -> None:
        self.state, self._caller = state, caller
        self._thread = threading.get_ident()
        self._call: calls.WrapperCall | None = None
        self._called: set[int] = set()
        # Checkpoints to leave alone: at first those around the method, then also those that are redirected already.
        self._checkpoints = [owner for owner, _ in second_runs()]
        self._overrides = [
            (vars(child), functools.partial(self._call_child, child))
            for child in modules.all_modules(state.model)
            if child is not state.model and modules.CALL_OVERRIDE not in vars(child)
        ]

    def intercept(self) -> None:
        calls.current.method = self
        for attributes, override in self._overrides:
            attributes[modules.CALL_OVERRIDE] = override

    def release(self) -> None:
        for attributes, _ in self._overrides:
            attributes.pop(modules.CALL_OVERRIDE, None)
        calls.current.method = None

    def run(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.release()  # a trace must see the modules as they are outside the method
        try:
            if id(module) in self._called and not torch.is_grad_enabled():
                self.end_call()
            self._called.add(id(module))
            begins_step = torch.is_grad_enabled() and not (self._call and self._call.recording.grad_enabled)
            peaks = self.state.peaks
            notes = peaks.before_call((args, kwargs), module) if peaks and begins_step else []
            self._call = self._call or calls.WrapperCall(self.state, self._caller)
            self._call.recording.notes += notes
            if torch.is_grad_enabled() and not self._call.recording.grad_enabled:
                self.state.engine.enter_step(self._call.recording)
            return self._call.run(function, args, kwargs)
        finally:
            self.intercept()
            interrupts.raise_if_pending()

    def end_call(self, error: BaseException | None = None) -> None:
        call, self._call = self._call, None
        self._called.clear()
        if call:
            call.end(error)

    @frames.untraced
    def _call_child(self, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = modules.call_past_override(child)
        if torch.compiler.is_dynamo_compiling() or running.call or threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        self._capture_second_runs()
        return self.run(child, function, args, kwargs)

    def _capture_second_runs(self) -> None:
        """A checkpoint in the method's body calls the child again after the method, and needs the same stash."""
        for owner, name in second_runs():
            if not any(owner is known for known in self._checkpoints):
                self._checkpoints.append(owner)
                setattr(owner, name, functools.partial(_run_again, self.state, getattr(owner, name)))
