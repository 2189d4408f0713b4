"""Decides for each call of one graph whether it is copied or traced, and keeps the stencils of those that it traces."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch._dynamo.variables import UserDefinedObjectVariable

from ortlab._base.torch_internals.patches.handlers import is_failure_caught
from ortlab._base.torch_internals.patches.registry import patch_state

from .answer import Answer
from .arguments import Arguments, read_arguments
from .holes import Hole, Retrace, as_given_to_hole, mark_as_used, read_exchange
from .scopes import CallScope, birth
from .stencil import Stencil, can_be_copied, nodes_between

_STENCILS_KEPT = 8  # for each function and kind of arguments; layers of several sizes may take the same

Attributes = dict[tuple[int, str], Hashable]  # what the trace has set on older objects, by id of variable and name


class _Record(NamedTuple):
    """A call that can be copied, as long as the attributes that it read are as they were."""

    stencil: Stencil | Answer
    attributes: Attributes  # at the time of the call


def _are_unread(names: set[str], earlier: Attributes, now: Attributes) -> bool:
    """Whether a call that reads these names cannot tell the two states apart."""
    differing = {name for (_, name), _ in earlier.items() ^ now.items()}
    return not differing or not (differing & names or "__dict__" in names)


class Stamper:
    """One for each graph."""

    def __init__(self) -> None:
        self.records: dict[Hashable, deque[_Record]] = defaultdict(lambda: deque(maxlen=_STENCILS_KEPT))
        self.aliased: set[Any] = set()  # sources of objects that the trace reached in two ways
        self.changed: set[int] = set()  # ids of the objects whose attributes the trace has set
        self.attributes: Attributes = {}  # replaced, never changed
        self.is_off = False
        self.scope = CallScope(start=0, oldest_touched=0)  # of the running call

    @classmethod
    def of(cls, output: Any) -> "Stamper":
        return vars(output).get("ortlab_stamper") or vars(output).setdefault("ortlab_stamper", cls())

    def call(self, tx: Any, callee: Hashable, args: Any, kwargs: Any, trace: Callable[[], Any]) -> Any:
        arguments = None if self.is_off else read_arguments(tx, args, kwargs)
        if arguments is None:
            return trace()
        records = self.records[callee, arguments.key]
        for stencil, attributes in reversed(records):
            fits = _are_unread(stencil.names, attributes, self.attributes)
            if fits and (result := stencil.stamp(tx, arguments, self)) is not None:
                self.scope.names |= stencil.names
                return result
        return self._record(tx, arguments, trace, records)

    def _record(self, tx: Any, arguments: Arguments, trace: Callable[[], Any], records: deque[_Record]) -> Any:
        before, effects, outer = _last_node(tx), self._effects(tx), self.scope
        scope = self.scope = CallScope.begin()
        try:
            result = trace()
            if not all(self._leaves_alone(tx, hole, arguments) and scope.owns_dicts_of(hole) for hole in scope.holes):
                scope.close_holes()
        finally:
            self.scope = outer
            outer.take_over(scope)
        if scope.oldest_touched < scope.start or self._effects(tx) != effects:
            return result
        last = _last_node(tx)
        stencil: Stencil | Answer | None = None
        if last is before:
            stencil = None if scope.holes else Answer.of(arguments, scope.names, result)
        elif arguments.are_unchanged():
            nodes = before, last
            stencil = Stencil.cut(
                tx, arguments, nodes, scope.names, scope.holes, result, lambda each: birth(each) > scope.start
            )
        if stencil:
            records.append(_Record(stencil, self.attributes))
        return result

    def may_be_hole(self, tx: Any, args: list[Any]) -> bool:
        """Whether this calls a method of an object that the trace made before the running call began."""
        if not args or type(args[0]) is not UserDefinedObjectVariable or not 0 < birth(args[0]) < self.scope.start:
            return False
        return patch_state().allows_holes and not self.is_off and not is_failure_caught(tx)

    def hole(self, tx: Any, retrace: Retrace, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Traces the call, and notes it as a hole in the running one if it can be that."""
        return self._trace_hole(tx, retrace, args, kwargs, self.attributes)[0]

    def fill(self, tx: Any, hole: Hole, args: list[Any], kwargs: dict[str, Any], given: Arguments) -> Hole | None:
        """Traces a hole for a copy that was `given` these arguments. None if it did more than a hole may."""
        filled = self._trace_hole(tx, hole.retrace, args, kwargs, hole.attributes)[1]
        is_harmless = filled and self._leaves_alone(tx, filled, given) and all(map(can_be_copied, filled.nodes))
        return filled if is_harmless and given.are_unchanged() else None

    def _trace_hole(
        self, tx: Any, retrace: Retrace, args: list[Any], kwargs: dict[str, Any], attributes: Attributes
    ) -> tuple[Any, Hole | None]:
        """`attributes` are as the block's Python leaves them for the hole. A copy does not set them."""
        before, effects, outer, hole = _last_node(tx), self._effects(tx), self.scope, None
        scope = self.scope = CallScope.begin()
        try:
            named = {name: as_given_to_hole(each) for name, each in kwargs.items()}
            result = retrace(tx, list(map(as_given_to_hole, args)), named)
            scope.close_holes()
            is_contained = scope.oldest_touched > 0 and self._effects(tx) == effects
            if is_contained and (exchanged := read_exchange(tx, args, kwargs, result)):
                nodes, modules = nodes_between(before, _last_node(tx)), dict(tx.nn_module_stack)
                hole = Hole(retrace, args, kwargs, before, nodes, exchanged, modules, attributes, scope)
                outer.holes.append(hole)
            return result, hole
        finally:
            self.scope = outer
            if hole is None:
                outer.take_over(scope)
                mark_as_used((*args, *kwargs.values()))

    def _leaves_alone(self, tx: Any, hole: Hole, arguments: Arguments) -> bool:
        """Whether the hole and the call around it, which has these arguments, meet only in what they exchange."""
        is_given = any(each is hole.args[0] for each in arguments.containers)
        tensors = *arguments.values, *hole.exchanged.values
        containers = *arguments.containers, *hole.exchanged.containers
        return (
            is_given
            and _are_unread(hole.scope.names, hole.attributes, self.attributes)
            and hole.exchanged.are_unchanged()
            and hole.scope.changed.isdisjoint(map(birth, containers))
            and {each.name for each in hole.exchanged.sources} <= {each.name for each in arguments.sources}
            and not any(map(tx.output.side_effects.has_pending_mutation, tensors))
        )

    def _effects(self, tx: Any) -> tuple[Any, ...]:
        """A call may set an attribute and restore it. Log messages and Python's random numbers leave no node."""
        return self.attributes, len(tx.output.root_tx.debug_locals), len(tx.output.random_calls)


def _last_node(tx: Any) -> Any:
    return next(iter(reversed(tx.output.graph.nodes)), None)
