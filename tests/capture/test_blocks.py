"""Blocks that look equal, and are not."""

import types

import pytest
import torch
from torch import nn

import ortlab
from ortlab._capture.state import state_of
from tests.parity.harness import Twins, assert_close, rows
from tests.support import count_ort_runs

from .helpers import modules_in_ort, reasons
from .stacks import SHARED, Stack


def test_equal_blocks_are_traced_into_one_graph():
    twins = Twins(Stack(), strict=True)
    for count in 4, 5, 6:
        twins.step(rows(count))
    assert len(state_of(twins.wrapped).engine.last.events) == 1
    assert {f"blocks.{index}.linear" for index in range(4)} <= modules_in_ort(twins.wrapped)


def doubled(module, args, output):
    return 2 * output


DIFFERENCES = {
    "number": lambda block: setattr(block, "scale", 2.0),
    "mode": lambda block: block.drop.eval(),
    "hook": lambda block: block.linear.register_forward_hook(doubled),
    "frozen": lambda block: block.linear.requires_grad_(False),
    "layer": lambda block: block.add_module("norm", nn.Tanh()),
    "no bias": lambda block: setattr(block.linear, "bias", None),
    "forward": lambda block: setattr(block.norm, "forward", torch.sin),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_one_block_changes(name):
    twins = Twins(Stack())
    twins.step(rows())
    twins.edit(lambda model: DIFFERENCES[name](model.blocks[2]))
    twins.step(rows())
    assert len(reasons(twins.wrapped)) == 2


def with_first_block_known():
    model = Stack(lambda self, h, memory: h * self.family[0].blocks[0].norm.weight)
    for block in model.blocks:
        block.family = [model]
    for index, block in enumerate(model.blocks):
        nn.init.constant_(block.norm.weight, 1 + index / 4)
    return model


def with_tied_weights():
    model = Stack()
    model.blocks[0].norm.bias = model.blocks[0].norm.weight
    model.blocks[2].linear = model.blocks[1].linear
    return model


def remembers(self, h, memory):
    memory.append(h)
    return sum(memory) / len(memory)


def counts(self, h, memory):
    SHARED.scale += 1
    return h / SHARED.scale


def restores(self, h, memory):
    before, SHARED.scale = SHARED.scale, 3.0
    h = h / SHARED.scale
    SHARED.scale = before
    return h * SHARED.scale


def rescales(self, index):
    SHARED.scale = 1.0 + index // 2


ENTANGLED = {
    "reads its index": lambda: Stack(lambda self, h, memory: h / (1 + self.index)),
    "fills a cache": lambda: Stack(remembers, memory=lambda: []),
    "counts": lambda: Stack(counts, lambda self, index: None if index else setattr(SHARED, "scale", 1.0)),
    "restores": lambda: Stack(restores, rescales),
    "shared setting changes": lambda: Stack(lambda self, h, memory: h * SHARED.scale, rescales),
    "own setting changes": lambda: Stack(between=lambda self, index: setattr(self.blocks[index], "scale", index / 4)),
    "tied weights": with_tied_weights,
    "reads the first block": with_first_block_known,
}


@pytest.mark.parametrize("name", ENTANGLED)
def test_blocks_that_depend_on_more_than_their_arguments(name):
    twins = Twins(ENTANGLED[name]())
    twins.step(rows())


KNOWN = types.SimpleNamespace()
BY_IDENTITY = {
    "is": lambda self, h, _: h if self is KNOWN.blocks[-1] else h.tanh(),
    "set": lambda self, h, _: h.tanh() if self in KNOWN.chosen else h,
    "id": lambda self, h, _: h * KNOWN.gains[id(self)],
    "index": lambda self, h, _: h / (1 + KNOWN.blocks.index(self)),
    "weight": lambda self, h, _: h * KNOWN.masks.get(self.linear.weight, 0.5),
}


@pytest.mark.parametrize("how", BY_IDENTITY)
def test_blocks_that_ask_who_they_are(how):
    model = Stack(BY_IDENTITY[how]).eval()
    KNOWN.blocks = list(model.blocks)
    KNOWN.chosen = {model.blocks[2]}
    KNOWN.gains = {id(block): 0.5 + block.index for block in model.blocks}
    KNOWN.masks = {model.blocks[2].linear.weight: rows(1)}
    assert_wrapping_changes_nothing(model, rows())


def test_a_global_hook_that_picks_a_layer():
    model = Stack().eval()
    target = model.blocks[2].linear
    with nn.modules.module.register_module_forward_hook(lambda module, _, out: out * 3 if module is target else None):
        assert_wrapping_changes_nothing(model, rows())


def assert_wrapping_changes_nothing(model, x):
    with count_ort_runs() as runs:
        assert_close(ortlab.wrap(model)(x), model(x))
    assert runs
