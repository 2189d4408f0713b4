"""Adds the copy of a stencil to the graph, node by node."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import fx
from torch._dynamo import exc, variables
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.lazy import LazyVariableTracker

from ortlab._base.torch_internals.patches.adjustments import users_frame
from ortlab._base.torch_internals.patches.registry import patch_state

from .examples import example_for, variable_for
from .holes import Hole, is_setting
from .likeness import Pairing
from .sources import Move

ModuleStack = dict[str, Any]


class Copy:
    """One copy, while it is made. It knows what stands in it for each part of the first call."""

    def __init__(
        self, tx: Any, given: Iterable[tuple[Any, Any]], roots: list[tuple[Any, Any]], pairing: Pairing
    ) -> None:
        self._tx, self._pairing, self._caller = tx, pairing, users_frame(tx)
        self._variables = {old.proxy.node: new for old, new in given}
        self.nodes: dict[fx.Node, fx.Node] = {node: variable.proxy.node for node, variable in self._variables.items()}
        self.move, self._root_name = Move(roots), roots[0][1].name if roots else ""
        self._values: dict[Any, Any] = {}
        self._stacks: dict[tuple[Any, ...], ModuleStack] = {}

    def value_at(self, source: Any) -> Any:
        """The real object that stands in this copy where `source` leads in the first call."""
        frame = self._tx.output.root_tx
        return self.move(source).get_value({"G": frame.f_globals, "L": frame.f_locals}, {}, self._values)

    def add_node(self, node: fx.Node, module_depth: int, frame_depth: int) -> None:
        tx, caller = self._tx, self._caller
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: self.nodes.get(each, each))  # type: ignore[misc]
        copy = self.nodes[node] = tx.output.graph.create_node(node.op, node.target, args, kwargs)
        depth = node.meta["source_depth"] - frame_depth
        if depth > 0:
            copy.meta.update(source=node.meta["source"], source_depth=tx.inline_depth + depth)
        else:  # a layer of torch.nn is listed under the line that calls it
            copy.meta.update(source=(caller.f_code.co_filename, caller.lineno), source_depth=caller.inline_depth)
        copy.meta["nn_module_stack"] = self._moved(node.meta.get("nn_module_stack", {}), module_depth)
        copy.meta["recipe"] = node.meta.get("recipe")
        copy.meta["example_value"] = example_for(copy, tx)

    def add_hole(self, hole: Hole, module_depth: int, fill: Callable[..., Hole | None]) -> None:
        tx, own_modules = self._tx, self._tx.nn_module_stack
        args = [self._argument(each) for each in hole.args]
        kwargs = {name: self._argument(each) for name, each in hole.kwargs.items()}
        tx.nn_module_stack = dict(self._moved(hole.modules, module_depth))
        try:
            filled = fill(tx, hole, args, kwargs)
        except (exc.ObservedException, exc.Unsupported):  # the block's own Python must meet these
            filled = None
        finally:
            tx.nn_module_stack = own_modules
        if filled is None or filled.exchanged.key != hole.exchanged.key:
            _start_again(tx)
        for old, new in zip(hole.exchanged.values, filled.exchanged.values, strict=True):
            is_made_there = old.proxy.node in hole.nodes
            if not (new.proxy.node in filled.nodes if is_made_there else new is self._variable(old.proxy.node)):
                _start_again(tx)
            self.nodes[old.proxy.node], self._variables[old.proxy.node] = new.proxy.node, new

    def rebuilt(self, result: Any) -> Any:
        """The copy's result, given the outline of the first call's."""
        if isinstance(result, tuple):
            kind, items = result
            return kind([self.rebuilt(each) for each in items], mutation_type=ValueMutationNew())
        return self._variable(result) if isinstance(result, fx.Node) else result

    def _variable(self, node: fx.Node) -> Any:
        if node not in self._variables:
            self._variables[node] = variable_for(self.nodes[node], self._tx)
        return self._variables[node]

    def _argument(self, variable: Any) -> Any:
        if is_setting(variable):
            return LazyVariableTracker.create(self.value_at(variable.source), self.move(variable.source))
        if variable.source:  # the block was given it, and so was the copy
            return variable
        if type(variable) is variables.ConstDictVariable:
            items = {key.vt: self._argument(each) for key, each in variable.items.items()}
            return variables.ConstDictVariable(items, mutation_type=ValueMutationNew())
        if type(variable) is variables.TupleVariable:
            return variables.TupleVariable(list(map(self._argument, variable.items)))
        is_computed = type(variable) in (variables.TensorVariable, variables.SymNodeVariable)
        return self._variable(variable.proxy.node) if is_computed else variable

    def _moved(self, modules: ModuleStack, module_depth: int) -> ModuleStack:
        inner = tuple(modules.items())[module_depth:]
        if inner not in self._stacks:
            moved = self._stacks[inner] = dict(self._tx.nn_module_stack)
            for key, (name, kind) in inner:
                partner = self._pairing.partners.get(int(key.partition("@")[0]))
                moved[key if partner is None else str(id(partner))] = name if partner is None else self._root_name, kind
        return self._stacks[inner]


def _start_again(tx: Any) -> NoReturn:
    """The hole did not behave as in the first call, and what it changed cannot be undone."""
    patch_state().allows_holes = False
    tx.speculation_log.clear()  # the next attempt traces other calls
    raise exc.RestartAnalysis(restart_reason="a copied block differs from the first")
