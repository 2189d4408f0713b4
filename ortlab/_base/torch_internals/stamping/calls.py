"""Watches the calls that Dynamo traces into, and what they change, to know which can be copied."""

from typing import Any

from torch._dynamo.variables import (
    ConstantVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    UserMethodVariable,
)

from ortlab._base.torch_internals.patches.registry import patch

from .holes import Retrace
from .scopes import birth, clock
from .stamper import Stamper


@patch("variables.nn_module.UnspecializedNNModuleVariable.call_function")
def _call_module(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    return Stamper.of(tx.output).call(tx, None, [self, *args], kwargs, lambda: plain(self, tx, args, kwargs))


@patch("variables.functions.UserFunctionVariable.call_function")
def _call_function(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    stamper, everything = Stamper.of(tx.output), [*self.self_args(), *args]
    if stamper.may_be_hole(tx, everything):
        return stamper.hole(tx, _retrace(plain, self), everything, kwargs)
    source = getattr(self, "source_fn", self.source)  # its defaults and closure are guarded there
    callee = self.fn, source and source.name
    return stamper.call(tx, callee, everything, kwargs, lambda: plain(self, tx, args, kwargs))


def _call_method(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    stamper, everything = Stamper.of(tx.output), [*self.self_args(), *args]
    if stamper.may_be_hole(tx, everything):
        return stamper.hole(tx, _retrace(plain, self), everything, kwargs)
    return plain(self, tx, args, kwargs)


if not issubclass(UserMethodVariable, UserFunctionVariable):  # from torch 2.15
    patch("variables.functions.UserMethodVariable.call_function")(_call_method)


def _retrace(plain: Any, function: Any) -> Retrace:
    """Takes the object that a method is bound to as its first argument."""
    bound = len(function.self_args())
    return lambda tx, everything, kwargs: plain(function, tx, everything[bound:], kwargs)


@patch("variables.base.MutationType.__init__")
def _note_birth(plain: Any, self: Any, *args: Any) -> None:
    plain(self, *args)
    self.birth = next(clock)


@patch("side_effects.SideEffects.mutation")
def _note_changed_container(plain: Any, self: Any, variable: Any) -> Any:
    """Reads of a container are not seen, so once one from before the trace has changed, any call may depend on it."""
    output = self.output_graph_weakref()
    stamper, is_kwargs = Stamper.of(output), getattr(variable.source, "is_varkw", False)
    stamper.scope.change(variable)
    if is_kwargs:  # only the traced frame has it, and can pass it on
        stamper.records.clear()
    elif not birth(variable):
        stamper.is_off = True
    return plain(self, variable)


@patch("side_effects.SideEffects.store_attr")
def _note_set_attribute(plain: Any, self: Any, variable: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    stamper = Stamper.of(self.output_graph_weakref())
    if birth(variable):
        stamper.scope.change(variable)
    elif type(variable) is UserDefinedObjectVariable:
        content: Any = (type(value.value), repr(value.value)) if type(value) is ConstantVariable else next(clock)
        stamper.attributes = stamper.attributes | {(id(variable), name): content}
        stamper.scope.names.add(name)
    else:  # a module, a cell or a global, whose reads are not all seen
        stamper.scope.change(variable)
        stamper.records.clear()
        stamper.changed.update(identity for identity, each in self.id_to_variable.items() if each is variable)
    return plain(self, variable, name, value, *args, **kwargs)


@patch("variables.user_defined.UserDefinedObjectVariable.generic_getattr")
def _note_name(plain: Any, self: Any, tx: Any, name: str) -> Any:
    scope = Stamper.of(tx.output).scope
    scope.names.add(name)
    if name == "__dict__" and birth(self):  # reads through it are not all seen
        scope.touch(self)
    return plain(self, tx, name)


@patch("side_effects.SideEffects.load_attr")
def _note_read_attribute(plain: Any, self: Any, variable: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """This reads an attribute that the trace has set. It may lead to objects that change unseen."""
    value, stamper = plain(self, variable, name, *args, **kwargs), Stamper.of(self.output_graph_weakref())
    stamper.scope.names.add(name)
    if birth(variable) or type(value) is not ConstantVariable:
        stamper.scope.touch(variable if birth(variable) else value)
    return value


@patch("variables.builder.VariableBuilder.__call__")
def _note_alias(plain: Any, self: Any, value: Any) -> Any:
    output = self.tx.output
    known = output.side_effects[value].source if value in output.side_effects else None
    if known and known.name != self.source.name:
        Stamper.of(output).aliased.add(known)
    return plain(self, value)
