"""Arranges a step's nodes as a tree of module calls, in which equal neighbours are folded into one row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from ortlab._base.lists import in_topological_order
from ortlab._step.step import Step, StepNode, TensorInfo

Kind = Literal["operator", "module", "group", "repeat"]
LONGEST_PERIOD = 24
MOST_CHILDREN = 100


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """A forward operator with its gradient nodes, one call of a module, a group of neighbours, or equal neighbours."""

    key: str  # the same in any step of the same model, so that what is expanded outlives a new step
    kind: Kind
    module: str
    signature: int  # equal for items that do the same work
    children: tuple["Item", ...] = ()
    call: int = 0  # on a module that is one of several calls of the whole model
    forward: tuple[StepNode, ...] = ()  # only an operator has nodes of its own
    backward: tuple[StepNode, ...] = ()

    @classmethod
    def around(cls, key: str, kind: Kind, module: str, children: Sequence["Item"], identity: object = None) -> "Item":
        signature = hash((kind, identity, *(child.signature for child in children)))
        return cls(key, kind, module, signature, tuple(children))

    @property
    def first_node(self) -> StepNode:
        return (self.forward or self.backward)[0]


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(module + ".")


def build_tree(step: Step, nodes: Sequence[StepNode], module: str = "") -> Item:
    """The tree under `module`, which must hold all the nodes."""
    operators = _operators(nodes)
    calls = Counter[str]()
    has_several_calls = len({node.call for node in nodes} - {0}) > 1
    if not has_several_calls or (step.is_recorded and not module):  # there each call has its model's row
        return _module_item(module, operators, step.modules, calls)
    children: list[Item] = []
    for call, group in groupby(operators, lambda operator: operator.first_node.call):
        own = list(group)
        inside = _children(module, own, step.modules, calls)
        if call and any(operator.forward for operator in own):
            key = f"call:{call}:{len(children)}"
            inside = [replace(Item.around(key, "module", module, _fold(inside, key, module)), call=call)]
        children += inside
    return Item.around("calls", "module", module, _fold(children, "calls", module))


def _operators(nodes: Sequence[StepNode]) -> list[Item]:
    """One item for each forward node, with the backward nodes that differentiate or repeat it."""
    forward = [node for node in nodes if node.phase == "forward"]
    gradients: dict[str | None, list[StepNode]] = {node.id: [] for node in forward}
    last_of_module = {(node.region, node.module, node.call): index for index, node in enumerate(forward)}
    placed = []
    for node in nodes:
        if node.phase == "backward" and node.counterpart in gradients:
            gradients[node.counterpart].append(node)
        elif node.phase == "backward":
            home = last_of_module.get((node.region, node.module, node.call), len(forward))
            placed.append((-1 if node.is_update else home + 0.5, _operator((), (node,))))
    placed.reverse()  # rows go down the page, and backward runs up it
    placed += [(index, _operator((node,), tuple(gradients[node.id]))) for index, node in enumerate(forward)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def _operator(forward: tuple[StepNode, ...], backward: tuple[StepNode, ...]) -> Item:
    first = (forward or backward)[0]
    signature = hash((_operands(first), *map(_role, forward + backward)))
    return Item(f"node:{first.id}", "operator", first.module, signature, forward=forward, backward=backward)


def _operands(node: StepNode) -> tuple[object, ...]:
    """The count of rows is left out, so that experts that were sent different numbers of tokens are still alike."""
    rows = node.shapes[0].shape[:1] if node.shapes else ()

    def without_rows(operand: TensorInfo | str) -> object:
        if isinstance(operand, str):
            return operand
        return operand.dtype, operand.shape[1:] if operand.shape[:1] == rows else operand.shape

    inputs = node.python_op.arguments if node.python_op else node.input_shapes
    rates = [repr(each) for each in node.constants if isinstance(each, float)]  # a whole number may count loop turns
    return *map(without_rows, (*inputs, *node.shapes)), *node.attributes.items(), *rates, node.provider


def _role(node: StepNode) -> tuple[object, ...]:
    is_damaged = bool(node.values and node.values.nonfinite)
    return node.op, node.runs_in, node.recomputed, node.gradient, node.is_frozen, node.derivative, is_damaged


def _module_item(module: str, operators: Sequence[Item], classes: Mapping[str, str], calls: Counter[str]) -> Item:
    calls[module] += 1
    key = f"module:{calls[module]}:{module}"
    children = _children(module, operators, classes, calls)
    if len(children) == 1 and children[0].kind == "module":
        return children[0]  # a module that only wraps another shares its row
    name = module.rpartition(".")[2]
    constants = repr([node.constants for operator in operators for node in operator.forward])
    identity = classes.get(module), "" if name.isdigit() else name, constants
    return Item.around(key, "module", module, _fold(children, key, module), identity)


def _children(module: str, operators: Sequence[Item], classes: Mapping[str, str], calls: Counter[str]) -> list[Item]:
    visits = _in_running_order(_visits(module, operators))
    children: list[Item] = []
    for visit in visits:
        kind = classes.get(visit.module)
        if visit.module == module:
            children += visit.operators
        elif kind in ("ModuleList", "ModuleDict") or (kind == "Sequential" and len(visits) == 1):
            children += _children(visit.module, visit.operators, classes, calls)  # a frame would say nothing
        else:
            children.append(_module_item(visit.module, visit.operators, classes, calls))
    return children


@dataclass(eq=False)
class _Sibling:
    """One operator of the parent's own, or one call of a child module."""

    module: str
    number: int
    operators: list[Item] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    feeders: set["_Sibling"] = field(default_factory=set)
    upstream: int = 0  # a bit for each visit that leads to this one


def _visits(parent: str, operators: Sequence[Item]) -> list[_Sibling]:
    """ORT may interleave the nodes of two modules, so a second call is told by data that left and came back."""
    visits: list[_Sibling] = []
    latest: dict[str, _Sibling] = {}
    home: dict[str, _Sibling] = {}
    for position, operator in enumerate(operators):
        child = operator.module[len(parent) :].removeprefix(".").partition(".")[0]
        feeders = {home[source] for node in operator.forward for source in node.inputs if source in home}
        visit = latest.get(child) if child else None
        is_same_call = visit is not None and visit.operators[-1].first_node.call == operator.first_node.call
        if visit is None or not is_same_call or any(feeder.upstream >> visit.number & 1 for feeder in feeders):
            visit = latest[child] = _Sibling(".".join(filter(None, (parent, child))), len(visits))
            visits.append(visit)
        for feeder in feeders - visit.feeders - {visit}:
            visit.feeders.add(feeder)
            gained = feeder.upstream | 1 << feeder.number
            visit.upstream |= gained
            for other in visits if visit.operators else ():
                if other.upstream >> visit.number & 1:
                    other.upstream |= gained
        visit.operators.append(operator)
        visit.positions.append(position)
        home.update((node.id, visit) for node in operator.forward)
    return visits


def _in_running_order(visits: Sequence[_Sibling]) -> list[_Sibling]:
    """Each visit after its feeders, and otherwise by where the middle of its work ran."""
    feeders = {visit: visit.feeders for visit in visits}
    return list(in_topological_order(feeders, lambda visit: visit.positions[len(visit.positions) // 2]))


def _fold(children: Sequence[Item], key: str, module: str) -> list[Item]:
    """Shortens a list of children: equal neighbours become a repeat, and runs of operators a group."""
    items = _group_operators(_fold_repeats(children, module), key, module)
    while len(items) > MOST_CHILDREN:  # so that every item can be opened, however flat the model
        pages = (items[start : start + MOST_CHILDREN // 2] for start in range(0, len(items), MOST_CHILDREN // 2))
        items = [Item.around(f"page:{page[0].key}", "group", module, page) for page in pages]
    return items


def _fold_repeats(items: Sequence[Item], module: str) -> list[Item]:
    signatures = [item.signature for item in items]
    folded: list[Item] = []
    start = 0
    while start < len(items):
        period, count = _best_repeat(items, signatures, start)
        end = start + period * count
        members = [_member(items[first : first + period], module) for first in range(start, end, period)]
        folded.append(members[0] if count == 1 else Item.around(f"repeat:{members[0].key}", "repeat", module, members))
        start = end
    return folded


def _best_repeat(items: Sequence[Item], signatures: list[int], start: int) -> tuple[int, int]:
    """The period and count of the repeat from `start` that covers most; (1, 1) if there is none."""
    best = 1, 1
    for period in range(1, min(LONGEST_PERIOD, (len(items) - start) // 2) + 1):
        pattern = signatures[start : start + period]
        count = 1
        while signatures[start + period * count : start + period * (count + 1)] == pattern:
            count += 1
        is_block = period == 1 and items[start].kind == "module"
        if count >= (2 if is_block else 4) and period * count > best[0] * best[1]:
            best = period, count
    return best


def _member(items: Sequence[Item], module: str) -> Item:
    key = f"turn:{items[0].key}"
    return items[0] if len(items) == 1 else Item.around(key, "group", module, _group_operators(items, key, module))


def _group_operators(items: Sequence[Item], key: str, module: str) -> list[Item]:
    """Keeps loose operators from drowning the modules, PythonOps, detaches and optimizers among them."""
    if all(item.kind == "operator" for item in items):
        return list(items)
    grouped: list[Item] = []
    for is_plain, run in groupby(items, _is_plain_operator):
        members = list(run)
        if is_plain and (len(members) > 1 or len(members[0].backward) > 1):
            run_key = f"run:{len(grouped)}:{key}"
            members = [Item.around(run_key, "group", module, _fold(members, run_key, module))]
        grouped += members
    return grouped


def _is_plain_operator(item: Item) -> bool:
    if item.kind != "operator":
        return False
    node = item.first_node
    return node.runs_in != "pythonop" and node.gradient != "stops" and not node.is_update
