"""The arguments of a traced call, as far as its trace depends on them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.lazy import LazyVariableTracker

from ortlab._base.torch_internals.tracing import is_plain_fake, storage_id

from .examples import layout_of

SEQUENCES = (variables.TupleVariable, variables.ListVariable)


class _CannotStamp(Exception):
    """An argument that cannot be compared with that of another call."""


@dataclass(slots=True)
class Arguments:
    """Those of one call. Two calls with equal keys may share a stencil."""

    key: Hashable = None  # equal for calls that differ only in `values` and `modules`
    values: list[Any] = field(default_factory=list)  # the variables of tensors and sizes that the graph has computed
    modules: list[Any] = field(default_factory=list)
    sources: list[Any] = field(default_factory=list)  # of all else that existed before the trace; part of the key
    containers: list[Any] = field(default_factory=list)  # the lists, dicts and objects that the trace has made
    _attributes: list[Any] = field(default_factory=list)  # of those objects; kept alive, as the key has their ids
    _tensors: list[tuple[torch.Tensor, Hashable]] = field(default_factory=list)

    def are_unchanged(self) -> bool:
        """An operator in place can change a tensor's shape, or its need for gradients."""
        return all(layout_of(tensor) == layout for tensor, layout in self._tensors)


def read_arguments(tx: Any, args: Any, kwargs: Any) -> Arguments | None:
    """None if the call has an argument that cannot be compared."""
    arguments = Arguments()
    try:
        keys = [_read(each, arguments, tx) for each in (*args, *kwargs.values())]
    except _CannotStamp:
        return None
    identities = [(id(tensor), storage_id(tensor)) for tensor, _ in arguments._tensors]
    sharing = tuple(tuple(map(column.index, column)) for column in zip(*identities, strict=True))
    arguments.key = tuple(keys), tuple(kwargs), sharing, _modes(tx)
    return arguments


def _modes(tx: Any) -> Hashable:
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    function_modes = tuple(map(id, tx.symbolic_torch_function_state.mode_stack))
    return torch.is_grad_enabled(), autocast, function_modes, torch.backends.cuda.flash_sdp_enabled()


def _read(variable: Any, arguments: Arguments, tx: Any) -> Any:
    if issubclass(type(variable), LazyVariableTracker) and (variable.is_realized() or _is_worth_guarding(variable)):
        variable = variable.realize()
    kind = type(variable)
    if kind is variables.ConstantVariable:
        return type(variable.value), repr(variable.value)
    if kind in (variables.TensorVariable, variables.SymNodeVariable):
        return _read_node(variable, arguments, tx)
    if issubclass(kind, variables.UnspecializedNNModuleVariable) and variable.source:
        return type(variable.value), _place(variable, arguments.modules)
    if variable.source:
        arguments.sources.append(variable.source)
        return variable.source.name
    if kind is not variables.TupleVariable:
        arguments.containers.append(variable)
    if kind is variables.UserDefinedObjectVariable:
        attributes = tx.output.side_effects.store_attr_mutations.get(variable, {})
        arguments._attributes += attributes.values()
        return id(variable), *((name, id(each)) for name, each in attributes.items())
    if kind in SEQUENCES:
        return kind, *(_read(each, arguments, tx) for each in variable.items)
    if kind is variables.ConstDictVariable:
        items = variable.items.items()
        return variable.python_type(), *(
            (_read(key.vt, arguments, tx), _read(each, arguments, tx)) for key, each in items
        )
    raise _CannotStamp


def _is_worth_guarding(lazy: Any) -> bool:
    """Reading a lazy variable adds a guard, even if the call would not have used it."""
    value = lazy.peek_value()
    is_setting = isinstance(value, int | float | str) and lazy.source.guard_source.is_unspecialized_nn_module()
    return is_setting or value is None or isinstance(value, torch.nn.Module) or type(value) is torch.Tensor


def _read_node(variable: Any, arguments: Arguments, tx: Any) -> Hashable:
    node = variable.proxy.node
    example = node.meta.get("example_value")
    if isinstance(example, torch.SymInt):
        description: Hashable = example.node.expr
    elif isinstance(example, torch.Tensor) and is_plain_fake(example) and example.constant is None:  # type: ignore[attr-defined]
        description = layout_of(example)
        arguments._tensors.append((example, description))
    else:
        raise _CannotStamp
    if tx.output.side_effects.has_pending_mutation(variable) or node.meta.get("is_data"):
        raise _CannotStamp
    if node.op == "placeholder" or variable.source:  # the call may reach it in another way too
        arguments.sources.extend(filter(None, [variable.source]))
        return node, description
    return description, _place(variable, arguments.values)


def _place(variable: Any, known: list[Any]) -> int:
    place = next((at for at, each in enumerate(known) if each is variable), len(known))
    known[place : place + 1] = [variable]
    return place
