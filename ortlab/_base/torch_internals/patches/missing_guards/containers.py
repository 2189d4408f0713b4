"""Guards on what dicts and lists hold, and in which order."""

from collections import OrderedDict, defaultdict
from typing import Any

from torch._dynamo.source import GlobalSource
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, SymNodeVariable
from torch._dynamo.variables.builder import VariableBuilder

from ortlab._base.torch_internals.patches.registry import patch, patch_if_present

from .adding import add_guard, add_python_guard, guard_presence


@patch("variables.dicts.ConstDictVariable.getitem_const_raise_exception_if_absent")
def _guard_missing_key(plain: Any, self: Any, tx: Any, key: Any) -> Any:
    if key not in self:
        self.install_dict_contains_guard(tx, [key])
    return plain(self, tx, key)


@patch("variables.builder.VariableBuilder._wrap")
def _guard_default_factory(plain: Any, self: Any, value: Any) -> Any:
    """Dynamo never runs its guards on the attributes of a dict, so a `defaultdict`'s factory is reached as a global."""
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


@patch("variables.dicts.ConstDictVariable.install_dict_contains_guard")
def _guard_key(plain: Any, self: Any, tx: Any, args: Any) -> Any:
    """Dynamo checks a key's presence only if the key is a literal."""
    key = args[0]
    if self.source and key.is_python_constant() and type(key.as_python_constant()) in (str, bytes, int):
        if not tx.output.side_effects.is_modified(self):
            guard_presence(self.source, key.as_python_constant(), is_present=key in self)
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


@patch_if_present("variables.dicts.ConstDictVariable.unpack_var_sequence")
def _guard_order_of_keys(plain: Any, self: Any, tx: Any) -> Any:
    _guard_order(self, tx)
    return plain(self, tx)


@patch("variables.dicts.ConstDictVariable.call_method", "variables.lists.ListVariable.call_method")
def _guard_copied_dicts(plain: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A copy has no source, so what it was made from is guarded now."""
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


@patch("guards.GuardBuilder.guard_on_dict_keys_and_order", "guards.GuardBuilder.guard_on_dict_keys_and_ignore_order")
def _guard_ordered_dict(plain: Any, self: Any, value: Any, guard: Any) -> Any:
    """Dynamo checks the order in which it was filled, which `move_to_end` does not change."""
    if isinstance(value, OrderedDict) and len(value) > 1:
        code, shown = f"order({guard.name}) == {_order(value)}", f"len({guard.name}) == {len(value)}"
        add_python_guard(self, guard, code, shown, order=_order)
    return plain(self, value, guard)


def _order(mapping: OrderedDict[Any, Any]) -> list[int]:
    places = {key: at for at, key in enumerate(dict.keys(mapping))}
    return [places[key] for key in OrderedDict.keys(mapping)]
