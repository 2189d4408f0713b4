"""Small models for the tests of the comparison and the panel."""

import torch
import torch.nn.functional as F
from torch import nn

QUICK = {"rounds": 1, "repeats": 1, "memory": False}


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.mlp(self.norm(x)))


class Stack(nn.Module):
    def __init__(self, width=16, depth=2, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x, y):
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x.mean(1)), y)


def stack(width=16, batch=4, length=8, **options):
    torch.manual_seed(0)
    return Stack(width, **options), (torch.randn(batch, length, width), torch.randint(3, (batch,)))


def normed():
    """Has buffers and draws random numbers."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)), torch.randn(5, 6)


def fingerprint(model):
    """All that a comparison or a panel must leave alone."""
    return {
        "state": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "gradients": [None if p.grad is None else (id(p.grad), p.grad.tolist()) for p in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "attributes": [sorted(vars(module)) for module in model.modules()],
        "generator": torch.get_rng_state().tolist(),
        "gradients enabled": torch.is_grad_enabled(),
    }
