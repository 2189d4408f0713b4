"""What is logged of one operator: what it saved, its values, and the backward passes that came through it.

A region and a custom Function each count as one operator here, as they do for autograd.
"""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

import torch
from torch.autograd.graph import Node

from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import autograd, dispatch
from ortlab._step.step import TensorInfo, Values, merged
from ortlab._step.times import Activity

from .stopwatch import Lap, now, run_counted

Saved = tuple[tuple[Hashable, int], ...]  # what tells each buffer from all others, and its bytes
BackwardHook = Callable[..., None]  # called from within a backward pass that has reached a call
next_moment = itertools.count(1).__next__  # orders all events of the process, and tells them apart

MAX_VISITS = 12  # of one operator; a Jacobian may come back through it a thousand times
_MOST_PASSES = 64  # that are remembered for one call
_MOST_PARTS = 8  # into which a model splits one activation
_LONGEST_SUM = 1 << 20  # beyond which float32 loses digits


class Detail(Flag):
    """What is logged of each operator, beyond that it ran. Each costs time for every operator in PyTorch."""

    NOTHING = 0
    GRADIENTS = auto()  # which backward passes come through it
    VALUES = auto()  # a summary of its results in both passes
    TIMES = auto()  # the seconds that PyTorch takes for it in both passes
    LAYERS = auto()  # only the RMS of its results in forward, which costs little


class NodeValues(dict[str, Values]):
    """Of one pass of a region, by the name of each ONNX value."""

    def __init__(self, detail: Detail) -> None:
        self.is_brief = Detail.VALUES not in detail  # then only each `rms` is right


@dataclass(slots=True, eq=False)
class BackwardLog:
    """The backward passes that have reached one call, and whether another can still come."""

    passes: list[int] = field(default_factory=list)
    graph_passes: list[int] = field(default_factory=list)  # those with create_graph=True
    latest_moment: int = field(default_factory=next_moment)  # of the call, or of such a pass
    has_run: threading.Event | None = None  # tells the wrapper that its step is over
    _hook: weakref.ref[BackwardHook] | None = None

    @property
    def can_come(self) -> bool:
        return self._hook is not None and self._hook() is not None

    @property
    def has_come(self) -> bool:
        return bool(self.passes or self.graph_passes)

    def hook(self) -> BackwardHook:
        """To be kept only by the nodes of autograd's graph, so that it lives exactly as long as they do."""
        hook = self._hook() if self._hook else None
        if hook is None:
            hook = functools.partial(self._note_pass)
            self._hook = weakref.ref(hook)
        return hook

    def expect_through(self, results: Iterable[torch.Tensor]) -> None:
        """Has the nodes of a call's results tell when a pass reaches them."""
        for node in {each.grad_fn for each in results if each.grad_fn is not None}:
            node.register_prehook(self.hook())

    def _note_pass(self, *_: Any) -> None:
        running = autograd.running_pass()
        builds_graph = torch.is_grad_enabled()
        passes = self.graph_passes if builds_graph else self.passes
        if running not in passes[-1:]:
            passes[_MOST_PASSES - 1 :] = [running]
            self.latest_moment = next_moment()
            if self.has_run and not builds_graph:
                self.has_run.set()


@dataclass(slots=True, kw_only=True)
class Measures:
    """What is measured of an operator in one pass."""

    flops: int = 0  # in PyTorch
    products: Saved = ()  # the results of the matrix products and convolutions within it
    seconds: float | None = None
    values: Values | None = None
    node_values: NodeValues | None = None


@dataclass(slots=True)
class Visit(Measures):
    """What one backward pass did for an operator."""

    backward_pass: int
    derivative: int  # 1 for the operator's gradient, 2 for the gradient of that
    moment: int
    reason: str = ""  # why PyTorch did the work of a region
    spoils_leaf: bool = False  # it gave a weight, or another leaf, a gradient that is not finite
    is_assumed: bool = False  # made up for a description, where no pass was seen


@dataclass(slots=True)
class OpLog(Measures):
    """Made when the operator runs. The log of its call keeps it, and backward adds to it. It holds no tensor."""

    differentiable: bool = False
    shapes: tuple[TensorInfo, ...] = ()  # of its results, unless it is a region
    saved: Saved = ()  # by PyTorch's autograd; a region's stash follows from its graph
    visits: list[Visit] = field(default_factory=list)

    def visit(self, derivative: int = 1) -> Visit:
        """That of the running pass. An operator may have several autograd nodes, which share it."""
        running = autograd.running_pass()
        for known in self.visits:
            if (known.backward_pass, known.derivative) == (running, derivative):
                return known
        visit = Visit(running, derivative, next_moment())
        if len(self.visits) < MAX_VISITS:
            self.visits.append(visit)
        return visit


def run_timed(log: Measures, detail: Detail, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """If `detail` asks for it, adds to the log the seconds that it takes. These include no work of another watcher."""
    if Detail.TIMES not in detail:
        return function(*args, **kwargs)
    with dispatch.out_of_sight():
        start = now()
        result = run_counted(function, args, kwargs)
        log.seconds = now() - start + (log.seconds or 0)
    return result


class Meter(dispatch.Watcher):
    """Adds to a log what the operators cost that together make it."""

    def __init__(self, log: Measures, detail: Detail = Detail.NOTHING) -> None:
        super().__init__()
        self._log = log
        self._detail = detail

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = run_timed(self._log, self._detail, operator, args, kwargs)
        if dispatch.is_product(operator):
            self._log.flops += dispatch.operator_flops(operator, args, result)
            self._log.products += tuple(map(autograd.memory_of, tensors_in(result)))
        return result


class _BackwardMeter(Meter):
    """Leaves out a checkpoint's second run, which is listed by itself."""

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_rerun = autograd.running_checkpoint() is not None
        return operator(*args, **kwargs) if is_rerun else super().observe(operator, args, kwargs)


class BackwardObserver:
    """Stands before and after work that PyTorch does in backward for one operator. The autograd node keeps it."""

    def __init__(self, log: OpLog, hook: BackwardHook, detail: Detail, derivative: int = 1) -> None:
        self._log = log
        self._hook = hook
        self._detail = detail
        self._derivative = derivative
        self._meter: Meter | None = None
        self._first_new_node = 0

    def attach(self, node: Node) -> None:
        node.register_prehook(self.before)
        node.register_hook(self.after)

    def before(self, *_: Any) -> None:
        self._first_new_node = autograd.next_node_number()
        visit = self._log.visit(self._derivative)
        self._lap = Lap(Activity("backward", (visit.moment, 0)))
        self._lap.start()
        self._meter = _BackwardMeter(visit, self._detail)
        self._meter.start()  # if the node raises, autograd restores the stack of modes

    def after(self, gradients: Sequence[torch.Tensor | None], *_: Any) -> None:
        meter, self._meter = self._meter, None
        visit = self._log.visit(self._derivative)
        if meter:  # not so for the node that `backward(gradient)` starts at, which may be attached as it runs
            self._lap.stop()
        self._hook()
        if meter and meter.stop() and torch.is_grad_enabled():
            for node in autograd.nodes_behind(gradients, self._first_new_node):
                BackwardObserver(self._log, self._hook, self._detail, self._derivative + 1).attach(node)
        if Detail.VALUES in self._detail and not (visit.values and visit.values.nonfinite):
            visit.values = values_of_all(gradients)
        if visit.values and visit.values.nonfinite and (own := values_of_all(autograd.gradients_for_leaves(gradients))):
            visit.spoils_leaf |= bool(own.nonfinite)


def saved_in(nodes: Sequence[Node]) -> Saved:
    return buffers_of(tensor for node in nodes for tensor in autograd.saved_by(node))


def buffers_of(tensors: Iterable[torch.Tensor]) -> Saved:
    """Weights are alive anyway, and so is the rest of a data set from which a batch was sliced."""
    found: dict[Hashable, int] = {}
    for tensor in tensors:
        if not autograd.is_weight(tensor):
            buffer, size = autograd.memory_of(tensor)
            own = tensor.numel() * tensor.itemsize
            is_batch = not tensor.requires_grad and size > _MOST_PARTS * own
            found[buffer] = max(own if is_batch else size, found.get(buffer, 0))
    return tuple(found.items())


def values_of_all(tensors: Iterable[torch.Tensor | None]) -> Values | None:
    return merged(values_of(tensor) for tensor in tensors if tensor is not None)


def _is_measurable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    has_entries = is_plain and not (tensor.is_meta or tensor.is_nested) and tensor.numel() > 0
    return has_entries and tensor.is_floating_point() and tensor.itemsize > 1 and not dispatch.is_transforming()


def values_of(tensor: torch.Tensor) -> Values | None:
    """None unless it is a plain tensor of floats."""
    if not _is_measurable(tensor):
        return None
    with dispatch.out_of_sight(), torch.no_grad():
        entries = _entries(tensor)
        low, high = map(float, entries.aminmax())
        finite = entries
        infinities = [0, 0]
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = entries[entries.isfinite()]
            infinities = [int((entries == sign * torch.inf).sum()) for sign in (1, -1)]
            low, high = map(float, finite.aminmax()) if len(finite) else (0.0, 0.0)
        scale = max(-low, high) or 1.0  # so that no square overflows or vanishes
        squares = _sum_of_squares(finite / scale) * scale * scale
    return Values.from_sums(len(entries), len(finite), infinities[0], infinities[1], low, high, squares)


def rms_of(tensors: Iterable[torch.Tensor]) -> float | None:
    """That of `values_of_all`, in one pass unless the squares are out of range."""
    own = list(filter(_is_measurable, tensors))
    if not own:
        return None
    with dispatch.out_of_sight(), torch.no_grad():
        rms = math.sqrt(sum(_sum_of_squares(_entries(each)) for each in own) / sum(each.numel() for each in own))
    return rms if 1e-15 < rms < math.inf or not (values := values_of_all(own)) else values.rms


def _entries(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten().to(torch.promote_types(tensor.dtype, torch.float32))


def _sum_of_squares(entries: torch.Tensor) -> float:
    return float(sum(part.dot(part) for part in entries.split(_LONGEST_SUM)))


def nonfinite_kind(tensor: torch.Tensor) -> str:
    """What the tensor is, if it holds NaN or infinity. A lone -inf is there to fill a mask with."""
    if not _is_measurable(tensor):
        return ""
    with dispatch.out_of_sight():
        low, high = tensor.detach().aminmax()
        if high < torch.inf and (low > -torch.inf or not tensor.dim()):
            return ""
    return "a weight" if autograd.is_weight(tensor) else "an input"
