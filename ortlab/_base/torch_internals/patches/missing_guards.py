"""Guards that Dynamo leaves out, since it assumes that code and classes never change. In a notebook they do."""

import functools
import os
import types
from collections import OrderedDict, deque
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, GetItemSource, GlobalSource, TypeDictSource, TypeMROSource
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, SymNodeVariable, UserDefinedObjectVariable
from torch._dynamo.variables.functions import FunctionSpec

from ortlab._base.torch_internals.modules import TORCH_FOLDER
from ortlab._base.torch_internals.tracing import storage_id, version

from .registry import patch, patch_if_present

SHARED_MEMORY = "the same inputs share memory"
_GLOBAL_HOOKS = [f"_global_{phase}_{kind}" for phase in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)


def _guard(source: Any, check: Any, **options: Any) -> None:
    install_guard(source.make_guard(_bound(check, **options) if options else check))


@functools.lru_cache(4096)
def _bound(check: Any, **options: Any) -> Any:
    """Dynamo drops a repeated guard only if its function is the same object."""
    return functools.partial(check, **options)


@patch("variables.functions.UserFunctionVariable.bind_args")
def _guard_code(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Methods are reassigned and reloaded. And without a source, a function's closure is taken for a constant."""
    if isinstance(self.fn, types.FunctionType) and not self.fn.__code__.co_filename.startswith(TORCH_FOLDER):
        source = _source_of_function(self, tx)
        self.get_source = lambda: source
        _guard(source, GuardBuilder.CLOSURE_MATCH)
    return plain(self, tx, *args, **kwargs)


def _source_of_function(variable: Any, tx: Any) -> Any:
    function, owner = variable.fn, getattr(variable, "obj", None)
    if source := getattr(variable, "source_fn", variable.source):
        return source
    if isinstance(owner, UserDefinedObjectVariable) and owner.cls_source:
        # A method may be known by other names than its own, and Dynamo does not say by which it was found.
        members = {name: member for kind in type(owner.value).__mro__[::-1] for name, member in vars(kind).items()}
        sources = [owner.get_source_by_walking_mro(tx, name) for name, each in members.items() if each is function]
        for other in sources[1:]:
            _guard(other, GuardBuilder.CLOSURE_MATCH)
        if sources:
            return sources[0]
    return GlobalSource(tx.output.install_global_by_id("__function", function))


@patch("variables.functions._get_spec")
def _read_signature_afresh(plain: Any, function: Any) -> Any:
    return FunctionSpec(function)  # a reload changes the parameters of a function in place


@patch("variables.user_defined.UserDefinedObjectVariable.get_source_by_walking_mro")
def _guard_against_override(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """An inherited member may later be overridden by the object's own class."""
    if name not in vars(type(self.value)):
        _guard_classes_lack(self, tx, name, count=1)
    return plain(self, tx, name)


@patch("variables.user_defined.UserDefinedObjectVariable.generic_getattr")
def _guard_against_shadow(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """What `__getattr__` finds, such as a layer, is hidden by any attribute of that name that comes later."""
    kind = type(self.value)
    is_missing = name not in getattr(self.value, "__dict__", (name,)) and not any(name in vars(k) for k in kind.__mro__)
    if is_missing and self.source and self.cls_source:
        _guard(self.source, GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=name)
        _guard_classes_lack(self, tx, name, count=len(kind.__mro__))
    return plain(self, tx, name)


@patch("variables.user_defined.UserDefinedObjectVariable.resolve_type_attr")
def _guard_member_of_new_object(plain: Any, self: Any, tx: Any, name: str, member: Any, source: Any) -> Any:
    """An object that the traced call makes has no source, but its class has."""
    if isinstance(member, staticmethod | classmethod) and self.source is None and self.cls_source:
        _guard(self.get_source_by_walking_mro(tx, name), GuardBuilder.ID_MATCH)
    return plain(self, tx, name, member, source)


@patch_if_present("variables.user_defined.UserDefinedObjectVariable._maybe_lookup_method")
def _guard_special_method_of_new_object(plain: Any, self: Any, tx: Any, name: str) -> Any:
    """Newer versions of torch find `__len__` and its like in this way."""
    is_python = isinstance(self.lookup_class_mro_attr(name), types.FunctionType | staticmethod | classmethod)
    if is_python and self.source is None and self.cls_source:
        _guard(self.get_source_by_walking_mro(tx, name), GuardBuilder.ID_MATCH)
    return plain(self, tx, name)


@patch("variables.dicts.SideEffectsProxyDict.__contains__")
def _guard_attribute_in_vars(plain: Any, self: Any, key: Any) -> bool:
    """Dynamo does not guard which names `vars(obj)` has."""
    name = self._maybe_unwrap_key(key)
    if isinstance(self.item, UserDefinedObjectVariable) and self.item.source and isinstance(name, str):
        _guard(self.item.source, _check_attribute, name=name)
    return plain(self, key)


@patch("variables.dicts.SideEffectsProxyDict.__iter__")
def _guard_all_vars(plain: Any, self: Any) -> Any:
    if isinstance(self.item, UserDefinedObjectVariable) and self.item.source:
        _guard(self.item.source, _check_attributes)
    return plain(self)


def _check_attribute(builder: Any, guard: Any, name: str) -> None:
    is_there = name in vars(builder.get(guard))
    code = f"{'' if is_there else 'not '}___dict_contains({name!r}, {guard.name}.__dict__)"
    _check(builder, guard, code, code)


def _check_attributes(builder: Any, guard: Any) -> None:
    names = list(vars(builder.get(guard)))
    _check(builder, guard, f"[*{guard.name}.__dict__] == {names!r}", f"len({guard.name}.__dict__) == {len(names)}")


def _guard_classes_lack(variable: Any, tx: Any, name: str, count: int) -> None:
    for index, kind in enumerate(type(variable.value).__mro__[:count]):
        is_library = kind.__module__.partition(".")[0] in ("torch", "builtins")
        if not is_library and (id(kind), name) not in tx.output.guarded_mro_absent_keys:
            tx.output.guarded_mro_absent_keys.add((id(kind), name))
            source = GetItemSource(TypeMROSource(variable.cls_source), index) if index else variable.cls_source
            _guard(TypeDictSource(source), GuardBuilder.DICT_NOT_CONTAINS, key=name)


@patch("variables.builder.VariableBuilder._wrap")
def _guard_identity(plain: Any, self: Any, value: Any) -> Any:
    """Dynamo does not guard `Tensor.relu` and its like, a class in a closure, or the `maxlen` of a deque."""
    variable = plain(self, value)
    if isinstance(value, _DESCRIPTORS) or (type(value) is type and "__closure__" in self.source.name):
        _guard(self.source, GuardBuilder.ID_MATCH)
    elif type(value) is deque:
        _guard(AttrSource(self.source, "maxlen"), GuardBuilder.CONSTANT_MATCH)
        variable.maxlen = ConstantVariable.create(value.maxlen)
    return variable


@patch("symbolic_convert.is_stdlib")
def _guard_environment(plain: Any, module: Any) -> bool:
    """Dynamo takes the globals of the standard library for constants, `os.environ` among them."""
    return module is not os and plain(module)


@patch("variables.dicts.ConstDictVariable.getitem_const_raise_exception_if_absent")
def _guard_missing_key(plain: Any, self: Any, tx: Any, key: Any) -> Any:
    if key not in self:
        self.install_dict_contains_guard(tx, [key])
    return plain(self, tx, key)


@patch("variables.dicts.ConstDictVariable.install_dict_contains_guard")
def _guard_key(plain: Any, self: Any, tx: Any, args: Any) -> Any:
    """Dynamo checks a key's presence only if the key is a literal."""
    key = args[0]
    if self.source and key.is_python_constant() and type(key.as_python_constant()) in (str, bytes, int):
        if not tx.output.side_effects.is_modified(self):
            check = GuardBuilder.DICT_CONTAINS if key in self else GuardBuilder.DICT_NOT_CONTAINS
            _guard(self.source, check, key=key.as_python_constant())
    else:
        self.install_dict_keys_match_guard()
        plain(self, tx, args)


@patch("variables.lists.iter_contains", "utils.iter_contains")
def _guard_membership(plain: Any, items: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
    """In `8 in x.shape`, Dynamo would pass over the sizes that are symbolic. Comparing one adds a guard."""
    items = list(items)
    if wanted.is_python_constant() and isinstance(number := wanted.as_python_constant(), int | float):
        for each in items:
            if isinstance(each, SymNodeVariable) and each.sym_num == number:
                return ConstantVariable.create(True)
    return plain(items, wanted, *args, **kwargs)


@patch("side_effects.SideEffects.mutation")
def _guard_keys(plain: Any, self: Any, variable: Any) -> Any:
    """Dynamo replays a `pop` by refilling the dict with the keys that it saw, in the order that it saw."""
    if isinstance(variable, ConstDictVariable):
        variable.install_dict_keys_match_guard()
        if variable.source:
            self.output_graph_weakref().guard_on_key_order.add(variable.source)
    return plain(self, variable)


@patch("variables.nn_module.UnspecializedNNModuleVariable.call_function")
def _guard_forward_and_global_hooks(plain: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would notice neither a new `forward` for a class of torch.nn nor the first global hook."""
    owner = next(base for base in type(self.value).__mro__ if "forward" in vars(base))
    if self.source and hasattr(vars(owner)["forward"], "__code__"):
        _guard(self.get_source_by_walking_mro(tx, "forward"), GuardBuilder.CLOSURE_MATCH)
    for name in _GLOBAL_HOOKS:
        _guard(AttrSource(tx.nn_modules_globals_vt.source, name), GuardBuilder.SEQUENCE_LENGTH)
    return plain(self, tx, *args, **kwargs)


@patch("guards.Guard.create")
def _add_to_guard(plain: Any, self: Any, builder: Any) -> Any:
    kind = self.create_fn_name()
    if kind == "TENSOR_MATCH" and not isinstance(builder.get(self), torch.nn.Parameter):
        # Dynamo's check aborts the process when it meets a nested tensor, so ours goes first.
        builder.get_guard_manager(self).add_lambda_guard(_is_not_nested, [f"not {self.name}.is_nested"], None)
    elif kind == "DICT_KEYS_MATCH" and isinstance(value := builder.get(self), OrderedDict) and len(value) > 1:
        # Dynamo checks the order in which it was filled, which `move_to_end` does not change.
        _check(builder, self, f"order({self.name}) == {_order(value)}", f"len({self.name}) == {len(value)}")
    return plain(self, builder)


def _order(mapping: OrderedDict[Any, Any]) -> list[int]:
    places = {key: at for at, key in enumerate(dict.keys(mapping))}
    return [places[key] for key in OrderedDict.keys(mapping)]


def _is_not_nested(value: Any) -> bool:
    return not (type(value) is torch.Tensor and value.is_nested)


@patch("output_graph.SubgraphTracer.create_graph_input")
def _note_version(plain: Any, self: Any, name: str, kind: Any, example: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = plain(self, name, kind, example, *args, **kwargs)
    proxy.node.meta["first_version"] = version(example) if isinstance(example, torch.Tensor) else None
    return proxy


@patch("output_graph.OutputGraph.call_user_compiler")
def _guard_shared_memory(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A graph that writes to an input holds only while the same inputs share their memory."""
    inputs = [each for each in self.graphargs if isinstance(each.example, torch.Tensor) and not each.pass_arg_as_tensor]
    versions = {id(node.meta["grapharg"]): node.meta.get("first_version") for node in self.placeholders}
    written = [each.example for each in inputs if version(each.fake_tensor) != versions[id(each)]]
    if all(each.dim() == 0 and not each.is_floating_point() for each in written):  # such as BatchNorm's counter
        inputs = [each for each in inputs if not isinstance(each.example, torch.nn.Parameter)]
    if written and len(inputs) > 1:
        names, pattern = ", ".join(each.source.name for each in inputs), _sharing(*(each.example for each in inputs))
        check = functools.partial(_check, code=f"sharing({names}) == {pattern}", shown=SHARED_MEMORY)
        install_guard(inputs[0].source.make_guard(check))
    return plain(self, *args, **kwargs)


def _sharing(*tensors: torch.Tensor) -> dict[int, int]:
    """For each tensor that shares memory with an earlier one, the place of that."""
    first: dict[int, int] = {}
    places = (first.setdefault(storage_id(tensor), at) for at, tensor in enumerate(tensors))
    return {at: place for at, place in enumerate(places) if place != at}


def _check(builder: Any, guard: Any, code: str, shown: str) -> None:
    """Adds a guard that is written in Python, and runs after all others."""
    names = _get_closure_vars() | {"order": _order, "sharing": _sharing}
    builder.add_python_lambda_leaf_guard_to_root([code], [shown], closure_vars=names)
