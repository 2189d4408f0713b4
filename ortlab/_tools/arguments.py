"""Checks the arguments that several tools take alike: a model, one call of it, and functions such as a loss."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ortlab._base.errors import OrtlabError
from ortlab._base.nested import Inputs
from ortlab._base.torch_internals.modules import has_lazy_weights
from ortlab._capture.state import is_wrapped, state_of
from ortlab._engine.recompute.modules import module_classes
from ortlab._engine.recompute.spec import PlanList, check_patterns, parse_spec

NEVER_CALLED = "the wrapped model has not been called yet, so there are no inputs to use: call it first"


def plain_model(model: Any, tool: str) -> nn.Module:
    """The model behind a wrapper, or the model itself. `tool` is the name of the function that was given it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{tool} needs a torch.nn.Module, not {type(model).__name__}")
    plain = state_of(model).model if is_wrapped(model) else model
    if has_lazy_weights(plain):
        raise OrtlabError(f"the model has lazy layers with no weights yet: call it once before {tool}")
    return plain


def given_inputs(args: Any, kwargs: Any) -> Inputs:
    """An `args` that is no tuple or list is the one argument of the call."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    if isinstance(args, Mapping):
        raise TypeError("args is a mapping: pass it as kwargs=batch, or as args=(batch,) if it is one argument")
    return tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})


def last_inputs(wrapped: nn.Module) -> Inputs:
    if (inputs := state_of(wrapped).last_inputs) is None:
        raise OrtlabError(NEVER_CALLED)
    args, kwargs = inputs
    return tuple(args), dict(kwargs)


def check_recompute(model: nn.Module, given: Any) -> None:
    """As far as that can be done without a step."""
    if isinstance(spec := parse_spec(given), PlanList):
        check_patterns(spec, module_classes(model))


def check_function(name: str, function: Any) -> None:
    """None passes, as an argument that was left out."""
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
