"""A comparison leaves no trace."""

import copy
import gc
import random
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ortlab
from ortlab._tools.snapshot import Snapshot

from .models import QUICK, fingerprint, normed, stack


def test_weights_gradients_buffers_modes_and_generators_are_as_before():
    model, x = normed()
    model(x).sum().backward()
    model[0].bias.grad = None
    model[3].eval()
    before, threads = fingerprint(model), threading.active_count()
    ortlab.compare(model, x, loss=lambda y: y.square().mean(), settings=["off"], train=2, rounds=1)
    assert fingerprint(model) == before
    assert gc.isenabled() and threading.active_count() == threads


@pytest.mark.parametrize("problem", [KeyboardInterrupt, ZeroDivisionError])
def test_they_are_as_before_wherever_it_is_cut_short(problem):
    model, args = stack(dropout=0.2)
    before, backward = fingerprint(model), torch.autograd.backward
    for fatal_call in 1, 2, 4, 6, 9, 13:
        calls = iter(range(1, 1000))

        def step(contender, calls=calls, fatal_call=fatal_call):
            contender(*args).backward()
            contender.eval().head.weight.data.add_(1)
            if next(calls) >= fatal_call:
                raise problem

        try:
            outcome = str(ortlab.compare(model, step=step, settings=[], peers=["checkpoint"], rounds=1, repeats=1))
        except problem as error:
            outcome = repr(error)
        assert problem.__name__ in outcome
        assert fingerprint(model) == before and torch.autograd.backward is backward and gc.isenabled()


@pytest.mark.parametrize("steps_before", [0, 2])
def test_training_goes_on_as_if_the_users_own_step_had_not_been_compared(steps_before):
    def train(with_comparison):
        model, x = normed()
        critic = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
        optimizer = torch.optim.AdamW([*model.parameters(), *critic.parameters()], lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.9)
        random.seed(0)
        np.random.seed(0)

        def step(contender):
            critic(contender(x * random.random() + np.random.rand())).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

        for _ in range(steps_before):
            step(model)
        if with_comparison:
            row = ortlab.compare(model, step=step, settings=["off"], train=2, rounds=1).rows[1]
            assert row["agreement"] == "matches" and row["gradient_error_at"] and row["samples"][0]["rest"] > 0
        step(model)
        step(model)
        return fingerprint(model), fingerprint(critic)

    assert train(with_comparison=True) == train(with_comparison=False)


class Untidy(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.calls, self.history = 0, []
        self.sizes = {0}
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, notes):
        self.calls += 1
        self.history.append(self.calls)
        self.sizes.add(len(x))
        self.total = self.total + 1
        self.last = notes["seen"].append(1)
        return super().forward(x.mul_(2)).sum()


def test_inputs_and_plain_attributes_are_as_before():
    model, x, notes = Untidy(), torch.ones(2, 3), {"seen": []}
    before = fingerprint(model)
    ortlab.compare(model, (x,), {"notes": notes}, settings=[], **QUICK)
    assert (model.calls, model.history, notes, fingerprint(model)) == (0, [], {"seen": []}, before)
    assert x.eq(1).all() and model.sizes == {0}


def test_tensors_outside_the_model_get_no_gradient():
    model, x = normed()
    temperature = torch.ones((), requires_grad=True)
    x.requires_grad_()
    ortlab.compare(model, x, loss=lambda y: (y * temperature).sum(), settings=[], **QUICK)
    assert temperature.grad is None and x.grad is None


def test_a_pending_backward_still_runs():
    model, x = normed()
    twin = copy.deepcopy(model)
    losses = [(torch.manual_seed(1), each(x).square().sum())[1] for each in (model, twin)]
    ortlab.compare(model, x, settings=["off"], **QUICK)
    torch.autograd.backward(losses)
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_the_result_does_not_keep_the_model_alive():
    model, args = stack()
    weight = weakref.ref(model.head.weight)
    result = ortlab.compare(model, args, settings=["off"], rounds=1)
    del model
    gc.collect()
    assert weight() is None and result.rows[1]["error"] is None


class OnAnAccelerator(nn.Parameter):
    device = torch.device("mps", 0)


def test_the_generator_of_any_accelerator_is_rewound(monkeypatch):
    states = [torch.tensor([1])]
    module = SimpleNamespace(get_rng_state=lambda _: states[-1], set_rng_state=lambda state, _: states.append(state))
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    with Snapshot(nn.ParameterList([OnAnAccelerator(torch.ones(2))])):
        states.append(torch.tensor([2]))
    assert states[-1] == 1


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.counts = np.zeros(3)
        self.constant = np.broadcast_to(1.0, 3)
        self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.stateless = random.SystemRandom()

    def forward(self, x):
        self.counts += self.constant
        return super().forward(x) * float(self.counts.sum() + sum(each.random() for each in self.generators))


def test_arrays_and_generators_that_a_module_holds_are_put_back():
    model = Noisy()
    twin = Noisy()
    twin.load_state_dict(model.state_dict())
    x = torch.randn(2, 3)
    with Snapshot(model) as snapshot:
        first = model(x)
        snapshot.rewind()
        assert torch.equal(model(x), first)
    assert not model.counts.any() and torch.equal(model(x), twin(x))
