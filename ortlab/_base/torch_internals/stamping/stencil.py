"""The nodes of one traced call, and whether another call can be given copies of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.builder import VariableBuilder

from ortlab._base.torch_internals.patches.handlers import is_failure_caught
from ortlab._base.torch_internals.tracing import changes_shape_in_place, is_plain_fake

from .arguments import SEQUENCES, Arguments
from .copies import Copy
from .examples import layout_of
from .holes import Hole
from .likeness import Pairing
from .sources import Knowledge, is_below, names_in, starts_at_argument


class Stamping(Protocol):
    """What a stencil needs of the stamper of its graph."""

    aliased: set[Any]
    changed: set[int]

    def fill(self, tx: Any, hole: Hole, args: list[Any], kwargs: dict[str, Any], given: Arguments) -> Hole | None: ...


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
    holes: list[Hole]

    def __post_init__(self) -> None:
        self._knowledge: dict[tuple[str, ...], Knowledge] = {}

    @classmethod
    def cut(
        cls,
        tx: Any,
        arguments: Arguments,
        nodes: tuple[Any, Any],
        names: set[str],
        holes: list[Hole],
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
        depths = len(tx.nn_module_stack), tx.inline_depth
        return None if shape is None else cls(arguments, *nodes, shape, *depths, names, holes)

    @functools.cached_property
    def _steps(self) -> list[fx.Node | Hole]:
        """Its own nodes and its holes, in order. Empty if they cannot be copied."""
        nodes = nodes_between(self.before, self.last)
        in_holes = {node for hole in self.holes for node in hole.nodes}
        own = [node for node in nodes if node not in in_holes]
        exchanged = {each.proxy.node for hole in self.holes for each in hole.exchanged.values}
        known = {*own, *(each.proxy.node for each in self.arguments.values), *(exchanged & in_holes)}
        used = {operand for each in own for operand in each.all_input_nodes} - known
        is_closed = known.issuperset([*_nodes_of(self.result), *exchanged]) and all(map(_can_be_shared, used))
        if not is_closed or not all(map(can_be_copied, nodes)):
            return []
        steps: list[fx.Node | Hole] = [hole for hole in self.holes if hole.before not in nodes]
        for node in nodes:
            steps += [] if node in in_holes else [node]
            steps += [hole for hole in self.holes if hole.before is node]
        return steps

    def stamp(self, tx: Any, arguments: Arguments, stamper: Stamping) -> Any:
        """The result of the call with these arguments, or None if it must be traced."""
        if not self._steps or is_failure_caught(tx):
            return None
        pairs = list(zip(self.arguments.modules, arguments.modules, strict=True))
        roots = [(old.source, new.source) for old, new in pairs if old is not new]
        # Whether a setting is used outside its hole shows in the guards.
        settings = {name for hole in self.holes for each in hole.settings for name in names_in(each.source)}
        pairing = Pairing((self.names - settings).union(*(each.names for each in self._knowledge.values())))
        copy = Copy(tx, zip(self.arguments.values, arguments.values, strict=True), roots, pairing)
        if roots:
            if not all(pairing.match(old.value, new.value) for old, new in pairs):
                return None
            if stamper.changed and stamper.changed & {*pairing.partners, *map(id, pairing.partners.values())}:
                return None
            if not self._are_reached_one_way(tx, [old for old, _ in roots], stamper.aliased, pairing):
                return None
            if not self._move_weights_and_guards(tx, roots, pairing, copy):
                return None
        for step in self._steps:
            if isinstance(step, Hole):
                copy.add_hole(step, self.module_depth, functools.partial(stamper.fill, given=arguments))
            else:
                copy.add_node(step, self.module_depth, self.frame_depth)
        return copy.rebuilt(self.result)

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

    def _move_weights_and_guards(self, tx: Any, roots: list[tuple[Any, Any]], pairing: Pairing, copy: Copy) -> bool:
        output, names = tx.output, tuple(old.name for old, _ in roots)
        if names not in self._knowledge:
            self._knowledge[names] = Knowledge(output, [old for old, _ in roots])
        knowledge = self._knowledge[names]
        if pairing.differing & knowledge.names:
            return False
        # A part that the trace first met elsewhere has its nodes and guards there.
        effects = output.side_effects.id_to_variable
        parts = [effects[each] for each, new in pairing.partners.items() if each in effects and id(new) != each]
        if not all(each.source and any(is_below(each.source, old) for old, _ in roots) for each in parts):
            return False
        for source, old in knowledge.tensors.items():
            new = VariableBuilder(tx, copy.move(source))(copy.value_at(source)).realize()
            if type(old) is not variables.TensorVariable or type(new) is not variables.TensorVariable:
                return False
            if len({layout_of(each.proxy.node.meta["example_value"]) for each in (old, new)}) > 1:
                return False
            copy.nodes[old.proxy.node] = new.proxy.node
        knowledge.install(output, copy.move)
        return True


def nodes_between(before: fx.Node | None, last: fx.Node | None) -> list[fx.Node]:
    """Those that were added to the graph after `before`, but for its inputs."""
    nodes = []
    while last is not None and last is not before and last.op != "placeholder":
        nodes.append(last)
        last = last.prev
    return nodes[::-1]


def can_be_copied(node: fx.Node) -> bool:
    """Nodes without an example switch modes, and a changing float is cached by Dynamo."""
    example = node.meta.get("example_value")
    parts = example if isinstance(example, tuple | list) else [example]
    is_plain = all(
        is_plain_fake(e) if isinstance(e, torch.Tensor) else isinstance(e, int | torch.SymInt | torch.SymBool)
        for e in parts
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
