"""A small real model with every kind of node."""

import torch
from torch import nn

HOSTILE_NAME = "<img src=x onerror=alert(1)>"


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x, label):
        ctx.factor = factor
        ctx.save_for_backward(x)
        return x * x * factor

    @staticmethod
    def backward(ctx, grad):
        return None, 2 * ctx.factor * ctx.saved_tensors[0] * grad, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

    def forward(self, x):
        return x + Scale.apply(0.5, self.mlp(self.norm(x)), "half")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.add_module(HOSTILE_NAME, nn.Linear(16, 4))

    def forward(self, x):
        return torch.special.i0(getattr(self, HOSTILE_NAME)(self.blocks(x))).mean()
