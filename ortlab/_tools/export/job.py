"""What is to be exported, held in the state in which it is traced and checked, and afterwards given back unchanged."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ortlab._base.errors import OrtlabError, first_line
from ortlab._base.nested import is_scalar, own_loss
from ortlab._base.torch_internals import dispatch
from ortlab._capture.sources import user_line
from ortlab._engine.assemble.draws import Draw
from ortlab._engine.recompute.spec import RecomputeSpec
from ortlab._ir.precision import HALF
from ortlab._tools.snapshot import Snapshot

from .example import GIVE_A_LOSS, Example, results_by_name, run_step


class PyTorchFails(Exception):
    """Plain PyTorch cannot run the call at these sizes, or gets a loss that is not finite."""


@contextlib.contextmanager
def pytorchs_errors() -> Iterator[None]:
    """Only the user's call may run in this block, so that no fault of ours is taken for the model's."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # any error of the user's model
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        line = user_line(innermost)
        where = f" at {line}" if line else ""
        raise PyTorchFails(f"{type(error).__name__}{where}: {first_line(error)}") from error


@dataclass(frozen=True)
class Job:
    """What one call of `export` is asked to write: a plain model, its example and, for a step, a loss in that."""

    model: nn.Module
    example: Example
    optimizer: torch.optim.Optimizer | None
    recompute: RecomputeSpec
    gives_norm: bool
    rewind: Callable[[], None] = lambda: None  # undoes what calls have changed

    @property
    def is_step(self) -> bool:
        return self.example.loss is not None

    @property
    def kind(self) -> str:
        """As the file's metadata gives it."""
        if not self.is_step:
            return "inference"
        return "training step" if self.optimizer else "gradients"

    def call(self, example: Example, seed: int) -> dict[str, Any]:
        """Runs the example in plain PyTorch. Watching its draws also keeps a wrapper inside the model from running."""
        arguments = example.resized({}).arguments()
        with seeded_draws(seed), pytorchs_errors():
            output, loss = run_step(self.model, *arguments)
        if not self.is_step and not results_by_name(output):
            raise OrtlabError(f"the model returns a {type(output).__name__} with no tensor in it")
        if self.is_step and not is_scalar(loss):
            if example.loss is own_loss:
                raise OrtlabError(f"the model returns no loss to train on. Pass it labels, or {GIVE_A_LOSS}")
            found = f"has shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is {loss!r:.40}"
            raise OrtlabError(f"a training step needs a loss with one element, and this one {found}")
        return example.results(output, loss)

    def warm_up(self, example: Example) -> None:
        """A first call fills caches, after which the trace is that of every later call."""
        self.rewind()
        self.call(example, 0)

    def runs(self, example: Example) -> bool:
        """Whether PyTorch takes the example at all."""
        try:
            with warnings.catch_warnings(action="ignore"):  # about sizes that the user never gave
                self.warm_up(example)
        except PyTorchFails:
            return False
        return True


@contextlib.contextmanager
def seeded_draws(seed: int) -> Iterator[None]:
    """PyTorch's dropout and other draws take the numbers that a file would draw from this seed."""
    count = 0
    faults: list[Exception] = []  # raised after the block, or they would come up through the model as its own

    def observe(operator: Any, args: Any, kwargs: Any) -> Any:
        nonlocal count
        result = operator(*args, **kwargs)
        with_chance = (*args, kwargs.get("p", 0.5))  # the dispatcher leaves out the default of `bernoulli_`
        try:
            if draw := Draw.of(count, operator, with_chance):
                count += 1
                result.copy_(draw.in_pytorch(seed, tuple(result.shape)))
        except Exception as error:
            faults.append(error)
        return result

    watcher = dispatch.Watcher(observe)
    watcher.start()
    try:
        yield
    finally:
        watcher.stop()
        if faults:
            raise faults[0]


@contextlib.contextmanager
def prepared(job: Job) -> Iterator[Job]:
    """The job as it is traced and checked. At the end of the block, all that it has changed is put back.

    It is in float32, since NumPy has no bfloat16 and ORT would widen it anyway. An inference model is in eval mode.
    """
    model, fused_encoders = job.model, torch.backends.mha.get_fastpath_enabled()
    # A classifier of transformers notes on its first call what kind of labels it has.
    configs = [vars(each.config) for each in nn.Module.modules(model) if hasattr(vars(each).get("config"), "__dict__")]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        snapshot = stack.enter_context(Snapshot(model, configs))
        stack.enter_context(torch.set_grad_enabled(job.is_step))
        stack.callback(torch.backends.mha.set_fastpath_enabled, fused_encoders)
        torch.backends.mha.set_fastpath_enabled(False)  # that path is one operator on nested tensors

        def rewind() -> None:
            snapshot.rewind()
            torch.clear_autocast_cache()  # its copies of the weights would last as long as the autocast block above
            for tensor in *model.parameters(), *model.buffers():
                if tensor.dtype in HALF:
                    tensor.data = tensor.data.float()
            if not job.is_step:
                model.eval()

        example = job.example.changed(lambda _, tensor: tensor.float() if tensor.dtype in HALF else tensor)
        job = replace(job, example=example, rewind=rewind)
        with snapshot.taking_in_others():  # the loss may call other modules
            job.warm_up(example)
        yield job
