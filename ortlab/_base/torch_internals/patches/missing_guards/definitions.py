"""Guards on functions, classes and attributes."""

import os
import sys
import types
from collections import deque
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, GetItemSource, GlobalSource, TypeDictSource, TypeMROSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.functions import FunctionSpec
from torch._dynamo.variables.user_defined import UserDefinedVariable

from ortlab._base.torch_internals.modules import TORCH_FOLDER
from ortlab._base.torch_internals.older_torch.names import source_of_member
from ortlab._base.torch_internals.patches.registry import patch, patch_if_present

from .adding import add_guard, add_python_guard, guard_presence

_GLOBAL_HOOKS = [f"_global_{phase}_{kind}" for phase in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)


@patch("variables.functions.UserFunctionVariable.bind_args")
def _guard_code(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Methods are reassigned and reloaded. And without a source, a function's closure is taken for a constant."""
    if isinstance(self.fn, types.FunctionType) and not self.fn.__code__.co_filename.startswith(TORCH_FOLDER):
        source = _source_of_function(self, tx)
        self.get_source = lambda: source
        add_guard(source, GuardBuilder.CLOSURE_MATCH)
    return plain(self, tx, *args, **kwargs)


def _source_of_function(variable: Any, tx: Any) -> Any:
    function, owner = variable.fn, getattr(variable, "obj", None)
    if source := getattr(variable, "source_fn", variable.source):
        return source
    if isinstance(owner, UserDefinedObjectVariable) and owner.cls_source:
        # A method may be known by other names than its own, and Dynamo does not say by which it was found.
        members = {name: member for kind in type(owner.value).__mro__[::-1] for name, member in vars(kind).items()}
        sources = [source_of_member(owner, tx, name) for name, each in members.items() if each is function]
        for other in sources[1:]:
            add_guard(other, GuardBuilder.CLOSURE_MATCH)
        if sources:
            return sources[0]
    return GlobalSource(tx.output.install_global_by_id("__function", function))


@patch("variables.functions._get_spec")
def _read_signature_afresh(plain: Any, function: Any) -> Any:
    return FunctionSpec(function)  # a reload changes the parameters of a function in place


@patch("variables.user_defined.UserDefinedObjectVariable.get_source_by_walking_mro")
def _guard_against_override(plain: Any, self: Any, *args: Any) -> Any:
    """An inherited member may later be overridden by the object's own class."""
    if (name := args[-1]) not in vars(type(self.value)):
        _guard_classes_lack(self, name, count=1)
    return plain(self, *args)


@patch("variables.user_defined.UserDefinedObjectVariable.generic_getattr")
def _guard_against_shadow(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """What `__getattr__` finds, such as a layer, is hidden by any attribute of that name that comes later."""
    kind = type(self.value)
    is_missing = name not in getattr(self.value, "__dict__", (name,)) and not any(name in vars(k) for k in kind.__mro__)
    if is_missing and self.source and self.cls_source:
        add_guard(self.source, GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
        _guard_classes_lack(self, name, count=len(kind.__mro__))
    return plain(self, tx, name)


@patch(
    "variables.user_defined.UserDefinedObjectVariable.generic_getattr",
    "variables.user_defined.UserDefinedObjectVariable.resolve_type_attr",
)
def _guard_member_of_new_object(plain: Any, self: Any, tx: Any, name: str, *rest: Any) -> Any:
    """An object that the traced call makes has no source, but its class has."""
    if self.source is None and self.cls_source:
        classes = type(self.value).__mro__
        members = [vars(kind)[name] for kind in classes if name in vars(kind)]
        if not members:
            if not tx.output.side_effects.has_pending_mutation_of_attr(self, name):
                _guard_classes_lack(self, name, count=len(classes))
        elif isinstance(members[0], staticmethod | classmethod | property):
            add_guard(source_of_member(self, tx, name), GuardBuilder.ID_MATCH)
    return plain(self, tx, name, *rest)


@patch_if_present("variables.user_defined.UserDefinedObjectVariable._maybe_lookup_method")
def _guard_special_method_of_new_object(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """Newer versions of torch find `__len__` and its like in this way."""
    is_python = isinstance(self.lookup_class_mro_attr(name), types.FunctionType | staticmethod | classmethod)
    if is_python and self.source is None and self.cls_source:
        add_guard(self.get_source_by_walking_mro(tx, name), GuardBuilder.ID_MATCH)
    return plain(self, tx, name)


@patch("variables.dicts.SideEffectsProxyDict.__contains__")
def _guard_key_of_vars(plain: Any, self: Any, key: Any) -> bool:
    guard_attribute_in_vars(self.item, self._maybe_unwrap_key(key))
    return plain(self, key)


def guard_attribute_in_vars(variable: Any, name: Any) -> None:
    """Dynamo does not guard which names `vars(obj)` has."""
    if isinstance(variable, UserDefinedVariable) and variable.source and isinstance(name, str):
        add_guard(variable.source, _check_attribute, name=name)


@patch("variables.dicts.SideEffectsProxyDict.__iter__")
def _guard_all_vars(plain: Any, self: Any) -> Any:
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


def _guard_classes_lack(variable: Any, name: str, count: int) -> None:
    guarded = vars(InstructionTranslator.current_tx().output).setdefault("guarded_mro_absent_keys", set())
    for index, kind in enumerate(type(variable.value).__mro__[:count]):
        is_library = kind.__module__.partition(".")[0] in ("torch", "builtins")
        if not is_library and (id(kind), name) not in guarded:
            guarded.add((id(kind), name))
            source = GetItemSource(TypeMROSource(variable.cls_source), index) if index else variable.cls_source
            guard_presence(TypeDictSource(source), name, is_present=False)


@patch("variables.builder.VariableBuilder._wrap")
def _guard_identity(plain: Any, self: Any, value: Any) -> Any:
    """Dynamo does not guard `Tensor.relu` and its like, an `object()`, a class in a closure, or a deque's `maxlen`."""
    variable = plain(self, value)
    is_class_in_closure = type(value) is type and "__closure__" in self.source.name
    if isinstance(value, _DESCRIPTORS) or type(value) is object or is_class_in_closure:
        add_guard(self.source, GuardBuilder.ID_MATCH)
    elif type(value) is deque:
        add_guard(AttrSource(self.source, "maxlen"), GuardBuilder.CONSTANT_MATCH)
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


@patch(
    "variables.functions.UserFunctionVariable.call_obj_hasattr", "variables.misc.PythonModuleVariable.call_obj_hasattr"
)
def _guard_attribute_of_function_or_module(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """`getattr(settings, "scale", 1)` comes here too."""
    if self.source and not name.startswith("__") and not getattr(self, "is_torch", False):
        add_guard(self.source, _check_attribute, name=name)
    return plain(self, tx, name)


@patch("symbolic_convert.InstructionTranslatorBase.load_builtin_from_argval")
def _guard_against_new_global(plain: Any, self: Any, name: str) -> Any:
    """A later cell may define its own `round` or `sum`."""
    if self.f_globals is vars(sys.modules["__main__"]):
        add_guard(self.import_source("__main__"), GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
    return plain(self, name)


@patch("symbolic_convert.is_stdlib")
def _guard_environment(plain: Any, module: Any) -> bool:
    """Dynamo takes the globals of the standard library for constants, `os.environ` among them."""
    return module is not os and plain(module)


@patch("variables.nn_module.UnspecializedNNModuleVariable.call_function")
def _guard_forward_and_global_hooks(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would notice neither a new `forward` for a class of torch.nn nor the first global hook."""
    owner = next(base for base in type(self.value).__mro__ if "forward" in vars(base))
    if self.source and hasattr(vars(owner)["forward"], "__code__"):
        add_guard(source_of_member(self, tx, "forward"), GuardBuilder.CLOSURE_MATCH)
    for name in _GLOBAL_HOOKS:
        add_guard(AttrSource(tx.nn_modules_globals_vt.source, name), GuardBuilder.SEQUENCE_LENGTH)
    return plain(self, tx, *args, **kwargs)
