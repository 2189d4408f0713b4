"""A function or a module, wrapped and plain, on the same inputs."""

import copy

import torch
from torch import nn

import ortlab
from tests.support import count_ort_runs


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def wrapped(function, **options):
    return ortlab.wrap(function if isinstance(function, nn.Module) else Function(function), **options)


def leaf(values):
    return torch.as_tensor(values, dtype=torch.float32).requires_grad_()


def step(model, args):
    """The result, the gradients for a random upstream gradient, and the buffers."""
    args = [
        each.detach().clone().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in args
    ]
    torch.manual_seed(0)
    result = model(*args)
    wanted = [each for each in (*args, *model.parameters()) if getattr(each, "requires_grad", False)]
    gradients = torch.autograd.grad(result, wanted, torch.rand_like(result) + 0.5, allow_unused=True) if wanted else ()
    return {"result": result, "gradients": gradients, "buffers": list(model.buffers())}


def assert_same(function, *calls, in_ort=True, atol=1e-6, **options):
    """Each call is a tuple of arguments. With `in_ort`, nothing may stay in PyTorch. Returns the wrapper."""
    plain = function if isinstance(function, nn.Module) else Function(function)
    model = ortlab.wrap(copy.deepcopy(plain), strict=in_ort, **options)
    for args in calls:
        with count_ort_runs() as runs:
            actual = step(model, args)
        torch.testing.assert_close(actual, step(plain, args), rtol=1e-4, atol=atol, equal_nan=True)
        assert runs or not in_ort
    return model
