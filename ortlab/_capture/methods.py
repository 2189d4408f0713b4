"""Methods such as `generate` and `training_step`: they run as plain Python, and the modules they call are captured."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ortlab._base import interrupts
from ortlab._base.torch_internals import frames, modules

from . import calls
from .state import State, state_of

# Their own methods run no layers, and Lightning looks at which of them a class overrides.
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.")


def capturing_methods(base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    """Replacements for the public methods that `base` adds to nn.Module."""
    members = {name: (owner, member) for owner in reversed(base.__mro__) for name, member in vars(owner).items()}
    return {
        name: _capturing(member)
        for name, (owner, member) in members.items()
        if inspect.isfunction(member)
        and not (name.startswith("_") or hasattr(nn.Module, name) or owner.__module__.startswith(_FRAMEWORKS))
        and not (inspect.isgeneratorfunction(member) or inspect.iscoroutinefunction(member))
    }


def _capturing(plain_method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain_method)
    @frames.untraced
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or calls.current.call or calls.current.method:
            return plain_method(self, *args, **kwargs)
        return interrupts.deferring(_run_method, state_of(self), plain_method, (self, *args), kwargs)

    return method


@frames.untraced
def _run_method(state: State, plain_method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    running = MethodCall(state)
    try:
        running.intercept()
        result = calls.run_plain(plain_method, args, kwargs)
    except BaseException:
        running.release()
        running.end_step(succeeded=False)
        raise
    running.release()
    running.end_step(succeeded=True)
    return result


class MethodCall:
    """The modules that a method calls make one step. Without gradients, a module called again begins the next."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._thread = threading.get_ident()
        self._step: calls.Call | None = None
        self._called: set[int] = set()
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
                self.end_step(succeeded=True)
            self._called.add(id(module))
            self._step = self._step or calls.Call.begin(self.state)
            self._step.recording.grad_enabled |= torch.is_grad_enabled()
            return self._step.run(function, args, kwargs)
        finally:
            self.intercept()
            interrupts.raise_if_pending()

    def end_step(self, *, succeeded: bool) -> None:
        step, self._step = self._step, None
        self._called.clear()
        if step:
            step.end(succeeded=succeeded)

    @frames.untraced
    def _call_child(self, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = modules.call_past_override(child)
        if torch.compiler.is_dynamo_compiling() or calls.current.call or threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        return self.run(child, function, args, kwargs)
