"""Guards that Dynamo leaves out on functions, classes and attributes."""

import itertools
import os
import sys
import threading
import types
from collections import deque
from typing import Any

from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import _import_module
from torch._dynamo.utils import check_constant_args
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import FunctionSpec
from torch._dynamo.variables.user_defined import UserDefinedVariable

from ortlab._base.folders import TORCH_FOLDER

from .patch import CALL_BUILTIN, CLASS, FINISH_GUARDS, FUNCTION, MODULE, OBJECT, TRANSLATOR, WRAP, before, instead_of
from .shared import add_guard, add_python_guard, break_at, patch_state, value_of

_LATER_CELL = "test_a_later_cell_changes_what_the_model_reads"
_GLOBAL_HOOKS = [f"_global_{phase}_{kind}" for phase in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)


@before(f"{OBJECT}.__init__", f"{CLASS}.__init__", test=_LATER_CELL)
def note_class(self: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    """Finds the classes whose members are guarded."""
    patch_state().members.meet(value if isinstance(value, type) else type(value))


@instead_of(CALL_BUILTIN, test=_LATER_CELL)
def note_class_check(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """`register` may later make a class a subclass of an abstract one."""
    answer = plain(self, tx, args, kwargs)
    if self.fn is isinstance and args[1].is_python_constant():
        patch_state().members.note_check(args[0].python_type(), args[1].as_python_constant())
    elif self.fn is issubclass and check_constant_args(args, kwargs):
        patch_state().members.note_check(*(each.as_python_constant() for each in args))
    return answer


@before("output_graph.OutputGraph.call_user_compiler", test="test_a_tensor_of_a_class_is_an_input")
def note_inputs(self: Any, *args: Any, **kwargs: Any) -> None:
    """A class's member that the graph takes as an input may change freely."""
    patch_state().members.inputs = [each.source.name for each in self.graphargs if each.source]


@instead_of(FINISH_GUARDS, test=_LATER_CELL)
def guard_class_members(plain: Any, self: Any, builder: Any, *args: Any) -> Any:
    """Methods are patched, also those of torch, and those that are reached through super() or a new object."""
    result = plain(self, builder, *args)  # Dynamo's own guards go first, since they say more about a change
    patch_state().members.guard(builder.guard_manager.root, self.output_graph)
    return result


@before(f"{FUNCTION}.bind_args", test="test_a_local_class_changes_its_closure")
def guard_code(self: Any, tx: Any, *args: Any, **kwargs: Any) -> None:
    """A reload changes a function's code in place. Without a source, its closure is taken for a constant."""
    if isinstance(self.fn, types.FunctionType) and not self.fn.__code__.co_filename.startswith(TORCH_FOLDER):
        source = getattr(self, "source_fn", self.source)
        # Dynamo takes the getter of some descriptors, such as an enum's `value`, for a bound method.
        is_bound = source and source.name.endswith(".__func__")
        if not source or (is_bound and not hasattr(value_of(source.base, tx.output), "__func__")):
            source = GlobalSource(tx.output.install_global_by_id("__function", self.fn))
        self.get_source = lambda: source
        add_guard(source, GuardBuilder.CLOSURE_MATCH)


@instead_of("variables.misc.SuperVariable._resolved_getattr_and_source", test=_LATER_CELL)
def guard_member_of_super(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """What super() finds for a new object has no source, so a list there would be taken for a constant."""
    member, source = plain(self, tx, name)
    kind = self.objvar.python_type()
    classes = (self.objvar.value if issubclass(kind, type) else kind).__mro__
    after = itertools.dropwhile(lambda each: each is not self.typevar.as_python_constant(), classes)
    if member is not next((vars(each)[name] for each in list(after)[1:] if name in vars(each)), member):
        break_at("a base class's member that is false")  # Dynamo passes over it
    if source is None and not callable(member) and not hasattr(type(member), "__get__"):
        source = GlobalSource(tx.output.install_global_by_id("__member", member))
    return member, source


@before(
    f"{OBJECT}.generic_getattr >=2.13", f"{OBJECT}.var_getattr <2.13", test="test_an_attribute_that_shadows_a_layer"
)
def guard_against_shadow(self: Any, tx: Any, name: str) -> None:
    """A layer or a method is hidden by an attribute of the same name that comes later."""
    patch_state().members.names.add(name)  # it may have been computed, and so be in no code
    has_plain_dict = hasattr(self.value, "__dict__") and not isinstance(self.value, threading.local)
    if self.source and has_plain_dict and name not in vars(self.value):
        add_guard(self.source, GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)


@instead_of("variables.functions._get_spec", test=_LATER_CELL)
def read_signature_afresh(plain: Any, function: Any) -> Any:
    """A reload changes a function's parameters in place."""
    return FunctionSpec(function)


@before(
    "variables.dicts.SideEffectsProxyDict.__contains__ >=2.12", test="test_an_attribute_that_comes_and_goes_in_vars"
)
def guard_key_of_vars(self: Any, key: Any) -> None:
    """Dynamo does not guard whether vars(obj) has a name."""
    _guard_attribute_in_vars(self.item, self._maybe_unwrap_key(key))


def _guard_attribute_in_vars(variable: Any, name: Any) -> None:
    if isinstance(variable, UserDefinedVariable) and variable.source and isinstance(name, str):
        add_guard(variable.source, _check_attribute, name=name)


@before(
    f"{OBJECT}.has_key_in_generic_dict <2.12",
    f"{CLASS}.has_key_in_generic_dict <2.12",
    test="test_an_attribute_that_comes_and_goes_in_vars",
)
def guard_name_in_vars(self: Any, tx: Any, name: str) -> None:
    """Dynamo does not guard whether vars(obj) has a name, which an older release asks here."""
    _guard_attribute_in_vars(self, name)


@before("variables.dicts.SideEffectsProxyDict.__iter__ >=2.12", test="test_an_attribute_that_comes_and_goes_in_vars")
def guard_all_vars(self: Any) -> None:
    """Dynamo does not guard the names in vars(obj) when they are listed."""
    if isinstance(self.item, UserDefinedObjectVariable) and self.item.source:
        add_guard(self.item.source, _check_attributes)


def _check_attribute(builder: Any, guard: Any, name: str) -> None:
    is_there = name in vars(builder.get(guard))
    negation, attributes = "" if is_there else "not ", f"{guard.name}.__dict__"
    code, shown = f"{negation}{name!r} in {attributes}", f"{negation}___dict_contains({name!r}, {attributes})"
    add_python_guard(builder, code, shown)


def _check_attributes(builder: Any, guard: Any) -> None:
    names = list(vars(builder.get(guard)))
    add_python_guard(builder, f"[*{guard.name}.__dict__] == {names!r}", f"len({guard.name}.__dict__) == {len(names)}")


@instead_of(WRAP, test="test_an_activation_that_is_a_method_of_tensors")
def guard_identity(plain: Any, self: Any, value: Any) -> Any:
    """Dynamo does not guard Tensor.relu and its like, an object(), a class in a closure, or a deque's maxlen."""
    variable = plain(self, value)
    is_class_in_closure = type(value) is type and "__closure__" in self.source.name
    if isinstance(value, _DESCRIPTORS) or type(value) is object or is_class_in_closure:
        add_guard(self.source, GuardBuilder.ID_MATCH)
    elif type(value) is deque:
        add_guard(AttrSource(self.source, "maxlen"), GuardBuilder.CONSTANT_MATCH)
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


@before(f"{FUNCTION}.call_obj_hasattr", "variables.misc.PythonModuleVariable.call_obj_hasattr", test=_LATER_CELL)
def guard_attribute_of_function_or_module(self: Any, tx: Any, name: str) -> None:
    """A function or a Python module may gain an attribute."""
    if self.source and not name.startswith("__") and not getattr(self, "is_torch", False):
        add_guard(self.source, _check_attribute, name=name)


@before(f"{TRANSLATOR}.load_builtin_from_argval", test=_LATER_CELL)
def guard_against_new_global(self: Any, name: str) -> None:
    """A later cell may define its own `round` or `sum`."""
    if self.f_globals.get("__name__") == "__main__":
        add_guard(_holder_of_globals(self), GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)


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


@instead_of(
    "symbolic_convert.InliningInstructionTranslator.get_globals_source_and_value",
    test="test_a_function_reads_the_globals_of_its_own_script",
)
def read_own_globals(plain: Any, self: Any, name: str) -> Any:
    """Dynamo finds a function's globals by its module's name, which after %run names another module."""
    if _has_importable_globals(self):
        return plain(self, name)
    source = _holder_of_globals(self)
    holder = self.output.global_scope[source.global_name]
    return holder, VariableBuilder(self, source)(holder), AttrSource(source, name)


@instead_of(f"{TRANSLATOR}.import_source", test="test_a_module_that_forward_imports")
def guard_import(plain: Any, self: Any, name: str) -> Any:
    """Dynamo remembers the first module of each name, but an `import` finds what is in sys.modules now."""
    if self.current_instruction.opname != "IMPORT_NAME" or name.partition(".")[0] in ("torch", "sys"):
        return plain(self, name)
    loaded = AttrSource(plain(self, "sys"), "modules")
    for each in {name, self.current_instruction.argval} & sys.modules.keys():  # `import a.b` gives `a`, and loads both
        add_guard(DictGetItemSource(loaded, each), GuardBuilder.ID_MATCH)
    return DictGetItemSource(loaded, name)


@instead_of("symbolic_convert.is_stdlib", test="test_an_environment_variable")
def guard_environment(plain: Any, module: Any) -> bool:
    """Dynamo takes the globals of the standard library for constants, os.environ among them."""
    return module is not os and plain(module)


@before(f"{MODULE}.call_function", test="test_a_global_hook")
def guard_global_hooks(self: Any, tx: Any, *args: Any, **kwargs: Any) -> None:
    """Dynamo would not notice the first global hook."""
    for name in _GLOBAL_HOOKS:
        add_guard(AttrSource(tx.nn_modules_globals_vt.source, name), GuardBuilder.SEQUENCE_LENGTH)
