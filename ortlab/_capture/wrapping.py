"""`wrap`, `unwrap` and `transitions`, and the class of a wrapper, whose methods capture the calls of its modules."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import MethodType, new_class
from typing import Any, TypeVar

import torch
from torch import nn

from ortlab._base import interrupts
from ortlab._base.errors import warn
from ortlab._base.torch_internals import frames, modules
from ortlab._engine import providers
from ortlab._engine.engine import Engine

from . import calls
from .rehearsal.peak_planner import PeakPlanner
from .state import STATE_SLOT, WRAPPER_MARK, State, is_wrapped, state_of
from .tracer import running
from .transitions import Transition

_Model = TypeVar("_Model", bound=nn.Module)
# Their own methods run no layers, and Lightning looks at which of them a class overrides.
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.")


def wrap(
    model: _Model,
    *,
    recompute: Any = "off",
    fast: bool = False,
    strict: bool = False,
    gradients: str | None = None,
    provider: str | None = None,
) -> _Model:
    """Returns the model with its forward and backward running on ONNX Runtime.

        wrapped = ortlab.wrap(model)
        wrapped(x).sum().backward()

    The result is an instance of the model's class and shares all state with `model`, which stays plain PyTorch.
    Wrapping a wrapper gives it the new options, and drops its traces.

    recompute: which activations to rebuild in backward rather than keep; see `set_recompute`.
    fast: allows PyTorch's operators where they are faster, and cheaper dropout masks.
    strict: raises StrictError where tensor work would be left in PyTorch.
    gradients: who derives the backward graphs, "ort" or "torch"; by default ORT, if its training build is installed.
    provider: whose kernels ORT uses, "cpu", "openvino" or "cuda"; by default the best on the CPU, for each region.
    """
    options: dict[str, Any] = {
        "recompute": recompute,
        "fast": fast,
        "strict": strict,
        "gradients": gradients,
        "provider": provider,
    }
    if is_wrapped(model):
        state = state_of(model)
        state.engine.configure(**options)
        state.drop_traces()
        return model
    _check_wrappable(model)
    engine = Engine(model, **options)
    wrapper = object.__new__(_wrapper_class(type(model)))
    object.__setattr__(wrapper, "__dict__", vars(model))
    state = State(model, engine)
    state.peaks = PeakPlanner(model, engine, calls.private_wrapper)
    object.__setattr__(wrapper, STATE_SLOT, state)
    _follow_model(wrapper)  # type: ignore[arg-type]
    return wrapper


def unwrap(wrapped: _Model) -> _Model:
    """Returns the plain model, with everything it has learned.

        model = ortlab.unwrap(wrapped)

    A plain model is returned as it is.
    """
    if not isinstance(wrapped, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(wrapped).__name__}")
    return state_of(wrapped).model if is_wrapped(wrapped) else wrapped  # type: ignore[return-value]


def transitions(wrapped: nn.Module) -> list[Transition]:
    """Lists the calls that had to trace or build, oldest first.

        for transition in ortlab.transitions(wrapped):
            print(transition)  # switched to eval mode: new trace, gradient graph, session in 0.3 s

    Each has `.reason` in plain words, `.seconds`, and `.needed`.
    """
    return list(state_of(wrapped).transitions)


def _check_wrappable(model: object) -> None:
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise TypeError(f"expected a model, got the class {model.__name__}; make an instance first")
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module has no Python to trace; wrap the module that it was made from")
    if modules.is_compiled(model):
        raise TypeError("this model comes from torch.compile; wrap the module that it was made from")


class _Wrapper:
    """What makes an object a wrapper. `_wrapper_class` derives a class from this one and the model's, in that order."""

    __slots__ = ()
    _ortlab_state: State

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries such as `parametrize` and FSDP derive a class from this one, and give it to the model."""
        return type(self._ortlab_state.model)

    def __setattr__(self, name: str, value: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return super().__setattr__(name, value)
        setattr(self._ortlab_state.model, name, _for_plain_model(value, self))  # type: ignore[arg-type]
        return _follow_model(self)

    def __init_subclass__(cls) -> None:
        """The model's class may keep a registry of its subclasses, in which a wrapper has no place."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in a slice of a Sequential, makes a plain model."""
        return _model_class(cls)(*args, **kwargs)

    @frames.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger trace, ours or the user's
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        state = self._ortlab_state
        if type(state.model) is not _model_class(type(self)):
            _follow_model(self)
        return calls.call_model(state, state.model, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rewrap, (self._ortlab_state.model, _options_of(self))

    def __copy__(self) -> Any:
        return _rewrap(copy.copy(self._ortlab_state.model), _options_of(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        model = copy.deepcopy(self._ortlab_state.model, memo)
        return memo[id(self)] if id(self) in memo else _rewrap(model, _options_of(self))  # the model may refer to us


class _SlottedWrapper(_Wrapper):
    """Python lets an object change between two classes only if they inherit their slots from one base."""

    __slots__ = (STATE_SLOT,)


_set_class = vars(object)["__class__"].__set__  # since a wrapper's own `__class__` is a property


@frames.untraced
def _model_class(wrapper_class: type) -> type:
    return wrapper_class.__bases__[1]


@frames.untraced_with_callees
def _follow_model(wrapper: _Wrapper) -> None:
    """Keeps the wrapper's class in step with the model's, and with the attributes that override its methods."""
    model = wrapper._ortlab_state.model
    if type(model) is not _model_class(type(wrapper)):
        _set_class(wrapper, _wrapper_class(type(model)))
    for name in vars(model).keys() & vars(type(wrapper)).keys():
        if inspect.isfunction(method := vars(type(wrapper))[name]) and callable(vars(model)[name]):
            setattr(type(wrapper), name, _OverriddenMethod(name, method))


def _options_of(wrapper: _Wrapper) -> dict[str, Any]:
    return dataclasses.asdict(wrapper._ortlab_state.engine.options)


def _rewrap(model: nn.Module, options: dict[str, Any]) -> nn.Module:
    """Saved files name this function. They open on a machine that lacks their provider, too."""
    if not providers.is_usable(name := options.get("provider")):
        warn(f"this model was saved with provider={name!r}, which cannot run here, so it takes the best that can")
        options = {**options, "provider": None}
    return wrap(model, **options)


def _wrapper_class(base: type[_Model]) -> type[_Model]:
    """Takes the base's name, which libraries write into saved configurations."""
    members: dict[str, Any] = {name: _capturing(name, each) for name, each in _captured_methods(base).items()}
    members |= {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members[modules.REPLICATE] = lambda self: getattr(self._ortlab_state.model, modules.REPLICATE)()
    has_own_slots = base.__basicsize__ != nn.Module.__basicsize__  # which cannot be combined with those of another base
    members |= {"__slots__": (STATE_SLOT,) if has_own_slots else (), WRAPPER_MARK: True}
    bases = _Wrapper if has_own_slots else _SlottedWrapper, base
    return new_class(base.__name__, bases, exec_body=lambda namespace: namespace.update(members))


def _captured_methods(base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
    """`forward`, and the public methods that `base` adds to nn.Module."""
    members = {name: (owner, member) for owner in reversed(base.__mro__) for name, member in vars(owner).items()}
    has_forward = inspect.isfunction(base.forward) and base.forward is not nn.Module.forward
    return ({"forward": base.forward} if has_forward else {}) | {
        name: member
        for name, (owner, member) in members.items()
        if inspect.isfunction(member)
        and not (name.startswith("_") or hasattr(nn.Module, name) or owner.__module__.startswith(_FRAMEWORKS))
        and not (inspect.isgeneratorfunction(member) or inspect.iscoroutinefunction(member))
    }


def _capturing(name: str, function: Callable[..., Any], override: object = None) -> Callable[..., Any]:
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


_CAPTURING = _capturing("", _capturing).__code__


class _OverriddenMethod:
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
            return MethodType(_capturing(self._name, override.__func__, override), wrapper)
        method = _capturing(self._name, lambda _, *args, **kwargs: override(*args, **kwargs), override)
        return functools.wraps(override)(functools.partial(method, wrapper))

    def __set__(self, wrapper: nn.Module, value: object) -> None:
        """With this, Python asks the class before the attributes that the wrapper shares with the model."""
        setattr(state_of(wrapper).model, self._name, value)

    def __delete__(self, wrapper: nn.Module) -> None:
        delattr(state_of(wrapper).model, self._name)


def _for_plain_model(value: Any, wrapper: nn.Module) -> Any:
    """A method of the wrapper becomes the model's own. Any other value stays as it is."""
    if isinstance(value, functools.partial) and getattr(value.func, "__code__", None) is _CAPTURING:
        return inspect.unwrap(value, stop=lambda each: each is not value)
    if not isinstance(value, MethodType) or value.__self__ is not wrapper:
        return value
    function: Any = value.__func__
    is_capturing = getattr(function, "__code__", None) is _CAPTURING
    return MethodType(function.__wrapped__ if is_capturing else function, state_of(wrapper).model)
