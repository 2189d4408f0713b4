"""Guards that Dynamo leaves out on data: constants, what dicts hold and in which order, and what is shared."""

import functools
import re
from collections import OrderedDict, defaultdict
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.guards import (
    GuardBuilder,
    install_guard,
    install_no_tensor_aliasing_guard,
    install_object_aliasing_guard,
)
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, SymNodeVariable
from torch._dynamo.variables.builder import VariableBuilder

from ortlab._base.torch_internals.older_torch import BEFORE_2_12
from ortlab._base.torch_internals.tracing import storage_id, version

from .shared import add_guard, add_python_guard

SHARED_MEMORY = "the same inputs share memory"
SEPARATE_OBJECTS = "Duplicate tensors found"  # as Dynamo spells the failure of its own check

_MODULE_INTERNALS = re.compile(r"(__dict__\)?|\._(modules|parameters|buffers|\w*hooks\w*))$")


def guard_exact_constant(plain: Any, self: Any, builder: Any) -> Any:
    result = plain(self, builder)
    if self.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH"):
        value = builder.get(self)
        if isinstance(value, tuple | slice | complex | set | frozenset) or (isinstance(value, float) and value == 0):
            text = repr(value)
            same = object() if isinstance(value, set) else value  # a set may change in place
            check = builder.get_guard_manager(self).add_lambda_guard
            check(lambda now: now is same or repr(now) == text, [f"{self.name} == {text}"], None)
    return result


def guard_same_objects(plain: Any, source: Any, other: Any) -> Any:
    guard = plain(source, other)
    if guard is None and other and other != source:
        return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=other)
    return guard


def guard_separate_objects(plain: Any, self: Any, builder: Any, *args: Any) -> Any:
    managers = builder._cached_guard_managers
    first_names: dict[int, str] = {}
    dicts: list[str] = []
    others: list[str] = []
    for name, value in {source.name: value for source, value in builder.src_get_value_cache.items()}.items():
        if name not in managers or not _has_identity(value) or _MODULE_INTERNALS.search(name):
            continue
        if (first := first_names.setdefault(id(value), name)) == name:
            (dicts if isinstance(value, dict) else others).append(name)
        elif managers[first] is not managers[name]:
            install_object_aliasing_guard(managers[first], managers[name], [f"{first} is {name}"], None)
    # Dynamo's check of tensors is quick, and serves any object but a dict.
    if len(others) > 1:
        install_no_tensor_aliasing_guard([managers[name] for name in others], others, [SEPARATE_OBJECTS], None)
    if len(dicts) > 1:
        code = f"len(set(map(id, [{', '.join(dicts)}]))) == {len(dicts)}"
        builder.add_python_lambda_leaf_guard_to_root([code], [SEPARATE_OBJECTS])
    return plain(self, builder, *args)


def _has_identity(value: Any) -> bool:
    """Whether it may matter which object it is, beyond what its other guards say."""
    kind = type(value)
    if issubclass(kind, type | tuple | str | int | float):
        return False
    if kind is FunctionType:
        return value.__closure__ is not None  # only its code is guarded
    return kind.__module__ != "builtins" or kind in (list, dict, set)


def guard_missing_key(plain: Any, self: Any, tx: Any, key: Any) -> Any:
    if key not in self:
        self.install_dict_contains_guard(tx, [key])
    return plain(self, tx, key)


def guard_default_factory(plain: Any, self: Any, value: Any) -> Any:
    variable = plain(self, value)
    if type(value) is defaultdict:
        factory = value.default_factory
        source = GlobalSource(self.tx.output.install_global_by_id("__factory", factory))
        variable.default_factory = VariableBuilder(self.tx, source)(factory)
        add_guard(self.source, _check_factory)
    return variable


def _check_factory(builder: Any, guard: Any) -> None:
    name, identity = f"{guard.name}.default_factory", id(builder.get(guard).default_factory)
    add_python_guard(builder, guard, f"id({name}) == {identity}", f"___check_obj_id({name}, {identity})")


def guard_key(plain: Any, self: Any, tx: Any, args: Any) -> Any:
    key = args[0]
    if self.source and key.is_python_constant() and type(key.as_python_constant()) in (str, bytes, int):
        if not tx.output.side_effects.is_modified(self):
            _guard_presence(self.source, key.as_python_constant(), is_present=key in self)
    else:
        self.install_dict_keys_match_guard()
        plain(self, tx, args)


def _guard_presence(source: Any, key: Any, *, is_present: bool) -> None:
    if BEFORE_2_12:
        add_guard(source, GuardBuilder.DICT_CONTAINS, key=key, invert=not is_present)
    else:
        add_guard(source, GuardBuilder.DICT_CONTAINS if is_present else GuardBuilder.DICT_NOT_CONTAINS, key=key)


def skip_key_of_set(plain: Any, *args: Any) -> None:
    return None


def guard_membership(plain: Any, items: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
    items = list(items)
    if wanted.is_python_constant() and isinstance(number := wanted.as_python_constant(), int | float):
        for each in items:
            if isinstance(each, SymNodeVariable) and each.sym_num == number:
                return ConstantVariable.create(True)
    return plain(items, wanted, *args, **kwargs)


def guard_keys(plain: Any, self: Any, variable: Any) -> Any:
    if isinstance(variable, ConstDictVariable):
        variable.install_dict_keys_match_guard()
        if variable.source:
            self.output_graph_weakref().guard_on_key_order.add(variable.source)
    return plain(self, variable)


def guard_order_of_keys(plain: Any, self: Any, tx: Any) -> Any:
    _guard_order(self, tx)
    return plain(self, tx)


def guard_copied_dicts(plain: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name in ("copy", "update", "extend", "__or__"):
        for each in self, *args:
            _guard_order(each, tx)
    return plain(self, tx, name, args, kwargs)


def _guard_order(variable: Any, tx: Any) -> None:
    """Keyword arguments too: a function that they are handed on to may go through them in order."""
    is_dict = isinstance(variable, ConstDictVariable) and issubclass(variable.python_type(), dict)
    if is_dict and variable.source:
        variable.install_dict_keys_match_guard()
        tx.output.guard_on_key_order.add(variable.source)


def guard_ordered_dict(plain: Any, self: Any, value: Any, guard: Any) -> Any:
    if isinstance(value, OrderedDict) and len(value) > 1:
        code, shown = f"order({guard.name}) == {_order(value)}", f"len({guard.name}) == {len(value)}"
        add_python_guard(self, guard, code, shown, order=_order)
    return plain(self, value, guard)


def _order(mapping: OrderedDict[Any, Any]) -> list[int]:
    places = {key: at for at, key in enumerate(dict.keys(mapping))}
    return [places[key] for key in OrderedDict.keys(mapping)]


def guard_against_nested(plain: Any, self: Any, builder: Any) -> Any:
    if self.create_fn_name() == "TENSOR_MATCH" and not isinstance(builder.get(self), torch.nn.Parameter):
        builder.get_guard_manager(self).add_lambda_guard(_is_not_nested, [f"not {self.name}.is_nested"], None)
    return plain(self, builder)


def _is_not_nested(value: Any) -> bool:
    return not (type(value) is torch.Tensor and value.is_nested)


def note_version(plain: Any, self: Any, name: str, kind: Any, example: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = plain(self, name, kind, example, *args, **kwargs)
    proxy.node.meta["first_version"] = version(example) if isinstance(example, torch.Tensor) else None
    return proxy


def is_written(placeholder: torch.fx.Node) -> bool:
    """Whether the traced graph changes this input in place, as autograd sees it."""
    before = placeholder.meta.get("first_version")
    return before is not None and version(placeholder.meta["example_value"]) != before


def guard_shared_memory(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = [each for each in self.graphargs if isinstance(each.example, torch.Tensor) and not each.pass_arg_as_tensor]
    written = [node.meta["grapharg"].example for node in self.placeholders if is_written(node)]
    if all(each.dim() == 0 and not each.is_floating_point() for each in written):  # such as BatchNorm's counter
        inputs = [each for each in inputs if not isinstance(each.example, torch.nn.Parameter)]
    if written and len(inputs) > 1:
        names, pattern = ", ".join(each.source.name for each in inputs), _sharing(*(each.example for each in inputs))
        check = functools.partial(
            add_python_guard, code=f"sharing({names}) == {pattern}", shown=SHARED_MEMORY, sharing=_sharing
        )
        install_guard(inputs[0].source.make_guard(check))
    return plain(self, *args, **kwargs)


def _sharing(*tensors: torch.Tensor) -> dict[int, int]:
    """For each tensor that shares memory with an earlier one, the place of that."""
    first: dict[int, int] = {}
    places = (first.setdefault(storage_id(tensor), at) for at, tensor in enumerate(tensors))
    return {at: place for at, place in enumerate(places) if place != at}
