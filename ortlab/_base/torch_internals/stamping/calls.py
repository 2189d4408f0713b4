"""Watches the calls that Dynamo traces into, and what they change, to know which can be copied."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

from ortlab._base.torch_internals.patches.registry import patch

from .answer import Answer
from .arguments import Arguments, read_arguments
from .stencil import Stencil

_STENCILS_KEPT = 8  # for each function and kind of arguments; layers of several sizes may take the same
_clock = itertools.count(1)

Attributes = dict[tuple[int, str], Hashable]  # what the trace has set on older objects, by id of variable and name


class _Record(NamedTuple):
    """A call that can be copied, as long as the attributes that it read are as they were."""

    stencil: Stencil | Answer
    attributes: Attributes  # at the time of the call

    def fits(self, attributes: Attributes) -> bool:
        differing = {name for (_, name), _ in self.attributes.items() ^ attributes.items()}
        return not differing or not (differing & self.stencil.names or "__dict__" in self.stencil.names)


class _Stamper:
    """One for each graph."""

    def __init__(self) -> None:
        self.records: dict[Hashable, deque[_Record]] = defaultdict(lambda: deque(maxlen=_STENCILS_KEPT))
        self.aliased: set[Any] = set()  # sources of objects that the trace reached in two ways
        self.changed: set[int] = set()  # ids of the objects whose attributes the trace has set
        self.attributes: Attributes = {}  # replaced, never changed
        self.is_off = False
        self.names: set[str] = set()  # as in a stencil, for the running call
        self.oldest_touched = 0  # the birth of the oldest object that the running call depends on or has changed

    @classmethod
    def of(cls, output: Any) -> "_Stamper":
        return vars(output).get("ortlab_stamper") or vars(output).setdefault("ortlab_stamper", cls())

    def call(self, tx: Any, callee: Hashable, args: Any, kwargs: Any, trace: Callable[[], Any]) -> Any:
        arguments = None if self.is_off else read_arguments(tx, args, kwargs)
        if arguments is None:
            return trace()
        records = self.records[callee, arguments.key]
        for record in reversed(records):
            fits = record.fits(self.attributes)
            if fits and (result := record.stencil.stamp(tx, arguments, self.aliased, self.changed)) is not None:
                self.names |= record.stencil.names
                return result
        return self._record(tx, arguments, trace, records)

    def _record(self, tx: Any, arguments: Arguments, trace: Callable[[], Any], records: deque[_Record]) -> Any:
        start, outer_oldest, outer_names = next(_clock), self.oldest_touched, self.names
        before, effects, names = _last_node(tx), self._effects(tx), set[str]()
        self.oldest_touched, self.names = start, names
        try:
            result = trace()
            is_pure = self.oldest_touched == start and self._effects(tx) == effects
        finally:
            outer_names |= names
            self.oldest_touched, self.names = min(outer_oldest, self.oldest_touched), outer_names
        last = _last_node(tx)
        stencil: Stencil | Answer | None = None
        if is_pure and last is before:
            stencil = Answer.of(arguments, names, result)
        elif is_pure and arguments.are_unchanged():
            stencil = Stencil.cut(tx, arguments, (before, last), names, result, lambda each: _birth(each) > start)
        if stencil:
            records.append(_Record(stencil, self.attributes))
        return result

    def _effects(self, tx: Any) -> tuple[Any, ...]:
        """A call may set an attribute and restore it. Log messages and Python's random numbers leave no node."""
        return self.attributes, len(tx.output.root_tx.debug_locals), len(tx.output.random_calls)

    def touch(self, variable: Any) -> None:
        self.oldest_touched = min(self.oldest_touched, _birth(variable))


def _birth(variable: Any) -> int:
    """0 for what existed before the trace."""
    kind = vars(variable).get("mutation_type")  # which leaves a lazy variable unread
    return getattr(kind, "birth", 0) if isinstance(kind, AttributeMutationNew | ValueMutationNew) else 0


def _last_node(tx: Any) -> Any:
    return next(iter(reversed(tx.output.graph.nodes)), None)


@patch("variables.nn_module.UnspecializedNNModuleVariable.call_function")
def _call_module(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    return _Stamper.of(tx.output).call(tx, None, [self, *args], kwargs, lambda: plain(self, tx, args, kwargs))


@patch("variables.functions.UserFunctionVariable.call_function")
def _call_function(plain: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    source = getattr(self, "source_fn", self.source)  # its defaults and closure are guarded there
    callee, everything = (self.fn, source and source.name), [*self.self_args(), *args]
    return _Stamper.of(tx.output).call(tx, callee, everything, kwargs, lambda: plain(self, tx, args, kwargs))


@patch("variables.base.MutationType.__init__")
def _note_birth(plain: Any, self: Any, *args: Any) -> None:
    plain(self, *args)
    self.birth = next(_clock)


@patch("side_effects.SideEffects.mutation")
def _note_changed_container(plain: Any, self: Any, variable: Any) -> Any:
    """Reads of a container are not seen, so once one from before the trace has changed, any call may depend on it."""
    output = self.output_graph_weakref()
    stamper, is_kwargs = _Stamper.of(output), getattr(variable.source, "is_varkw", False)
    stamper.touch(variable)
    if is_kwargs:  # only the traced frame has it, and can pass it on
        stamper.records.clear()
    elif not _birth(variable):
        stamper.is_off = True
    return plain(self, variable)


@patch("side_effects.SideEffects.store_attr")
def _note_set_attribute(plain: Any, self: Any, variable: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    stamper = _Stamper.of(self.output_graph_weakref())
    if _birth(variable):
        stamper.touch(variable)
    elif type(variable) is UserDefinedObjectVariable:
        content: Any = (type(value.value), repr(value.value)) if type(value) is ConstantVariable else next(_clock)
        stamper.attributes = stamper.attributes | {(id(variable), name): content}
        stamper.names.add(name)
    else:  # a module, a cell or a global, whose reads are not all seen
        stamper.touch(variable)
        stamper.records.clear()
        stamper.changed.update(identity for identity, each in self.id_to_variable.items() if each is variable)
    return plain(self, variable, name, value, *args, **kwargs)


@patch("variables.user_defined.UserDefinedObjectVariable.generic_getattr")
def _note_name(plain: Any, self: Any, tx: Any, name: str) -> Any:
    _Stamper.of(tx.output).names.add(name)
    return plain(self, tx, name)


@patch("side_effects.SideEffects.load_attr")
def _note_read_attribute(plain: Any, self: Any, variable: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """This reads an attribute that the trace has set. It may lead to objects that change unseen."""
    value, stamper = plain(self, variable, name, *args, **kwargs), _Stamper.of(self.output_graph_weakref())
    stamper.names.add(name)
    if _birth(variable) or type(value) is not ConstantVariable:
        stamper.touch(variable if _birth(variable) else value)
    return value


@patch("variables.builder.VariableBuilder.__call__")
def _note_alias(plain: Any, self: Any, value: Any) -> Any:
    output = self.tx.output
    known = output.side_effects[value].source if value in output.side_effects else None
    if known and known.name != self.source.name:
        _Stamper.of(output).aliased.add(known)
    return plain(self, value)
