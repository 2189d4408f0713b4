"""A call within a block that changes an object which all blocks share, as `cache.update(key, value, self.index)` does.

Such a call cannot be copied, so it is a hole in the block's stencil: each copy of the block traces it anew.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch._dynamo import config, variables
from torch._dynamo.guards import install_guard
from torch._dynamo.variables.lazy import LazyVariableTracker

from .arguments import Arguments, read_arguments
from .sources import match_setting

Retrace = Callable[[Any, list[Any], dict[str, Any]], Any]  # traces the function, given a translator and arguments


@dataclass(frozen=True, slots=True)
class Hole:
    """One such call, as it was traced. Its first argument is the shared object."""

    retrace: Retrace
    args: list[Any]
    kwargs: dict[str, Any]
    before: fx.Node  # the node that was last in the graph when it began
    nodes: list[fx.Node]
    exchanged: Arguments  # its arguments but the object and the settings, and then its result
    modules: dict[str, Any]  # Dynamo's stack of the modules around it
    attributes: dict[Any, Hashable]  # that the trace had set on older objects
    scope: Any  # the CallScope of what it read and changed

    @property
    def settings(self) -> list[Any]:
        return list(filter(is_setting, (*self.args, *self.kwargs.values())))


def is_setting(variable: Any) -> bool:
    """A module's integer that nothing has used yet, such as the index of a layer. It may differ between copies."""
    if not issubclass(type(variable), LazyVariableTracker) or variable.is_realized():
        return False
    is_constant = variable.source.guard_source.is_unspecialized_nn_module() and not config.allow_unspec_int_on_nn_module
    return is_constant and type(variable.peek_value()) is int


def as_given_to_hole(variable: Any) -> Any:
    """A setting stays unused, so an ordinary guard on it shows that the block needs it outside the hole too."""
    if not is_setting(variable):
        return variable
    install_guard(variable.source.make_guard(match_setting))
    return variables.ConstantVariable.create(variable.peek_value())


def mark_as_used(arguments: Iterable[Any]) -> None:
    """For a call that is no hole after all, and whose nodes may be copied with the values of its settings in them."""
    for setting in filter(is_setting, arguments):
        setting.realize()


def read_exchange(tx: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> Arguments | None:
    """None if the call took a module, a list or another object, or gave anything but new tensors and constants."""
    returned = read_arguments(tx, [result], {})
    if returned is None or returned.modules or returned.sources or returned.containers:
        return None
    given = [each for each in (*args[1:], *kwargs.values()) if not is_setting(each)]
    exchanged = read_arguments(tx, [*given, result], {})
    if exchanged is None or exchanged.modules or any(each.python_type() is not dict for each in exchanged.containers):
        return None
    return exchanged
