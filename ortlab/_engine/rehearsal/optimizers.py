"""What an optimizer keeps and needs, found by rehearsing one of its steps."""

import copy
import gc
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch.optim import Optimizer

from ortlab._base.errors import OrtlabError
from ortlab._engine.tape import NEVER, Tape

from .fake_kernels import FakeKernels, is_models_error
from .fake_model import FakeModel
from .tape_writer import TapeWriter


@dataclass(frozen=True, slots=True)
class OptimizerCost:
    """In bytes. Neither depends on the batch."""

    state: int = 0
    scratch: int = 0  # the most that a step needs besides

    def __add__(self, other: "OptimizerCost") -> "OptimizerCost":
        return OptimizerCost(self.state + other.state, max(self.scratch, other.scratch))


def optimizer_cost(optimizer: Optimizer, fake_model: FakeModel) -> OptimizerCost:
    """Weights of other models that it may also train are left out."""
    fake = copy.copy(optimizer)
    fake.state = defaultdict(dict)
    fake.param_groups = []
    for group in optimizer.param_groups:
        weights = [fake_model.copies[id(each)] for each in group["params"] if id(each) in fake_model.copies]
        own = {key: each.clone() if isinstance(each, torch.Tensor) else each for key, each in group.items()}
        fake.param_groups.append(own | {"params": weights})
        if fake_model.device.type == "cuda" and group.get("foreach", False) is None and not group.get("fused"):
            fake.param_groups[-1]["foreach"] = True  # the default there, which fakes do not get by themselves
    weights = [each for group in fake.param_groups for each in group["params"] if each.requires_grad]
    tape = Tape(fake_model.device, fake_model.modules.dtype, {})
    writer = TapeWriter(tape, FakeKernels(fake_model.faker, answers={}))
    try:
        for weight in weights:
            weight.grad = fake_model.faker.like(weight)
        with writer.writing():
            if _makes_state_up_front(optimizer):
                fake.__init__(fake.param_groups)  # type: ignore[misc]
            fake.step()
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        if not is_models_error(error):
            raise
        raise OrtlabError(f"a step of {type(optimizer).__name__} cannot be rehearsed: {error}") from error
    finally:
        for weight in weights:
            weight.grad = None
    return _cost_on(tape)


def _makes_state_up_front(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, torch.optim.Adagrad)


def _cost_on(tape: Tape) -> OptimizerCost:
    state = 0
    changes = np.zeros(len(tape.operations) + 1)
    for buffer, size in zip(tape.buffers, tape.sizes().nbytes, strict=True):
        if buffer.born >= 0 and buffer.died == NEVER:
            state += size
        elif buffer.born >= 0:
            changes[buffer.born] += size
            changes[buffer.died] -= size
    return OptimizerCost(round(state), round(changes.cumsum().max()))


def optimizers_of(model: torch.nn.Module) -> list[Optimizer]:
    """Nothing leads from a model to its optimizer, so all that are alive are looked at.

    Of several that train the same weights, as after a cell was run twice, only one counts.
    """
    untrained = {id(each) for each in model.parameters()}
    found = []
    gc.collect()
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer) and "param_groups" in vars(each):
            own = {id(weight) for group in each.param_groups for weight in group["params"]}
            if own & untrained:
                found.append(each)
            untrained -= own
    return found
