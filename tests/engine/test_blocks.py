"""One definition of a block serves every part, and the plan table follows sizes by place rather than by value."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from ortlab._engine.recompute.modules import callable_modules, repeated_blocks
from ortlab._step.blocks import patterns_of

from .comparing import assert_same


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 64), nn.Linear(64, width)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1)


class BrokenBlock(Block):
    def forward(self, x):
        h = F.gelu(self.up(self.norm(x)))
        torch._dynamo.graph_break()
        return x + self.down(h.sin())


def named(kind):
    head = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)))
    return nn.Sequential(OrderedDict(block1=kind(), block2=kind(), block3=kind(), head=head))


@pytest.mark.parametrize("kind", [Block, BrokenBlock])
def test_blocks_that_are_numbered_by_name(kind):
    plain = named(kind)
    model = assert_same(plain, *[(torch.randn(16, 8),)] * 2, in_ort=False, atol=1e-4, recompute="layers")
    table = ortlab.plans(model)
    assert 0 < table.summary.stash_bytes < 0.45 * table.summary.stash_bytes_off
    assert "block*.up" in str(table)
    assert list(map(plain.get_submodule, repeated_blocks(callable_modules(plain)))) == list(plain)[:3]


def test_a_stage_is_only_a_list_of_blocks():
    stages = nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(2)))
    assert list(map(stages.get_submodule, repeated_blocks(callable_modules(stages)))) == [
        block for stage in stages for block in stage
    ]
    classes = {path: type(each).__name__ for path, each in stages.named_modules()}
    assert patterns_of(classes, classes)["1.0.up"] == "*.*.up"


def test_layers_that_are_merely_numbered_are_not_folded():
    classes = {"fc1": "Linear", "fc2": "Linear", "0": "Stem", "0.conv": "Conv2d", "1": "Head", "1.conv": "Conv2d"}
    assert patterns_of(classes, classes) == {path: path for path in classes}


class Upsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.last(F.silu(F.interpolate(self.first(x)[..., ::2], (4, 4), mode="bilinear") + x))


@pytest.mark.parametrize(
    ("build", "shape", "sizes"),
    [
        (lambda: nn.Sequential(Block(64), Block(64)), (2, 64, 64), " × batch × length"),
        (Upsampling, (4,) * 4, " × batch"),
    ],
    ids=["width of the length", "images of the batch's size"],
)
def test_equal_sizes_make_no_squares(build, shape, sizes):
    table = ortlab.plans(assert_same(build(), (torch.randn(shape),), atol=1e-3))
    assert table
    assert all(plan.formula.removesuffix(sizes).isdigit() for plan in table), table


def test_a_step_without_plans_says_why():
    model = assert_same(nn.Linear(4, 4), (torch.randn(3, 4),))
    assert not ortlab.plans(model) and "an input of its region" in str(ortlab.plans(model))
