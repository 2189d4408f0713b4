"""Train and eval, with gradients on and off."""

import contextlib

import pytest
import torch
from torch import nn

from .harness import WIDTH, Sandwich, Twins, rows


def modal():
    return Twins(Sandwich(lambda self, h: self.noise(self.norm(h)), norm=nn.BatchNorm1d(WIDTH), noise=nn.Dropout(0.4)))


def test_modes_alternate():
    twins = modal()
    for training in True, False, True, False:
        twins.plain.train(training)
        twins.wrapped.train(training)
        twins.step(rows())


@pytest.mark.parametrize("training", [True, False])
def test_gradients_off_and_on_again(training):
    twins, x = modal(), rows()
    twins.edit(lambda model: model.train(training))
    for context in torch.no_grad, torch.inference_mode, contextlib.nullcontext:
        with context():
            twins.agree(lambda model: model(x))


def test_input_gradients_in_eval():
    twins, x = modal(), rows().requires_grad_()
    twins.edit(nn.Module.eval)
    twins.agree(lambda model: torch.autograd.grad(model(x).sum(), x))


def test_a_single_layer_changes_mode():
    twins = modal()
    twins.step(rows())
    twins.edit(lambda model: model.norm.eval())
    twins.step(rows())


@torch.no_grad()
def test_inference_follows_the_weights():
    twins, x = Twins(Sandwich().eval()), rows()
    twins.agree(lambda model: model(x))
    twins.edit(lambda model: model.bottom.weight.add_(1))
    twins.agree(lambda model: model(x))
    twins.edit(lambda model: setattr(model.top.weight, "data", torch.ones(3, WIDTH)))
    twins.agree(lambda model: model(x))


def test_training_with_an_optimizer_made_before_wrapping():
    twins, x = modal(), rows(8)
    optimizers = {id(vars(model)): torch.optim.SGD(model.parameters(), 0.1) for model in (twins.plain, twins.model)}

    def train(model):
        for _ in range(5):
            model.zero_grad()
            model(x).square().mean().backward()
            optimizers[id(vars(model))].step()

    twins.agree(train)


def test_autocast():
    twins, x = Twins(Sandwich()), rows(64)
    twins.step(x)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = twins.wrapped(x), twins.plain(x)
    assert ours.dtype == theirs.dtype
    assert (ours - twins.plain(x)).norm() <= (theirs - twins.plain(x)).norm()
    twins.step(x)
