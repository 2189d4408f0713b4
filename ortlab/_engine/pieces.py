"""What is noted of one piece of a call: a region, a PythonOp, or an operator in PyTorch."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ortlab._base.torch_internals import autograd, dispatch
from ortlab._base.torch_internals.checkpoints import running_checkpoint
from ortlab._step.step import TensorInfo
from ortlab._step.values import Values, merged

from .recording import Recording, Tether, Watching, next_moment

MAX_VISITS = 12  # of one piece; a Jacobian may come back through it a thousand times
_MOST_PARTS = 8  # into which a model splits one activation
Saved = tuple[tuple[Hashable, int], ...]  # what tells each buffer from all others, and its bytes


@dataclass(slots=True)
class Visit:
    """What one backward pass did for a piece."""

    backward_pass: int
    derivative: int  # 1 for the piece's gradient, 2 for the gradient of that
    moment: int
    reason: str = ""  # why PyTorch did the work of a region
    flops: int = 0  # of products in PyTorch
    values: Values | None = None
    node_values: dict[str, Values] | None = None  # of a region, by the name of each ONNX value
    is_assumed: bool = False  # made up for a description, where no pass was seen


@dataclass(slots=True)
class PieceLog:
    """Made when the piece runs. Its recording keeps it, and backward adds to it. It holds no tensor."""

    differentiable: bool = False
    shapes: tuple[TensorInfo, ...] = ()  # of the results of an operator in a program
    saved: Saved = ()  # by PyTorch's autograd; a region's stash follows from its graph
    products: Saved = ()  # the results of the matrix products and convolutions among its operators
    flops: int = 0  # of those
    values: Values | None = None
    node_values: dict[str, Values] | None = None
    visits: list[Visit] = field(default_factory=list)

    def visit(self, derivative: int = 1) -> Visit:
        """That of the running pass. A piece may have several autograd nodes, which share it."""
        running = autograd.running_pass()
        for known in self.visits:
            if (known.backward_pass, known.derivative) == (running, derivative):
                return known
        visit = Visit(running, derivative, next_moment())
        if len(self.visits) < MAX_VISITS:
            self.visits.append(visit)
        return visit

    def follow(self, nodes: Sequence[Any], results: Sequence[torch.Tensor], recording: Recording) -> None:
        """Notes the values of a piece that PyTorch has just run, and what backward does in its autograd nodes."""
        if recording.watching is Watching.VALUES and results:
            self.values = next(filter(None, map(values_of, results)), None)
        if recording.watching is not Watching.NOTHING:
            _hook(nodes, self, recording.tether, derivative=1)


def saved_in(nodes: Sequence[Any]) -> Saved:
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


def note_checkpoint(recording: Recording, inputs: Iterable[torch.Tensor]) -> None:
    """A checkpoint of the user's begins, and keeps these for its second run."""
    if recording.grad_enabled:
        recording.checkpoint_inputs.append((next_moment(), buffers_of(inputs)))


def _hook(nodes: Sequence[Any], log: PieceLog, tether: Tether, derivative: int) -> None:
    for node in nodes:
        observer = BackwardObserver(log, tether, derivative)
        node.register_prehook(observer.before)
        node.register_hook(observer.after)


class BackwardObserver:
    """Stands before and after work that PyTorch does in backward for one piece. The autograd node keeps it."""

    def __init__(self, log: PieceLog, tether: Tether, derivative: int) -> None:
        self._log, self._tether, self._derivative = log, tether, derivative
        self._counter: dispatch.Watcher | None = None
        self._flops = self._first_new_node = 0

    def before(self, *_: Any) -> None:
        self._flops, self._first_new_node = 0, autograd.next_node_number()
        self._log.visit(self._derivative)
        self._counter = dispatch.Watcher(self._count)
        self._counter.start()  # if the node raises, autograd restores the stack of modes

    def _count(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        if running_checkpoint() is None:  # a checkpoint's second run is listed by itself
            self._flops += dispatch.operator_flops(operator, args, result)
        return result

    def after(self, gradients: Sequence[torch.Tensor | None], *_: Any) -> None:
        counter, self._counter = self._counter, None
        recording, visit = self._tether.recording, self._log.visit(self._derivative)
        self._tether.pull()
        visit.flops += self._flops
        if counter and counter.stop() and torch.is_grad_enabled():
            new_nodes = autograd.nodes_since(self._first_new_node, gradients)
            _hook(new_nodes, self._log, self._tether, self._derivative + 1)
        if recording.watching is Watching.VALUES and not (visit.values and visit.values.nonfinite):
            visit.values = values_of_all(gradients)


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
        entries = tensor.detach().flatten()
        entries = entries if entries.dtype == torch.float64 else entries.float()
        is_finite = entries.isfinite()
        finite = entries if is_finite.all() else entries[is_finite]
        infinities = [int((entries == sign * torch.inf).sum()) if finite is not entries else 0 for sign in (1, -1)]
        low, high = map(float, finite.aminmax()) if len(finite) else (0.0, 0.0)
        scale = max(-low, high) or 1.0  # so that no square overflows or vanishes
        squares = float((finite / scale).square_().sum()) * scale * scale
    return Values.from_sums(len(entries), len(finite), infinities[0], infinities[1], low, high, squares)


def spoilt_kind(tensor: torch.Tensor) -> str:
    """What the tensor is, if it holds NaN or +inf. A mask may well hold -inf."""
    if not _is_measurable(tensor):
        return ""
    with dispatch.out_of_sight():
        if tensor.detach().max() < torch.inf:
            return ""
    return "a weight" if autograd.is_weight(tensor) else "an input"
