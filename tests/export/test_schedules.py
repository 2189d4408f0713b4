"""A step follows PyTorch under a scheduler, and tells its caller what to feed."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hub
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import ortlab

from .files import File, assert_state_close
from .test_steps import batch, small, step

STEPS = 12


@pytest.mark.parametrize(
    ("kind", "schedule", "fed"),
    [
        (AdamW, partial(lr_scheduler.LambdaLR, lr_lambda=lambda at: min(at / 4, 1)), "lr"),
        (Adam, partial(hub.get_cosine_schedule_with_warmup, num_warmup_steps=3, num_training_steps=STEPS), "lr"),
        (AdamW, partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.3], total_steps=STEPS), "lr and optimizer.betas"),
        (SGD, partial(lr_scheduler.OneCycleLR, max_lr=0.3, total_steps=STEPS), "lr and optimizer.momentum"),
        (
            partial(SGD, momentum=0.5, dampening=0.2),
            partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=2, base_momentum=[0, 0.5]),
            "lr and optimizer.momentum",
        ),
    ],
)
def test_a_step_that_is_fed_as_its_summary_says_follows_the_scheduler(kind, schedule, fed, path):
    model = small()
    optimizer = kind([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.03}], 0.01)
    scheduler = schedule(optimizer)
    is_idle = not any(scheduler.get_last_lr())
    with pytest.warns(ortlab.OrtlabWarning, match="learning rate is 0") if is_idle else contextlib.nullcontext():
        exported = ortlab.export(model, path, kwargs=batch(), loss=F.cross_entropy, optimizer=optimizer)
    assert f"you must feed {fed} before each step" in str(exported)
    assert ("learning rate is 0, which trains nothing" in str(exported)) == is_idle
    file = File(exported)
    for _ in range(STEPS):
        given = batch()
        for key in fed.split(" and "):
            file.state[key][:] = [group[key.removeprefix("optimizer.")] for group in optimizer.param_groups]
        file(**given)
        step(model, optimizer, given)
        scheduler.step()
    assert_state_close(file.state, model, atol=1e-6)


def test_the_summary_speaks_of_a_scheduler_only_if_there_is_one(path):
    model = small()
    optimizer = SGD([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0}], 0.01)
    export = partial(ortlab.export, model, path, kwargs=batch(), loss=F.cross_entropy, optimizer=optimizer)
    said = str(export())
    assert "scheduler" not in said and "learning rate is 0 for parameter group 1" in said
    _scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    assert "you must feed lr before each step. Until you do, lr stays 0.01, 0." in str(export())


@pytest.mark.parametrize(("betas", "count"), [((0.0, 0.999999), 0), ((0.99, 0.9999), 2000), ((0.9, 0.999), 10**8)])
def test_adams_bias_correction_keeps_its_digits(betas, count, path):
    model = small()
    optimizer = Adam(model.parameters(), 1.0, betas)
    if count:
        step(model, optimizer, batch())
        for state in optimizer.state.values():
            state["step"].fill_(count)
    given = batch()
    file = File(ortlab.export(model, path, kwargs=given, loss=F.cross_entropy, optimizer=optimizer))
    file(**given)
    step(model, optimizer, given)
    bias = model[2].bias
    torch.testing.assert_close(torch.tensor(file.state["2.bias"]), bias.detach(), rtol=3e-6, atol=3e-6)
    squares = torch.tensor(file.state["optimizer.2.bias.exp_avg_sq"])
    torch.testing.assert_close(squares, optimizer.state[bias]["exp_avg_sq"], rtol=1e-5, atol=0)


def test_the_optimizer_that_accelerate_has_wrapped_is_exported(path, request):
    request.addfinalizer(partial(AcceleratorState._reset_state, reset_partial_state=True))
    model, given = small(), batch()
    optimizer = Accelerator(cpu=True).prepare(AdamW(model.parameters(), 0.01, fused=True))
    step(model, optimizer, given)
    file = File(ortlab.export(model, path, kwargs=given, loss=F.cross_entropy, optimizer=optimizer))
    file(**given)
    step(model, optimizer, given)
    assert_state_close(file.state, model)
