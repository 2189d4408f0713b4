"""Guards that Dynamo leaves out on functions, classes and attributes."""

import itertools
import os
import sys
import threading
import types
from collections import deque
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import _import_module
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import FunctionSpec
from torch._dynamo.variables.user_defined import UserDefinedVariable

from ortlab._base.folders import TORCH_FOLDER

from .shared import add_guard, add_python_guard, break_at, patch_state, value_of

_GLOBAL_HOOKS = [f"_global_{phase}_{kind}" for phase in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)


def note_class(plain: Any, self: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    patch_state().members.meet(value if isinstance(value, type) else type(value))
    plain(self, value, *args, **kwargs)


def note_inputs(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    patch_state().members.inputs = [each.source.name for each in self.graphargs if each.source]
    return plain(self, *args, **kwargs)


def guard_class_members(plain: Any, self: Any, builder: Any, *args: Any) -> Any:
    result = plain(self, builder, *args)  # Dynamo's own guards go first, since they say more about a change
    patch_state().members.guard(builder.guard_manager.root, self.output_graph)
    return result


def guard_code(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(self.fn, types.FunctionType) and not self.fn.__code__.co_filename.startswith(TORCH_FOLDER):
        source = getattr(self, "source_fn", self.source)
        # Dynamo takes the getter of some descriptors, such as an enum's `value`, for a bound method.
        is_bound = source and source.name.endswith(".__func__")
        if not source or (is_bound and not hasattr(value_of(source.base, tx.output), "__func__")):
            source = GlobalSource(tx.output.install_global_by_id("__function", self.fn))
        self.get_source = lambda: source
        add_guard(source, GuardBuilder.CLOSURE_MATCH)
    return plain(self, tx, *args, **kwargs)


def guard_member_of_super(plain: Any, self: Any, tx: Any, name: str) -> Any:
    member, source = plain(self, tx, name)
    kind = self.objvar.python_type()
    classes = (self.objvar.value if issubclass(kind, type) else kind).__mro__
    after = itertools.dropwhile(lambda each: each is not self.typevar.as_python_constant(), classes)
    if member is not next((vars(each)[name] for each in list(after)[1:] if name in vars(each)), member):
        break_at("a base class's member that is false")  # Dynamo passes over it
    if source is None and not callable(member) and not hasattr(type(member), "__get__"):
        source = GlobalSource(tx.output.install_global_by_id("__member", member))
    return member, source


def guard_against_shadow(plain: Any, self: Any, tx: Any, name: str) -> Any:
    patch_state().members.names.add(name)  # it may have been computed, and so be in no code
    has_plain_dict = hasattr(self.value, "__dict__") and not isinstance(self.value, threading.local)
    if self.source and has_plain_dict and name not in vars(self.value):
        add_guard(self.source, GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
    return plain(self, tx, name)


def read_signature_afresh(plain: Any, function: Any) -> Any:
    return FunctionSpec(function)  # a reload changes the parameters of a function in place


def guard_key_of_vars(plain: Any, self: Any, key: Any) -> bool:
    _guard_attribute_in_vars(self.item, self._maybe_unwrap_key(key))
    return plain(self, key)


def _guard_attribute_in_vars(variable: Any, name: Any) -> None:
    """Dynamo does not guard which names `vars(obj)` has."""
    if isinstance(variable, UserDefinedVariable) and variable.source and isinstance(name, str):
        add_guard(variable.source, _check_attribute, name=name)


def guard_name_in_vars(plain: Any, self: Any, tx: Any, name: str) -> bool:
    _guard_attribute_in_vars(self, name)
    return plain(self, tx, name)


def guard_all_vars(plain: Any, self: Any) -> Any:
    if isinstance(self.item, UserDefinedObjectVariable) and self.item.source:
        add_guard(self.item.source, _check_attributes)
    return plain(self)


def _check_attribute(builder: Any, guard: Any, name: str) -> None:
    is_there = name in vars(builder.get(guard))
    negation, attributes = "" if is_there else "not ", f"{guard.name}.__dict__"
    add_python_guard(
        builder, guard, f"{negation}{name!r} in {attributes}", f"{negation}___dict_contains({name!r}, {attributes})"
    )


def _check_attributes(builder: Any, guard: Any) -> None:
    names = list(vars(builder.get(guard)))
    add_python_guard(
        builder, guard, f"[*{guard.name}.__dict__] == {names!r}", f"len({guard.name}.__dict__) == {len(names)}"
    )


def guard_identity(plain: Any, self: Any, value: Any) -> Any:
    variable = plain(self, value)
    is_class_in_closure = type(value) is type and "__closure__" in self.source.name
    if isinstance(value, _DESCRIPTORS) or type(value) is object or is_class_in_closure:
        add_guard(self.source, GuardBuilder.ID_MATCH)
    elif type(value) is deque:
        add_guard(AttrSource(self.source, "maxlen"), GuardBuilder.CONSTANT_MATCH)
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


def guard_attribute_of_function_or_module(plain: Any, self: Any, tx: Any, name: str) -> Any:
    if self.source and not name.startswith("__") and not getattr(self, "is_torch", False):
        add_guard(self.source, _check_attribute, name=name)
    return plain(self, tx, name)


def guard_against_new_global(plain: Any, self: Any, name: str) -> Any:
    if self.f_globals.get("__name__") == "__main__":
        add_guard(_holder_of_globals(self), GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
    return plain(self, name)


class _Globals:
    """Stands for a module that can no longer be imported, by sharing its dict."""


def _has_importable_globals(tx: Any) -> bool:
    name = tx.f_globals.get("__name__")
    return name in sys.modules and getattr(_import_module(name), "__dict__", None) is tx.f_globals


def _holder_of_globals(tx: Any) -> GlobalSource:
    if _has_importable_globals(tx):
        return tx.import_source(tx.f_globals["__name__"])
    alias = f"__import_globals_{id(tx.f_globals)}"
    tx.output.global_scope.setdefault(alias, _Globals()).__dict__ = tx.f_globals
    tx.output.update_co_names(alias)
    return GlobalSource(alias)


def read_own_globals(plain: Any, self: Any, name: str) -> Any:
    if _has_importable_globals(self):
        return plain(self, name)
    source = _holder_of_globals(self)
    holder = self.output.global_scope[source.global_name]
    return holder, VariableBuilder(self, source)(holder), AttrSource(source, name)


def guard_environment(plain: Any, module: Any) -> bool:
    return module is not os and plain(module)


def guard_global_hooks(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    for name in _GLOBAL_HOOKS:
        add_guard(AttrSource(tx.nn_modules_globals_vt.source, name), GuardBuilder.SEQUENCE_LENGTH)
    return plain(self, tx, *args, **kwargs)
