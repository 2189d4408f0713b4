"""What an optimizer keeps and needs, found by rehearsing one of its steps."""

import gc
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from ortlab._base.errors import OrtlabError
from ortlab._base.nested import copied_if_possible, leaves
from ortlab._capture.memory_recorder import MemoryRecorder
from ortlab._engine.forecast.timeline import UpdateCost
from ortlab._engine.tape import NEVER, Tape

from .fake_kernels import FakeKernels, is_models_error
from .fake_model import FakeModel


def optimizer_cost(optimizers: Sequence[Optimizer], fake_model: FakeModel) -> UpdateCost:
    """Of these optimizers, which step one after another. Weights of other models that they train are left out."""
    state = scratch = 0
    for tape in (_rehearse_step(each, fake_model) for each in optimizers):
        changes = np.zeros(tape.now + 1)
        for buffer in (each for each in tape.buffers if each.born >= 0):
            if buffer.died == NEVER:
                state += buffer.nbytes
            else:
                changes[buffer.born] += buffer.nbytes
                changes[buffer.died] -= buffer.nbytes
        scratch = max(scratch, round(changes.cumsum().max()))
    return UpdateCost(state, scratch)


class AdamW8bit(Optimizer):
    """Makes the state that bitsandbytes' optimizer of this name does. Its kernel needs no more."""

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, {"lr": lr})

    def step(self) -> None:  # type: ignore[override]
        for weight in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            count = weight.numel()
            nbytes = 4 * count if count < 4096 else count + 4 * math.ceil(count / 256)  # with a scale for each block
            self.state[weight] = {"moments": weight.new_empty((2, nbytes), dtype=torch.uint8)}


def _fake_copy(optimizer: Optimizer, fake_model: FakeModel) -> Optimizer:
    """Without state. `copy` would drop the attributes that a subclass has added."""
    copies = fake_model.copies
    fake = object.__new__(type(optimizer))
    memo: dict[int, Any] = {**copies, id(optimizer): fake}
    for each in optimizer, *leaves(vars(optimizer), Optimizer):  # it may hold another
        memo[id(each.state)] = defaultdict(dict)
        for weights in (group["params"] for group in each.param_groups):
            memo[id(weights)] = [copies[id(weight)] for weight in weights if id(weight) in copies]
    for name, value in vars(optimizer).items():
        if name != "step":  # a scheduler's wrapper, which would step the real one
            vars(fake)[name] = {} if name.endswith("_hooks") else copied_if_possible(value, memo)
    for group in fake.param_groups:
        is_open = group.get("foreach", False) is None and not group.get("fused")
        if is_open and fake_model.device.type == "cuda" and not isinstance(fake, torch.optim.Adafactor):
            group["foreach"] = True  # the default there, which fakes do not get by themselves
    return fake


def _rehearse_step(optimizer: Optimizer, fake_model: FakeModel) -> Tape:
    """A weight that has no state yet, and that no rehearsal has given a gradient, is left out."""
    fake = _fake_copy(optimizer, fake_model)
    trained = fake_model.trained | {id(fake_model.copies.get(id(each))) for each in optimizer.state}
    weights = [each for group in fake.param_groups for each in group["params"]]
    weights = [each for each in weights if each.requires_grad and id(each) in trained]
    tape = Tape(fake_model.host)
    try:
        for weight in weights:
            weight.grad = fake_model.faker.like(weight)
        with FakeKernels(fake_model.faker, {}, assume=lambda text: None):
            MemoryRecorder(tape).run(_step, fake)
    except Exception as error:
        if not is_models_error(error):
            raise
        raise OrtlabError(f"a step of {type(optimizer).__name__} cannot be rehearsed: {error}") from error
    finally:
        for weight in weights:
            weight.grad = None
    return tape


def _step(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.Adagrad):  # it makes its state up front
        optimizer.__init__(optimizer.param_groups)  # type: ignore[misc]
    optimizer.step()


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
