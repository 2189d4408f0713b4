"""What an optimizer keeps and needs, found by rehearsing one of its steps."""

import copy
import gc
import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch.optim import Optimizer

from ortlab._base.errors import OrtlabError
from ortlab._capture.memory_recorder import MemoryRecorder
from ortlab._engine.forecast.timeline import OptimizerCost
from ortlab._engine.memory_log import NEVER, MemoryLog

from .fake_kernels import FakeKernels, is_models_error
from .fake_model import FakeModel


def optimizer_cost(optimizers: Iterable[Optimizer], fake_model: FakeModel) -> OptimizerCost:
    """Of these optimizers, which step one after another. Weights of other models that they train are left out."""
    costs = [_cost_on(_rehearse_step(each, fake_model)) for each in optimizers]
    return OptimizerCost(sum(each.state for each in costs), max((each.scratch for each in costs), default=0))


def _rehearse_step(optimizer: Optimizer, fake_model: FakeModel) -> MemoryLog:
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
    recorder = MemoryRecorder(fake_model.device)
    try:
        for weight in weights:
            weight.grad = fake_model.faker.like(weight)
        with FakeKernels(fake_model.faker, {}, assume=lambda text: None):
            recorder.run(_step, fake)
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        if not is_models_error(error):
            raise
        raise OrtlabError(f"a step of {type(optimizer).__name__} cannot be rehearsed: {error}") from error
    finally:
        for weight in weights:
            weight.grad = None
    return recorder.memory


def _step(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.Adagrad):  # it makes its state up front
        optimizer.__init__(optimizer.param_groups)  # type: ignore[misc]
    optimizer.step()


def _cost_on(memory: MemoryLog) -> OptimizerCost:
    state = 0
    changes = np.zeros(memory.now + 1)
    for buffer in memory.buffers:
        size = math.prod(buffer.shape) * buffer.itemsize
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
