"""Guards that Dynamo leaves out on data: constants, what dicts hold and in which order, and what is shared."""

import functools
import re
from collections import OrderedDict, defaultdict
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_no_tensor_aliasing_guard, install_object_aliasing_guard
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, SymNodeVariable
from torch._dynamo.variables.builder import VariableBuilder

from ortlab._base.torch_internals.older_torch import BEFORE_2_12
from ortlab._base.torch_internals.tracing import storage_id, version

from .patch import DICT, FINISH_GUARDS, WRAP, before, instead_of
from .shared import add_guard, add_python_guard

SHARED_MEMORY = "the same inputs share memory"
SEPARATE_OBJECTS = "Duplicate tensors found"  # as Dynamo spells the failure of its own check

_LATER_CELL = "test_a_later_cell_changes_what_the_model_reads"
_MODULE_INTERNALS = re.compile(r"(__dict__\)?|\._(modules|parameters|buffers|\w*hooks\w*))$")


@instead_of("guards.Guard.create", test=_LATER_CELL)
def guard_exact_constant(plain: Any, self: Any, builder: Any) -> Any:
    """Dynamo compares constants with ==, for which (2,) is (2.0,) and 0.0 is -0.0."""
    result = plain(self, builder)
    if self.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH"):
        value = builder.get(self)
        if isinstance(value, tuple | slice | complex | set | frozenset) or (isinstance(value, float) and value == 0):
            text = repr(value)
            same = object() if isinstance(value, set) else value  # a set may change in place
            check = builder.get_guard_manager(self).add_lambda_guard
            check(lambda now: now is same or repr(now) == text, [f"{self.name} == {text}"], None)
    return result


@instead_of("variables.builder.make_dupe_guard", test="test_an_argument_that_once_was_a_global")
def guard_same_objects(plain: Any, source: Any, other: Any) -> Any:
    """An argument that once was a global would take that global's place for ever."""
    guard = plain(source, other)
    if guard is None and other and other != source:
        return functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=other)
    return guard


@before(FINISH_GUARDS, test=_LATER_CELL)
def guard_separate_objects(self: Any, builder: Any, *args: Any) -> None:
    """Two layers or lists may be tied later, which `is` and every change to either would show."""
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
        add_python_guard(builder, code, SEPARATE_OBJECTS)


def _has_identity(value: Any) -> bool:
    """Whether it may matter which object it is, beyond what its other guards say."""
    kind = type(value)
    if issubclass(kind, type | tuple | str | int | float):
        return False
    if kind is FunctionType:
        return value.__closure__ is not None  # only its code is guarded
    return kind.__module__ != "builtins" or kind in (list, dict, set)


@before(f"{DICT}.getitem_const_raise_exception_if_absent", test=_LATER_CELL)
def guard_missing_key(self: Any, tx: Any, key: Any) -> None:
    """A key whose KeyError was caught may be there later."""
    if key not in self:
        self.install_dict_contains_guard(tx, [key])


@instead_of(WRAP, test="test_the_factory_of_a_defaultdict")
def guard_default_factory(plain: Any, self: Any, value: Any) -> Any:
    """Dynamo never runs its guards on the attributes of a dict, such as a defaultdict's factory."""
    variable = plain(self, value)
    if type(value) is defaultdict:
        factory = value.default_factory
        source = GlobalSource(self.tx.output.install_global_by_id("__factory", factory))
        variable.default_factory = VariableBuilder(self.tx, source)(factory)
        add_guard(self.source, _check_factory)
    return variable


def _check_factory(builder: Any, guard: Any) -> None:
    name, identity = f"{guard.name}.default_factory", id(builder.get(guard).default_factory)
    add_python_guard(builder, f"id({name}) == {identity}", f"___check_obj_id({name}, {identity})")


@instead_of(f"{DICT}.install_dict_contains_guard", test=_LATER_CELL)
def guard_key(plain: Any, self: Any, tx: Any, args: Any) -> Any:
    """Dynamo checks a key's presence only if the key is a literal."""
    key = args[0].as_python_constant() if self.source and args[0].is_python_constant() else None
    if type(key) not in (str, bytes, int):
        self.install_dict_keys_match_guard()
        plain(self, tx, args)
    elif not tx.output.side_effects.is_modified(self):
        is_present = args[0] in self
        if BEFORE_2_12:
            add_guard(self.source, GuardBuilder.DICT_CONTAINS, key=key, invert=not is_present)
        else:
            check = GuardBuilder.DICT_CONTAINS if is_present else GuardBuilder.DICT_NOT_CONTAINS
            add_guard(self.source, check, key=key)


@instead_of("variables.dicts.SetVariable.install_dict_contains_guard <2.12", test=_LATER_CELL)
def skip_key_of_set(plain: Any, *args: Any) -> None:
    """A set is guarded as a whole. It is a kind of dict here, and the patch before would fail on it."""
    return


@instead_of("variables.lists.iter_contains", "utils.iter_contains", test="test_python_on_a_changing_size")
def guard_membership(plain: Any, items: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
    """In `8 in x.shape`, Dynamo would pass over the sizes that are symbolic."""
    items = list(items)
    if wanted.is_python_constant() and isinstance(number := wanted.as_python_constant(), int | float):
        for each in items:
            if isinstance(each, SymNodeVariable) and each.sym_num == number:
                return ConstantVariable.create(True)
    return plain(items, wanted, *args, **kwargs)


@before("side_effects.SideEffects.mutation", test="test_a_dict_keeps_the_keys_that_were_not_popped")
def guard_keys(self: Any, variable: Any) -> None:
    """Dynamo repeats a `pop` by refilling the dict with the keys that it saw, in the order that it saw."""
    if isinstance(variable, ConstDictVariable):
        variable.install_dict_keys_match_guard()
        if variable.source:
            self.output_graph_weakref().guard_on_key_order.add(variable.source)


@before(
    f"{DICT}.call_method", "variables.lists.ListVariable.call_method", test="test_keyword_arguments_in_another_order"
)
def guard_copied_dicts(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> None:
    """A copy has no source, so the dict that it is made from must be guarded at once."""
    if name in ("copy", "update", "extend", "__or__"):
        for each in self, *args:
            guard_order_of_keys.function(each, tx)


@before(f"{DICT}.unpack_var_sequence", test=_LATER_CELL)
def guard_order_of_keys(variable: Any, tx: Any) -> None:
    """Listing a dict shows the order of its keys. Keyword arguments too may be handed on, and gone through in order."""
    is_dict = isinstance(variable, ConstDictVariable) and issubclass(variable.python_type(), dict)
    if is_dict and variable.source:
        variable.install_dict_keys_match_guard()
        tx.output.guard_on_key_order.add(variable.source)


@before(
    "guards.GuardBuilder.guard_on_dict_keys_and_order",
    "guards.GuardBuilder.guard_on_dict_keys_and_ignore_order",
    test=_LATER_CELL,
)
def guard_ordered_dict(self: Any, value: Any, guard: Any) -> None:
    """Dynamo checks the order in which an OrderedDict was filled, which move_to_end does not change."""
    if isinstance(value, OrderedDict) and len(value) > 1:
        code, shown = f"order({guard.name}) == {_order(value)}", f"len({guard.name}) == {len(value)}"
        add_python_guard(self, code, shown, order=_order)


def _order(mapping: OrderedDict[Any, Any]) -> list[int]:
    places = {key: at for at, key in enumerate(dict.keys(mapping))}
    return [places[key] for key in OrderedDict.keys(mapping)]


@before("guards.Guard.create", test="test_a_nested_tensor_within_an_argument")
def guard_against_nested(self: Any, builder: Any) -> None:
    """Dynamo's check of a tensor aborts the process when it meets a nested one, so ours goes first."""
    if self.create_fn_name() == "TENSOR_MATCH" and not isinstance(builder.get(self), torch.nn.Parameter):
        builder.get_guard_manager(self).add_lambda_guard(_is_not_nested, [f"not {self.name}.is_nested"], None)


def _is_not_nested(value: Any) -> bool:
    return not (type(value) is torch.Tensor and value.is_nested)


@instead_of(
    "output_graph.SubgraphTracer.create_graph_input", test="test_an_input_becomes_a_view_of_a_buffer_that_is_written"
)
def note_version(plain: Any, self: Any, name: str, kind: Any, example: Any, *args: Any, **kwargs: Any) -> Any:
    """Finds the inputs that a graph writes to."""
    proxy = plain(self, name, kind, example, *args, **kwargs)
    proxy.node.meta["first_version"] = version(example) if isinstance(example, torch.Tensor) else None
    return proxy


def is_written(placeholder: torch.fx.Node) -> bool:
    """Whether the traced graph changes this input in place, as autograd sees it."""
    before = placeholder.meta.get("first_version")
    return before is not None and version(placeholder.meta["example_value"]) != before


@before("output_graph.OutputGraph.call_user_compiler", test="test_an_input_becomes_a_view_of_a_buffer_that_is_written")
def guard_shared_memory(self: Any, *args: Any, **kwargs: Any) -> None:
    """A graph that writes to an input holds only while the same inputs share their memory."""
    inputs = [each for each in self.graphargs if isinstance(each.example, torch.Tensor) and not each.pass_arg_as_tensor]
    written = [node.meta["grapharg"].example for node in self.placeholders if is_written(node)]
    if all(each.dim() == 0 and not each.is_floating_point() for each in written):  # such as BatchNorm's counter
        inputs = [each for each in inputs if not isinstance(each.example, torch.nn.Parameter)]
    if written and len(inputs) > 1:
        names, pattern = ", ".join(each.source.name for each in inputs), _sharing(*(each.example for each in inputs))
        code = f"sharing({names}) == {pattern}"
        add_guard(inputs[0].source, lambda builder, _: add_python_guard(builder, code, SHARED_MEMORY, sharing=_sharing))


def _sharing(*tensors: torch.Tensor) -> dict[int, int]:
    """For each tensor that shares memory with an earlier one, the place of that."""
    first: dict[int, int] = {}
    places = (first.setdefault(storage_id(tensor), at) for at, tensor in enumerate(tensors))
    return {at: place for at, place in enumerate(places) if place != at}
