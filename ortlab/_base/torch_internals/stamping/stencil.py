"""The nodes of one traced call, and the making of their copies."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder

from ortlab._base.torch_internals.patches.adjustments import users_frame
from ortlab._base.torch_internals.patches.handlers import is_failure_caught
from ortlab._base.torch_internals.tracing import changes_shape_in_place, is_plain_fake

from .arguments import SEQUENCES, Arguments
from .examples import example_for, layout_of, variable_for
from .likeness import Pairing
from .sources import Knowledge, Move, is_below, starts_at_argument


@dataclass
class Stencil:
    """The nodes that one call added to the graph."""

    arguments: Arguments
    before: fx.Node | None  # the node that was last in the graph when the call began
    last: fx.Node
    result: Any  # a node, a constant's variable, or a variable's class with a list of such results
    module_depth: int
    frame_depth: int
    names: set[str]  # of the attributes that the call read or set, on any object

    def __post_init__(self) -> None:
        self._knowledge: dict[tuple[str, ...], Knowledge] = {}

    @classmethod
    def cut(
        cls,
        tx: Any,
        arguments: Arguments,
        nodes: tuple[Any, Any],
        names: set[str],
        result: Any,
        is_new: Callable[[Any], bool],
    ) -> "Stencil | None":
        """Most stencils are never used, so only what may change later is looked at now."""

        def outline(variable: Any) -> Any:
            kind = type(variable)
            if kind is variables.ConstantVariable and not variable.source:
                return variable
            if variable.source or tx.output.side_effects.has_pending_mutation(variable):
                return None
            if kind is variables.TensorVariable:
                return variable.proxy.node
            if kind in SEQUENCES and (kind is variables.TupleVariable or is_new(variable)):
                items = list(map(outline, variable.items))
                return None if None in items else (kind, items)
            return None

        shape = outline(result)
        return None if shape is None else cls(arguments, *nodes, shape, len(tx.nn_module_stack), tx.inline_depth, names)

    @functools.cached_property
    def _nodes(self) -> list[fx.Node]:
        """Empty if they cannot be copied."""
        nodes, node = [], self.last
        while node is not self.before and node.op != "placeholder":
            nodes.append(node)
            node = node.prev
        known = {*nodes, *(each.proxy.node for each in self.arguments.values)}
        used = {operand for each in nodes for operand in each.all_input_nodes} - known
        is_closed = known.issuperset(_nodes_of(self.result)) and all(map(_can_be_shared, used))
        return nodes[::-1] if is_closed and all(map(_can_be_copied, nodes)) else []

    def stamp(self, tx: Any, arguments: Arguments, aliased: set[Any], changed: set[int]) -> Any:
        """The result of the call with these arguments, or None if it must be traced."""
        if not self._nodes or is_failure_caught(tx):
            return None
        values = zip(self.arguments.values, arguments.values, strict=True)
        given = {old.proxy.node: new for old, new in values}
        copies = {node: variable.proxy.node for node, variable in given.items()}
        pairs = list(zip(self.arguments.modules, arguments.modules, strict=True))
        pairing = Pairing(self.names.union(*(each.names for each in self._knowledge.values())))
        if any(old is not new for old, new in pairs):
            if not all(pairing.match(old.value, new.value) for old, new in pairs):
                return None
            if changed and changed & {*pairing.partners, *map(id, pairing.partners.values())}:
                return None
            roots = [(old.source, new.source) for old, new in pairs if old is not new]
            if not self._are_reached_one_way(tx, [old for old, _ in roots], aliased, pairing):
                return None
            if not self._move_weights_and_guards(tx, roots, pairing, copies):
                return None
        self._copy_nodes(tx, copies, pairing, next((new.source.name for old, new in pairs if old is not new), ""))
        return _rebuild(self.result, tx, copies, given)

    def _are_reached_one_way(self, tx: Any, roots: list[Any], aliased: set[Any], pairing: Pairing) -> bool:
        """A block may read the first block's weight through a reference of its own. That weight must not be moved."""
        if not all(starts_at_argument(root, tx) for root in roots):
            return False
        passed = [*self.arguments.sources, *(each.source for each in self.arguments.modules)]
        for root in roots:
            others = [each for each in passed if each is not root]
            if any(is_below(root, each) for each in (*others, *aliased)) or any(is_below(e, root) for e in others):
                return False
            values = [tx.output.resolve_source_value(each) for each in aliased if is_below(each, root)]
            if any(pairing.partners.get(id(each), each) is not each for each in values):
                return False
        return True

    def _move_weights_and_guards(
        self, tx: Any, roots: list[tuple[Any, Any]], pairing: Pairing, copies: dict[fx.Node, fx.Node]
    ) -> bool:
        output, names = tx.output, tuple(old.name for old, _ in roots)
        if names not in self._knowledge:
            self._knowledge[names] = Knowledge(output, [old for old, _ in roots])
        knowledge, move = self._knowledge[names], Move(roots)
        if pairing.differing & knowledge.names:
            return False
        # A part that the trace first met elsewhere has its nodes and guards there.
        effects = output.side_effects.id_to_variable
        parts = [effects[each] for each, new in pairing.partners.items() if each in effects and id(new) != each]
        if not all(each.source and any(is_below(each.source, old) for old, _ in roots) for each in parts):
            return False
        scope, values = {"G": output.root_tx.f_globals, "L": output.root_tx.f_locals}, {}  # type: ignore[var-annotated]
        for source, old in knowledge.tensors.items():
            value = move(source).get_value(scope, {}, values)
            new = VariableBuilder(tx, move(source))(value).realize()
            if type(old) is not variables.TensorVariable or type(new) is not variables.TensorVariable:
                return False
            if len({layout_of(each.proxy.node.meta["example_value"]) for each in (old, new)}) > 1:
                return False
            copies[old.proxy.node] = new.proxy.node
        knowledge.install(output, move)
        return True

    def _copy_nodes(self, tx: Any, copies: dict[fx.Node, fx.Node], pairing: Pairing, root_name: str) -> None:
        caller, graph = users_frame(tx), tx.output.graph

        @functools.cache
        def modules(inner: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
            moved = dict(tx.nn_module_stack)
            for key, (name, kind) in inner:
                partner = pairing.partners.get(int(key.partition("@")[0]))
                moved[key if partner is None else str(id(partner))] = name if partner is None else root_name, kind
            return moved

        for node in self._nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: copies.get(each, each))  # type: ignore[misc]
            copy = copies[node] = graph.create_node(node.op, node.target, args, kwargs)
            depth = node.meta["source_depth"] - self.frame_depth
            if depth > 0:
                copy.meta.update(source=node.meta["source"], source_depth=tx.inline_depth + depth)
            else:  # a layer of torch.nn is listed under the line that calls it
                copy.meta.update(source=(caller.f_code.co_filename, caller.lineno), source_depth=caller.inline_depth)
            inner = tuple(node.meta.get("nn_module_stack", {}).items())[self.module_depth :]
            copy.meta["nn_module_stack"] = modules(inner)
            copy.meta["recipe"] = node.meta.get("recipe")
            copy.meta["example_value"] = example_for(copy, tx)


def _can_be_copied(node: fx.Node) -> bool:
    """Nodes without an example switch modes, and a changing float is cached by Dynamo."""
    example = node.meta.get("example_value")
    parts = example if isinstance(example, tuple | list) else [example]
    is_plain = all(
        is_plain_fake(e) if isinstance(e, torch.Tensor) else isinstance(e, int | torch.SymInt) for e in parts
    )
    name = str(getattr(node.target, "__name__", node.target))
    changes_tensor = changes_shape_in_place(name) or name == "requires_grad_" or "out" in node.kwargs
    return node.op in ("call_function", "call_method") and is_plain and not changes_tensor


def _can_be_shared(node: fx.Node) -> bool:
    """Whether copies may use a node that is neither the call's own nor one of its arguments."""
    argument = node.meta.get("grapharg")
    if isinstance(node.meta.get("example_value"), torch.SymInt):
        return argument is None or "size()" in argument.source.name or "stride()" in argument.source.name
    return argument is not None and not argument.pass_arg_as_tensor


def _nodes_of(result: Any) -> list[fx.Node]:
    if isinstance(result, tuple):
        return [node for each in result[1] for node in _nodes_of(each)]
    return [result] if isinstance(result, fx.Node) else []


def _rebuild(result: Any, tx: Any, copies: dict[fx.Node, fx.Node], made: dict[fx.Node, Any]) -> Any:
    if isinstance(result, tuple):
        kind, items = result
        return kind([_rebuild(each, tx, copies, made) for each in items], mutation_type=ValueMutationNew())
    if not isinstance(result, fx.Node):
        return result
    if result not in made:
        made[result] = variable_for(copies[result], tx)
    return made[result]
