from itertools import pairwise

import torch
from torch import nn


def mlp(*widths, activation=nn.Tanh):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def saved_bytes(run, *models):
    """What autograd holds after `run`, weights aside, as an outsider would measure it."""
    weights = {each.untyped_storage().data_ptr() for model in models for each in model.state_dict().values()}
    held = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights and storage.nbytes() > 8:
            held[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        result = run()
    return sum(held.values()), result


def slope_of(model, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, slope):
        ctx.save_for_backward(x, scale)
        ctx.slope = slope
        return x * x * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return ctx.slope * x * scale * grad, (grad * x * x).sum(0), None
