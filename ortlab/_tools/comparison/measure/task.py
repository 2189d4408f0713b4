"""One step, the same for every contender: the user's own, or a call followed by a backward."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ortlab._base.attributes import replaced
from ortlab._base.nested import Inputs, is_scalar, named_inputs, own_loss, tensors_in, with_tensors
from ortlab._engine.stopwatch import now
from ortlab._tools.comparison.findings import Sample

SYNTHETIC = "a synthetic gradient, since the output has no loss"
AXES = {"batch": 0, "length": 1}


class StepListener:
    """Is told the turning points of a step."""

    def started(self) -> None: ...

    def before_backward(self, roots: Sequence[torch.Tensor]) -> None: ...

    def after_backward(self) -> None: ...

    def ended(self) -> None: ...


@dataclass(slots=True)
class Run:
    """One step as it ran: its output, its loss, and when each part began and ended."""

    inputs: Inputs
    listener: StepListener
    output: Any = None
    loss: torch.Tensor | None = None
    loss_source: str = "no backward"
    start: float = 0.0
    end: float = 0.0
    backwards: list[tuple[float, float]] = field(default_factory=list)

    def sample(self, round_index: int = 0) -> Sample:
        backward = sum(end - start for start, end in self.backwards)
        rest = self.end - self.backwards[-1][1] if self.backwards else 0.0
        return Sample(round_index, self.end - self.start - backward - rest, backward, rest)

    @contextmanager
    def backward(self, roots: Sequence[torch.Tensor]) -> Iterator[None]:
        self.listener.before_backward(roots)
        start = now()
        yield
        self.backwards.append((start, now()))
        self.listener.after_backward()


@dataclass(frozen=True)
class Task:
    """The step that is compared. One is made for a comparison, and every contender runs it."""

    inputs: Inputs
    loss: Callable[[Any], torch.Tensor] | None = None
    step: Callable[[Any], Any] | None = None
    _synthetic: dict[Any, torch.Tensor] = field(default_factory=dict, init=False)
    # A wrapper keeps its last inputs. Were they freed within the next run, it would seem to need less memory.
    _latest_inputs: deque[Inputs] = field(default_factory=lambda: deque(maxlen=2), init=False)

    def run(self, model: torch.nn.Module, listener: StepListener | None = None) -> Run:
        run = Run(copy_inputs(self.inputs), listener or StepListener())
        self._latest_inputs.append(run.inputs)
        if self.step is None:
            with _clocked(run):
                run.output = model(*run.inputs[0], **run.inputs[1])
                self._differentiate(run)
        else:
            with _noticing_backward(run), _clocked(run):
                run.output = self.step(model)
        return run

    def _differentiate(self, run: Run) -> None:
        if not torch.is_grad_enabled():
            return
        run.loss, source = self._find_loss(run.output)
        candidates = tensors_in(run.output, enters_objects=True) if run.loss is None else [run.loss]
        roots = [tensor for tensor in candidates if tensor.requires_grad]
        if not roots:
            run.loss_source = "no backward, since nothing requires a gradient"
            return
        run.loss_source = source
        gradients = [self._synthetic_gradient(*pair) for pair in enumerate(roots)] if run.loss is None else None
        with run.backward(roots):
            torch.autograd.backward(roots, gradients)

    def _find_loss(self, output: Any) -> tuple[torch.Tensor | None, str]:
        if self.loss is not None:
            if not is_scalar(loss := self.loss(output)):
                found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                raise ValueError(f"loss must return a tensor with one element, not {found}")
            return loss, "the given loss function"
        if (own := own_loss(output)) is None:
            return None, SYNTHETIC
        return own, "the scalar output" if own is output else "the output's loss"

    def _synthetic_gradient(self, index: int, output: torch.Tensor) -> torch.Tensor:
        # Random, since ones would make the gradient of a softmax or a normalization vanish.
        if (key := (index, output.shape)) not in self._synthetic:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(index))
            self._synthetic[key] = values.to(output)
        return self._synthetic[key]


@contextmanager
def _clocked(run: Run) -> Iterator[None]:
    run.listener.started()
    run.start = now()
    yield
    run.end = now()
    run.listener.ended()


@contextmanager
def _noticing_backward(run: Run) -> Iterator[None]:
    """Finds the backward passes in the user's own step: `Tensor.backward` goes through this function."""
    real = torch.autograd.backward
    thread = threading.get_ident()
    outermost = threading.Lock()

    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != thread or outermost.locked():
            return real(tensors, *args, **kwargs)
        roots = tensors_in(tensors)
        run.loss_source = "the step's own backward"
        if len(roots) == 1 and is_scalar(roots[0]):
            run.loss = roots[0]
        with outermost, run.backward(roots):
            return real(tensors, *args, **kwargs)

    with replaced(torch.autograd, "backward", backward):
        yield


def copy_inputs(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Inputs:
    """A copy that a step may write to. A tensor passed twice stays one tensor; modules and parameters are shared."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        is_shared = isinstance(tensor, torch.nn.Parameter)
        return tensor if is_shared else change(tensor.detach()).requires_grad_(tensor.requires_grad)

    return with_tensors(inputs, copied)


def size_along(inputs: Inputs, axis: str) -> int:
    dim = AXES[axis]
    for tensor in named_inputs(inputs).values():
        if tensor.ndim > dim and tensor.shape[dim]:
            return tensor.shape[dim]
    raise ValueError(f"cannot sweep over {axis}: no input tensor has a dimension {dim}")


def resize(inputs: Inputs, axis: str, size: int) -> Inputs:
    """Repeats or cuts every tensor that is as large along the axis as the first one."""
    dim = AXES[axis]
    present = size_along(inputs, axis)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim <= dim or tensor.shape[dim] != present:
            return tensor
        return tensor.index_select(dim, torch.arange(size, device=tensor.device) % present)

    return copy_inputs(inputs, resized)
