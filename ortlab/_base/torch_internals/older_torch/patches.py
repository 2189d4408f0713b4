"""Guards and graph breaks that only the older releases lack."""

import functools
import inspect
from collections.abc import Callable
from enum import Enum
from types import BuiltinMethodType, ModuleType
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, SkipFunctionVariable, VariableTracker

from ortlab._base.torch_internals.patches.missing_guards.adding import add_guard
from ortlab._base.torch_internals.patches.missing_guards.definitions import guard_attribute_in_vars
from ortlab._base.torch_internals.patches.registry import break_at, patch

from . import BEFORE_2_12, BEFORE_2_13


def _patch_if(is_needed: bool, *targets: str) -> Callable[..., Any]:
    return patch(*targets) if is_needed else patch()


@_patch_if(BEFORE_2_12, "variables.user_defined.UserDefinedClassVariable.var_getattr")
def _guard_constant_of_class(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """Dynamo takes `Settings.scale` for a constant."""
    member = inspect.getattr_static(self.value, name, self)
    if self.source and not name.startswith("__") and (ConstantVariable.is_literal(member) or isinstance(member, Enum)):
        return VariableTracker.build(tx, member, AttrSource(self.source, name))
    return plain(self, tx, name)


@_patch_if(
    BEFORE_2_12,
    "variables.user_defined.UserDefinedObjectVariable.has_key_in_generic_dict",
    "variables.user_defined.UserDefinedClassVariable.has_key_in_generic_dict",
)
def _guard_key_of_vars(plain: Any, self: Any, tx: Any, name: str) -> bool:
    guard_attribute_in_vars(self, name)
    return plain(self, tx, name)


@_patch_if(BEFORE_2_12, "variables.dicts.SetVariable.install_dict_contains_guard")
def _guard_whole_set(plain: Any, *args: Any) -> None:
    """A set is guarded as a whole already. It is a kind of dict here, and our guard on a dict's key would fail."""


@_patch_if(BEFORE_2_13, "variables.user_defined.UserDefinedObjectVariable.call_method")
def _at_subclass_of_constant(plain: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would compare it by its identity."""
    if isinstance(self.value, str | bytes | int | float) and name in ("__eq__", "__ne__"):
        break_at("a comparison with a subclass of a string or a number")
    return plain(self, tx, name, *args, **kwargs)


@_patch_if(BEFORE_2_13, "variables.user_defined.UserDefinedObjectVariable.var_getattr")
def _at_cached_property(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """Dynamo would crash on one that has no value yet."""
    if isinstance(inspect.getattr_static(self.value, name, None), functools.cached_property):
        break_at("a cached property")
    return plain(self, tx, name)


@_patch_if(BEFORE_2_13, "variables.functions.SkipFunctionVariable.create_with_source")
def _allow_new_method_object(plain: Any, value: Any, source: Any) -> Any:
    """A graph break may come between `output.index_add` and its call. Each call has another such object."""
    if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType | type | None):
        add_guard(source, GuardBuilder.TYPE_MATCH)
        return SkipFunctionVariable(value, source=source)
    return plain(value, source)
