"""Small models for the recompute tests, and an outside measure of what they hold."""

import copy

import torch
from torch import nn

import ortlab
from benchmarks import workloads
from tests.support import count_ort_runs


def small_gpt(depth=3, **options):
    torch.manual_seed(0)
    return workloads.GPT(depth, width=32, **options), (torch.randint(1000, (3, 20)), torch.randint(1000, (3, 20)))


def small_cnn():
    torch.manual_seed(0)
    blocks = [workloads.Residual(8) for _ in range(3)]
    layers = nn.Conv2d(3, 8, 3, padding=1), *blocks, nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return workloads.Classifier(*layers, nn.Linear(8, 10)), (torch.randn(4, 3, 16, 16), torch.randint(10, (4,)))


def held_bytes(model, args):
    """The bytes of all storages that autograd saves in one forward pass, weights and buffers aside."""
    resident = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    held = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in resident:
            held[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(*args).backward()
    return sum(held.values())


class Twins:
    def __init__(self, model, args, **options):
        self.plain, self.args = model, args
        self.wrapped = ortlab.wrap(copy.deepcopy(model), **options)

    def step(self, args=None, between=lambda: None):
        """One step of each under one seed, after which losses, gradients and buffers must agree."""
        losses = []
        with count_ort_runs() as runs:
            for model in self.plain, self.wrapped:
                model.zero_grad()
                torch.manual_seed(1)
                losses.append(model(*(args or self.args)))
                if model is self.wrapped:
                    between()
                losses[-1].backward()
        assert runs
        gradients = [
            {name: each.grad for name, each in model.named_parameters()} for model in (self.plain, self.wrapped)
        ]
        actual = losses[1], gradients[1], self.wrapped.state_dict()
        torch.testing.assert_close(actual, (losses[0], gradients[0], self.plain.state_dict()), rtol=2e-4, atol=2e-5)
        return self
