"""Runs one step, the same for every contender, again and again from the same starting point."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ortlab._base.attributes import replaced
from ortlab._base.nested import Inputs, is_scalar, named_inputs, own_loss, tensors_in, with_tensors
from ortlab._engine.stopwatch import now
from ortlab._tools.comparison.findings import Sample
from ortlab._tools.snapshot import Snapshot

Engaged = Callable[[], AbstractContextManager[torch.nn.Module]]  # gives the module to call, for one step

SYNTHETIC = "a synthetic gradient, since the output has no loss"
AXES = {"batch": 0, "length": 1}
_SETTLE_SECONDS = 0.01  # for the threads of the contender before to stop spinning


@dataclass(slots=True)
class Run:
    """One step as it ran: its output, its loss, and when each part began and ended."""

    inputs: Inputs
    before_backward: Callable[[Sequence[torch.Tensor]], object] = lambda roots: None
    after_backward: Callable[[], object] = lambda: None
    output: Any = None
    loss: torch.Tensor | None = None
    loss_source: str = "no backward"
    start: float = 0.0
    end: float = 0.0
    backwards: list[tuple[float, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def sample(self, round_index: int) -> Sample:
        backward = sum(end - start for start, end in self.backwards)
        rest = self.end - self.backwards[-1][1] if self.backwards else 0.0
        return Sample(round_index, self.seconds - backward - rest, backward, rest)

    @contextmanager
    def backward(self, roots: Sequence[torch.Tensor]) -> Iterator[None]:
        self.before_backward(roots)
        start = now()
        yield
        self.backwards.append((start, now()))
        self.after_backward()


@dataclass(frozen=True)
class Task:
    """The step that is compared: the user's own, or a call followed by a backward."""

    inputs: Inputs
    loss: Callable[[Any], torch.Tensor] | None = None
    step: Callable[[Any], Any] | None = None
    # A wrapper keeps its last inputs. Were they freed within the next run, it would seem to need less memory.
    latest_inputs: deque[Inputs] = field(default_factory=lambda: deque(maxlen=2), init=False)
    _synthetic: dict[Any, torch.Tensor] = field(default_factory=dict, init=False)

    def call(self, model: torch.nn.Module, run: Run) -> None:
        if self.step is None:
            run.output = model(*run.inputs[0], **run.inputs[1])
            self._differentiate(run)
        else:
            with _noticing_backward(run):
                run.output = self.step(model)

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
            generator = torch.Generator().manual_seed(index)
            values = torch.randn(output.shape, generator=generator, device=generator.device)
            self._synthetic[key] = values.to(output)
        return self._synthetic[key]


@dataclass(frozen=True)
class Bench:
    """A model, its task, and the snapshot that each measurement starts from. It lives as long as one comparison."""

    model: torch.nn.Module
    task: Task
    snapshot: Snapshot
    training: bool | None = None  # a mode to try in place of the model's own

    def plain(self) -> AbstractContextManager[torch.nn.Module]:
        """Engages the model as it is."""
        return nullcontext(self.model)

    def rewind(self) -> None:
        self.snapshot.rewind()
        if self.training is not None and self.training != self.model.training:
            self.model.train(self.training)

    def step(self, engaged: Engaged, within: AbstractContextManager[object] | None = None, **hooks: Any) -> Run:
        """`within` is entered once the inputs are copied. The `hooks` are those of `Run`."""
        self.snapshot.clear_gradients()
        run = Run(copy_inputs(self.task.inputs), **hooks)
        self.task.latest_inputs.append(run.inputs)
        with engaged() as module, within or nullcontext():
            run.start = now()
            self.task.call(module, run)
            run.end = now()
        return run

    def fresh_step(self, engaged: Engaged, **hooks: Any) -> Run:
        self.rewind()
        return self.step(engaged, **hooks)

    def scouting_step(self) -> Run:
        """A plain step that also adds to the snapshot whatever it touches outside the model."""
        if self.task.step is not None:
            self.snapshot.keep_optimizers()
        with self.snapshot.taking_in_others():
            return self.fresh_step(self.plain, before_backward=self.snapshot.keep_leaves)

    def turn(self, engaged: Engaged, round_index: int, repeats: int) -> list[Sample]:
        self.rewind()
        time.sleep(_SETTLE_SECONDS)
        # A short step would feel the cold caches, and the user's own may first have to make its optimizer's state.
        if repeats > 1 or self.task.step is not None:
            self.step(engaged)
        return [self.step(engaged).sample(round_index) for _ in range(repeats)]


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
