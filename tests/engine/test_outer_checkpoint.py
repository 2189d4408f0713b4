"""A checkpoint around the wrapper calls it again in backward, and that call must stash what the first one did."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from tests.support import count_ort_runs


def square_stack():
    """Every value has one shape, so the checkpoint cannot notice if another is stashed."""
    torch.manual_seed(0)
    layers = ([nn.Linear(6, 6, bias=False), nn.Tanh(), nn.Linear(6, 6, bias=False), nn.Tanh()] for _ in range(2))
    return nn.Sequential(*(nn.Sequential(*each) for each in layers))


def assert_same_gradients(plain, shapes, before_backward=lambda model: None, depth=1, **options):
    model, inputs = ortlab.wrap(copy.deepcopy(plain), strict=True, **options), [torch.randn(each) for each in shapes]

    def call(x, depth):
        return checkpoint(call, x, depth - 1, use_reentrant=False) * x.mean() if depth else model(x)

    loss = sum(call(x, depth).square().sum() for x in inputs)
    before_backward(model)
    with count_ort_runs() as runs:
        loss.backward()
    sum((plain(x) * x.mean() ** depth).square().sum() for x in inputs).backward()
    assert runs
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("spec", ["60%", "layers", "600B"])
def test_a_spec_is_solved_between_the_two_runs(spec, depth):
    assert_same_gradients(square_stack(), [(6, 6)], depth=depth, recompute=spec)


def test_the_spec_changes_between_the_two_runs():
    assert_same_gradients(square_stack(), [(6, 6)], lambda model: ortlab.set_recompute(model, "layers"))


def test_a_size_becomes_symbolic_between_the_two_runs():
    layers = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)
    assert_same_gradients(nn.Sequential(*layers), [(2, 4, 8, 8), (2, 4, 12, 12)])
