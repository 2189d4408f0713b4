"""What is to be exported, held in the state in which it is traced and checked, and afterwards given back unchanged."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ortlab._base.errors import OrtlabError
from ortlab._base.torch_internals import dispatch
from ortlab._engine.assemble.draws import Draw
from ortlab._ir.precision import HALF
from ortlab._step.plans import Spec
from ortlab._tools.snapshot import Snapshot

from .example import Example, results_by_name, run_step


@dataclass(frozen=True)
class Job:
    """What one call of `export` is asked to write: a plain model, its example and, for a step, a loss in that."""

    model: nn.Module
    example: Example
    optimizer: torch.optim.Optimizer | None
    recompute: Spec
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

    def warm_up(self, example: Example) -> None:
        """A first call fills caches, after which the trace is that of every later call. Its errors are the user's."""
        self.rewind()
        with seeded_draws(0):  # as in the check; it also makes a wrapper inside the model run as plain PyTorch
            output = run_step(self.model, *example.resized({}).arguments())
        if not self.is_step and not results_by_name(output):
            raise OrtlabError(f"the model returns a {type(output).__name__} with no tensor in it")
        if self.is_step and not (isinstance(output, torch.Tensor) and output.numel() == 1):
            found = f"has shape {list(output.shape)}" if isinstance(output, torch.Tensor) else f"is {output!r:.40}"
            raise OrtlabError(
                f"a training step needs a loss with one element, and this one {found}. Pass labels to the model, or "
                "give a loss: ortlab.export(model, path, (x, y), loss=F.cross_entropy, ...)"
            )

    def runs(self, example: Example) -> bool:
        """Whether PyTorch takes the example at all."""
        try:
            with warnings.catch_warnings(action="ignore"):  # about sizes that the user never gave
                self.warm_up(example)
        except MemoryError:
            raise
        except Exception:  # any error of the user's model
            return False
        return True


@contextlib.contextmanager
def seeded_draws(seed: int) -> Iterator[None]:
    """PyTorch's dropout and other draws take the numbers that a file would draw from this seed."""
    count = 0

    def observe(operator: Any, args: Any, kwargs: Any) -> Any:
        nonlocal count
        result = operator(*args, **kwargs)
        with_chance = (*args, kwargs.get("p", 0.5))  # the dispatcher leaves out the default of `bernoulli_`
        if draw := Draw.of(count, operator, with_chance):
            count += 1
            result.copy_(draw.in_pytorch(seed, tuple(result.shape)))
        return result

    watcher = dispatch.Watcher(observe)
    watcher.start()
    try:
        yield
    finally:
        watcher.stop()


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
