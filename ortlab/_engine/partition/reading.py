"""Reads a Dynamo graph into a Trace, deciding for each node whether ORT can run it."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals import tracing
from ortlab._engine import providers
from ortlab._engine.lower import pure
from ortlab._engine.providers import draw_mask
from ortlab._ir.dims import tidy
from ortlab._ir.fragment import ALLOCATIONS, Slot, exact_key
from ortlab._ir.precision import HALF

from .decompositions import Decomposer
from .mask_formulas import fold_masks
from .nodes import as_tensor, example_of, meta_of, name_of, obstacle_of, order_of, origin_of, pass_floats_as_tensors
from .ops import Kind, Op, Storage, Trace, Value
from .templates import CHANGING_NUMBER, Template, TemplateStep, has_known_cost, own_fault

# Calls that may return their input without reaching ATen. Other silent calls have effects, such as requires_grad_.
_PASS_THROUGH = {"contiguous", "float", "long", "bool", "cpu", "flatten", "getitem", "pos"}
_CONVERSIONS = {"to", "type", "type_as", "half", "bfloat16", "as_tensor", "asarray", "tensor", "new_tensor"}
_TRACEABLE_PACKAGES = {"torch", "operator", "_operator", "builtins", "einops"}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
_FAULT = "ortlab failed while reading it, which is a fault in ortlab"
_OPAQUE = "ortlab cannot see which operators it runs"


class Reader:
    """Reads one graph. An export, in which nothing may stay in PyTorch, has a subclass of its own."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], provider: str | None = None) -> None:
        self.module = module
        self.provider = provider
        self.nodes = list(module.graph.nodes)
        self.examples = iter(examples)
        self.fake_mode = tracing.fake_mode_of([example_of(node) for node in self.nodes])
        self.trace = Trace([], [], None, {})
        self.values: dict[fx.Node, Any] = {}
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self.holders: dict[Storage, list[fx.Node]] = {}
        self.input_storages: dict[int, Storage] = {}
        self.templates: dict[Hashable, Template | None] = {}
        self.epoch = 0
        self.device_type = providers.device_among(leaves(list(map(example_of, self.nodes)), torch.Tensor)).type
        self.autocast_default = torch.get_autocast_dtype(self.device_type)
        self.autocast = [self.autocast_default if torch.is_autocast_enabled(self.device_type) else None]
        # The examples of these tensors show only their last shape.
        self.reshaped = {
            id(tensor)
            for node in self.nodes
            if tracing.changes_shape_in_place(name_of(node)) or node.kwargs.get("out") is not None
            for tensor in leaves(example_of(node), torch.Tensor)
        }

    def read(self) -> Trace:
        for node in self.nodes:
            if node.op == "output":
                self.trace.outputs = self.resolve(node.args[0])
                continue
            self.values[node] = self.placeholder(node) if node.op == "placeholder" else self.call(node)
            for value in leaves(self.values[node], Value):
                for storage in value.storages:
                    self.holders.setdefault(storage, []).append(node)
                    storage.meta = storage.meta or value.meta
        for node in (each for each in self.nodes if "is_causal_mask" in each.meta):
            # The user's Python may have noted that there is a mask, so it must still be there after the graph.
            if not (node.meta["is_users"] and self.values[node] in leaves(self.trace.outputs, Value)):
                self.trace.optional_masks[self.values[node]] = node.meta["is_causal_mask"]
        return self.trace

    def resolve(self, args: Any) -> Any:
        return substitute(args, fx.Node, self.values.__getitem__)

    def describe(self, example: Any, storages: tuple[Storage, ...]) -> Value:
        if not isinstance(example, torch.Tensor):
            # Whether a float stays symbolic shows only when its user is traced.
            return Value(None, storages, obstacle="" if isinstance(example, torch.SymFloat) else CHANGING_NUMBER)
        if obstacle := obstacle_of(example) or providers.naming_refusal(example.device, self.provider):
            return Value(meta_of(example) if not example.is_nested else None, storages, obstacle=obstacle)
        meta = meta_of(example)
        if id(example) in self.reshaped:
            return Value(meta, storages, obstacle="the shape of one of its tensors is changed in place")
        if not self.is_known(meta.shape):
            return Value(None, storages, obstacle="the size of one of its tensors depends on the data")
        return Value(meta, storages, order_of(example))

    def is_known(self, sizes: Any) -> bool:
        return all(size.free_symbols <= self.trace.symbols.keys() for size in leaves(sizes, sympy.Expr))

    def placeholder(self, node: fx.Node) -> Any:
        example = example_of(node)
        real = next(self.examples)
        index = len(self.trace.inputs)
        sizes: list[tuple[int | None, Any]] = [(None, example)]
        storages: tuple[Storage, ...] = ()
        if isinstance(example, torch.Tensor):
            sizes = list(enumerate(example.shape))
            resident = isinstance(real, torch.nn.Parameter) or tracing.is_buffer(node)
            storages = (self.input_storages.setdefault(tracing.storage_id(example), Storage(True, resident)),)
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and isinstance(symbol := tracing.to_dim(size), sympy.Symbol):
                self.trace.symbols.setdefault(symbol, (index, axis))
        self.trace.inputs.append(self.describe(example, storages))
        return self.as_size(example, self.trace.inputs[-1])

    def as_size(self, example: Any, otherwise: Any) -> Any:
        known = isinstance(example, torch.SymInt) and self.is_known(tracing.to_dim(example))
        return tidy(tracing.to_dim(example)) if known else otherwise

    def call(self, node: fx.Node) -> Any:
        example = example_of(node)
        args = self.resolve(node.args)
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if name_of(node) in ("size", "Size", "getattr") and isinstance(example, torch.Size):
            sizes = tuple(self.as_size(size, size) for size in example)
            if not leaves(sizes, torch.SymInt) and id(example_of(node.all_input_nodes[0])) not in self.reshaped:
                return sizes
        if (size := self.as_size(example, None)) is not None and not self.reshaped:
            return size
        if node.target is tracing.ENTER_AUTOCAST:
            self.autocast.append(self.autocast_within(*args))
        elif node.target is tracing.EXIT_AUTOCAST and len(self.autocast) > 1:
            self.autocast.pop()

        operands = [each for each in node.all_input_nodes if isinstance(example_of(each), torch.Tensor)]
        operands = list({id(example_of(each)): each for each in operands}.values())
        template = self.template(node, operands, owns_first=False) if _can_be_intercepted(node) else None
        if template is None:
            return self.as_written(node, None, operands, _FAULT if name_of(node) in self.trace.faults else _OPAQUE)
        reason = self.obstacle(node)
        if not reason and template.written == {0} and self.is_private(node, operands[0]):
            made_pure = self.template(node, operands, owns_first=True)
            if made_pure and not made_pure.whole:
                return self.replace_written(node, made_pure, operands)
            reason = made_pure.whole if made_pure else ""
        refusals = [step.refusal for step in template.steps if step.call.target is not draw_mask]
        work = [step for step in template.steps if step.view_of is None and step.call.target is not pure.autocast]
        worthwhile = any(not step.refusal for step in work) or not any(refusals)
        passes_through = name_of(node) in _PASS_THROUGH | _CONVERSIONS or "dropout" in name_of(node)
        if not reason and not template.whole and worthwhile and (template.steps or passes_through):
            return template.result_in(self.inline(node, template, operands))
        return self.as_written(node, template, operands, reason or template.whole or next(filter(None, refusals), ""))

    def autocast_within(self, device: str, dtype: Any = None, enabled: bool = True, *_: Any) -> torch.dtype | None:
        """The dtype of the graph's autocast inside a `with torch.autocast(...)`, or None if it is off there."""
        if device != self.device_type:
            return self.autocast[-1]
        dtype = dtype or self.autocast[-1] or self.autocast_default
        return dtype if enabled and dtype in HALF else None

    def obstacle(self, node: fx.Node) -> str:
        results = [self.describe(tensor, ()) for tensor in leaves(example_of(node), torch.Tensor)]
        values = leaves(self.resolve([node.args, node.kwargs]), Value) + results
        return next((value.obstacle for value in values if value.obstacle), "")

    def template(self, node: fx.Node, operands: list[fx.Node], owns_first: bool) -> Template | None:
        """Equal nodes are traced once, so 48 blocks cost what one does."""
        tensors = [example_of(each) for each in operands]
        if any(id(tensor) in self.reshaped for tensor in [*tensors, *leaves(example_of(node), torch.Tensor)]):
            return None
        args, kwargs = substitute((node.args, node.kwargs), fx.Node, example_of)
        slots = {id(tensor): Slot(index) for index, tensor in enumerate(tensors)}
        if any(id(tensor) not in slots for tensor in leaves((args, kwargs), torch.Tensor)):
            return None  # it takes a whole list that PyTorch made
        try:
            layouts = [
                (meta_of(each), str(each.device), each.requires_grad, *map(tracing.to_dim, each.stride()))
                for each in tensors
            ]
            plain = substitute((args, kwargs), torch.SymInt | torch.SymFloat | torch.SymBool, lambda s: s.node.expr)
            shared = [[tracing.storage_id(each) for each in tensors].index(tracing.storage_id(own)) for own in tensors]
            arguments = substitute(plain, torch.Tensor, lambda tensor: slots[id(tensor)])
            key = node.op, node.target, owns_first, self.autocast[-1], exact_key([arguments, layouts, shared])
            if key not in self.templates:
                self.templates[key] = None
                run = partial(_callable_of(node, self.module), *args, **kwargs)
                dtype = self.autocast[-1]
                autocasts = dtype is not None and name_of(node) not in _CONVERSIONS
                decomposer = Decomposer(tensors, owns_first, self.device_type, autocasts)
                with torch.autocast(self.device_type, dtype, bool(dtype), cache_enabled=False):
                    self.templates[key] = decomposer.trace(run, self.fake_mode, example_of(node))
        except Exception as error:  # whatever fake tensors cannot do is left to PyTorch
            if fault := own_fault(error):
                self.trace.faults[name_of(node)] = fault
            return None
        return self.templates[key]

    def is_private(self, node: fx.Node, operand: fx.Node) -> bool:
        """Whether nothing but the tensor itself can observe that it is overwritten."""
        value = self.values[operand]
        if len(value.storages) != 1 or 0 in map(tracing.example_size, example_of(operand).stride()):
            return False
        (storage,) = value.storages
        if storage.is_input or storage.exposed or storage.epoch != self.epoch:
            return False
        others = [holder for holder in self.holders[storage] if self.values[holder] is not value]
        return all(self.position[user] < self.position[node] for holder in others for user in holder.users)

    def replace_written(self, node: fx.Node, template: Template, operands: list[fx.Node]) -> Any:
        old = self.values[operands[0]]
        slots = self.inline(node, template, operands)
        new = slots[template.first]
        if new is not old:
            new.order = old.order
            for holder in self.holders[old.storages[0]]:
                if self.values[holder] is old:
                    self.values[holder] = new
                    self.holders.setdefault(new.storages[0], []).append(holder)
        return template.result_in(slots)

    def inline(self, node: fx.Node, template: Template, operands: list[fx.Node]) -> list[Value]:
        """Adds the template's steps to the trace, and returns the value of each slot."""
        slots: list[Value] = [self.values[each] for each in operands]
        for step in template.steps:
            is_view = step.view_of is not None
            storages = slots[step.view_of].storages if step.view_of is not None else (Storage(epoch=self.epoch),)
            result = Value(step.call.meta, storages, step.order)
            is_glue = step.call.target is draw_mask or step.name in ALLOCATIONS or (is_view and step.refusal)
            kind = Kind.GLUE if is_glue else Kind.TORCH if step.refusal else Kind.ORT
            args = substitute(step.call.args, Slot, lambda slot: slots[slot.index])
            writes = tuple(storage for index in step.updates for storage in slots[index].storages)
            target = pure.detach if node.target is tracing.GET_DATA else step.call.target
            op = Op(kind, step.name, target, args, None, result, origin_of(node), self.epoch, step.refusal)
            op.is_view = is_view
            op.writes = writes
            op.is_repeatable = _is_repeatable(step)
            op.flops = step.flops
            op.is_counted = has_known_cost(step.call.target)
            op.draws = _draws(step.call.target)
            self.trace.ops.append(op)
            slots.append(result)
        return slots

    def as_written(self, node: fx.Node, template: Template | None, operands: list[fx.Node], reason: str) -> Value:
        """The node runs in PyTorch exactly as the user wrote it."""
        example = example_of(node)
        args, kwargs = self.resolve((node.args, node.kwargs))
        tensors = leaves(example, torch.Tensor)
        own = set(map(tracing.storage_id, tensors))
        storages = [
            storage
            for each in node.all_input_nodes
            if own & set(map(tracing.storage_id, leaves(example_of(each), torch.Tensor)))
            for value in leaves(self.values[each], Value)
            for storage in value.storages
        ]
        result = self.describe(example, tuple(dict.fromkeys(storages)) or (Storage(epoch=self.epoch),))
        target = _callable_of(node, self.module)
        op = Op(Kind.GLUE, name_of(node), target, args, kwargs, result, origin_of(node), self.epoch, reason)
        seen = tuple(storage for value in op.operands for storage in value.storages)
        reads_only = node.target in (operator.getitem, as_tensor) or isinstance(example, _NUMBERS)
        if template and (template.steps or template.whole):
            written = template.written.union(*(step.updates for step in template.steps)) & set(range(len(operands)))
            op.writes = tuple(storage for index in written for storage in self.values[operands[index]].storages)
            op.is_repeatable = not template.whole and all(map(_is_repeatable, template.steps))
            is_counter = bool(written) and result.meta is not None and (result.dtype, result.shape) == (torch.int64, ())
            if template.flops != 0 and not is_counter and op.name not in ALLOCATIONS:
                op.kind = Kind.TORCH
                op.flops = template.flops if self.is_known(template.flops) else 0
        elif template and op.name == "to":  # it changes nothing
            op.is_repeatable = True
        elif not reads_only:
            op.kind = Kind.TORCH if template is None and tensors and node.op != "get_attr" else Kind.GLUE
            op.writes = seen
            self.epoch += 1
            for storage in (*seen, *result.storages):
                storage.exposed = True
        op.draws = template is not None and (bool(template.whole) or any(_draws(s.call.target) for s in template.steps))
        op.is_counted = template is not None and template.is_counted
        for storage in op.writes:
            storage.last_write = len(self.trace.ops)
        self.trace.ops.append(op)
        return result


def _callable_of(node: fx.Node, root: fx.GraphModule) -> Callable[..., Any]:
    name: Any = node.target
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
    if node.op == "get_attr":
        return lambda: operator.attrgetter(name)(root)
    return root.get_submodule(name) if node.op == "call_module" else name


def _can_be_intercepted(node: fx.Node) -> bool:
    gives_or_sets_tensor = leaves(example_of(node), torch.Tensor) or node.target is operator.setitem
    if not gives_or_sets_tensor or node.kwargs.get("requires_grad"):
        return False
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    from_torch = package in _TRACEABLE_PACKAGES and not isinstance(node.target, tracing.HigherOrderOperator)
    return node.op == "call_method" or (node.op == "call_function" and from_torch)


def _draws(target: Any) -> bool:
    return target is draw_mask or tracing.is_random(target)


def _is_repeatable(step: TemplateStep) -> bool:
    target = step.call.target
    is_known = tracing.is_aten(target) and target.namespace == "aten"
    return is_known and not tracing.is_random(target) and not step.updates and step.name not in ALLOCATIONS


def read(module: fx.GraphModule, examples: Sequence[Any], provider: str | None) -> Trace:
    """Turns a Dynamo graph into a trace, in which each operator is marked for ORT or for PyTorch."""
    pass_floats_as_tensors(module.graph, provider)
    trace = Reader(module, examples, provider).read()
    fold_masks(trace)
    return trace
