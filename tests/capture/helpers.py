import torch
from torch import nn

import ortlab
from ortlab._capture.state import state_of
from ortlab._tools.inspection import describe
from tests.parity.harness import WIDTH


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Block(nn.Module):
    def __init__(self, function=Double, eps=1e-5):
        super().__init__()
        self.norm, self.linear, self.function = nn.LayerNorm(WIDTH, eps), nn.Linear(WIDTH, WIDTH), function

    def forward(self, x):
        return self.linear(self.function.apply(self.norm(x)))


class Tower(nn.Module):
    """Its loop holds a graph break, so its own forward is traced in parts."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(WIDTH, 2)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def events(wrapped, kind):
    return [event for event in state_of(wrapped).engine.last.events if isinstance(event, kind)]


def notes(wrapped):
    return " ".join(state_of(wrapped).engine.last.notes)


def reasons(wrapped):
    return [transition.reason for transition in ortlab.transitions(wrapped)]


def modules_in_ort(wrapped):
    return {node.module for node in describe(wrapped).nodes if (node.runs_in, node.phase) == ("ort", "forward")}
