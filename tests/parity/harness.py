"""A model, a wrapped copy of it, and the check that nobody could tell them apart."""

import copy
import random

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import ortlab
from tests.support import count_ort_runs

WIDTH = 6


class Sandwich(nn.Module):
    """`filling(self, hidden, ...)` between two Linears, so that ORT has work on both sides of any case."""

    def __init__(self, filling=lambda self, hidden: hidden.tanh(), **attributes):
        super().__init__()
        self.bottom, self.top = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
        self.filling = filling
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args, **kwargs):
        return self.top(self.filling(self, self.bottom(x), *args, **kwargs))


def rows(count=4):
    return torch.randn(count, WIDTH)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


class Twins:
    def __init__(self, model, **options):
        self.plain, self.model = model, copy.deepcopy(model)
        self.wrapped = ortlab.wrap(self.model, **options)

    def edit(self, change):
        change(self.plain)
        change(self.model)

    def agree(self, action, *, in_ort=True):
        """Compares the results of `action(model)`, and the gradients, state and random generators after it."""
        expected, expected_draws = _seeded(action, self.plain)
        with count_ort_runs() as runs:
            actual, actual_draws = _seeded(action, self.wrapped)
        assert bool(runs) == in_ort, f"ORT ran {len(runs)} times"
        assert actual_draws == expected_draws
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            assert_close(ours, theirs)
            assert getattr(ours, "requires_grad", None) == getattr(theirs, "requires_grad", None)
        assert_close(_gradients(self.model), _gradients(self.plain))
        assert_close(self.model.state_dict(), self.plain.state_dict())
        return actual

    def step(self, *args, in_ort=True, **kwargs):
        def forward_and_backward(model):
            model.zero_grad()
            output = model(*args, **kwargs)
            output.square().sum().backward()
            return output

        self.agree(forward_and_backward, in_ort=in_ort)


def _seeded(action, model):
    torch.manual_seed(7)
    random.seed(7)
    return action(model), (torch.rand(1).item(), random.random())


def _gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}
