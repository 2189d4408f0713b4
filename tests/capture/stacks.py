"""A model of equal blocks, each of which ends in a function of the test's choice."""

import types

from torch import nn

from tests.parity.harness import WIDTH

SHARED = types.SimpleNamespace(scale=1.0)


class Block(nn.Module):
    def __init__(self, index, extra):
        super().__init__()
        self.norm, self.linear, self.drop = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Dropout(0.2)
        self.index, self.scale, self.extra = index, 0.5, extra

    def forward(self, h, memory):
        left, right = self.linear(self.norm(h)).chunk(2, -1)
        return self.extra(self, h + self.drop(left.relu() * right.t().t()).mul_(self.scale), memory)


class Stack(nn.Module):
    def __init__(self, extra=lambda self, h, memory: h, between=lambda self, index: None, memory=lambda: None):
        super().__init__()
        self.bottom, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Block(index, extra) for index in range(4))
        self.between, self.memory = between, memory

    def forward(self, x):
        h, memory = self.bottom(x), self.memory()
        for index, block in enumerate(self.blocks):
            self.between(self, index)
            h = block(h, memory)
        return h
