"""What shortens a first step: blocks that are traced once, loops that are not unrolled, and traces that serve again."""

import gc
import types

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base.torch_internals import conversion
from ortlab._base.torch_internals.stamping.stencil import Stencil
from ortlab._capture import shelf
from ortlab._capture.state import state_of
from ortlab._engine.events import LooseOp
from tests.parity.harness import WIDTH, Twins, rows

from .helpers import events, modules_in_ort, reasons

SHARED = types.SimpleNamespace(scale=1.0)


@pytest.fixture(autouse=True)
def _empty_shelf():
    shelf._shelf.clear()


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


@pytest.fixture
def stamped(monkeypatch):
    """The blocks whose calls were copied rather than traced."""
    blocks, stamp = [], Stencil.stamp

    def watched(self, tx, arguments, *args):
        result = stamp(self, tx, arguments, *args)
        if result is not None:
            blocks.extend(each.value.index for each in arguments.modules if isinstance(each.value, Block))
        return result

    monkeypatch.setattr(Stencil, "stamp", watched)
    return blocks


def test_equal_blocks_are_traced_once_into_one_graph(stamped):
    twins = Twins(Stack(), strict=True)
    for count in 4, 5, 6:
        twins.step(rows(count))
    assert stamped == [1, 2, 3] * 2  # once more, for a symbolic size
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
def test_a_copied_block_changes(name, stamped):
    """The first trace must notice, and the second must not copy that block."""
    twins = Twins(Stack())
    twins.step(rows())
    twins.edit(lambda model: DIFFERENCES[name](model.blocks[2]))
    stamped.clear()
    twins.step(rows())
    assert len(reasons(twins.wrapped)) == 2
    assert 3 in stamped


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


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        h, states = x[0], []
        for step in range(len(x)):
            h = torch.tanh(self.cell(h) + x[step])
            states.append(h * 2)
        return torch.stack(states).mean(0)


@pytest.mark.parametrize(("length", "is_unrolled"), [(20, True), (200, False)])
def test_only_a_short_loop_is_unrolled(length, is_unrolled):
    twins = Twins(Recurrence())
    twins.step(torch.randn(length, 2, WIDTH))
    state = state_of(twins.wrapped)
    assert (len(state.engine.last.events) == 1) == is_unrolled
    assert len(state.tracer._traces) <= 8 and not events(twins.wrapped, LooseOp)


@pytest.fixture
def conversions(monkeypatch):
    frames, convert = [], conversion.convert
    monkeypatch.setattr(
        conversion, "convert", lambda frame, *a, **k: frames.append(frame.f_code) or convert(frame, *a, **k)
    )
    return frames


def test_an_equal_model_is_not_traced_again(conversions):
    for _ in range(2):
        twins = Twins(Stack())
        for count in 4, 5, 6:
            twins.step(rows(count))
        assert len(conversions) == len(reasons(twins.wrapped)) == 2
        assert "blocks.3.linear" in modules_in_ort(twins.wrapped)
        del twins
        gc.collect()


def test_a_shelved_trace_is_never_stale(conversions, monkeypatch):
    def fresh(change=lambda model: None):
        twins = Twins(Stack(lambda self, h, memory: h * SHARED.scale))
        twins.edit(change)
        twins.step(rows())
        return twins

    fresh()
    fresh(lambda model: setattr(model.blocks[3], "scale", 3.0))
    taken = fresh()
    assert len(conversions) == 2
    monkeypatch.setattr(SHARED, "scale", 0.125)
    taken.step(rows())
    monkeypatch.setattr(Block, "forward", lambda self, h, memory: h.sin())
    fresh()
    assert len(conversions) == 4


@pytest.mark.parametrize(("bound", "value"), [("MAX_SHELVED", 2), ("MAX_NODES", 12)])
def test_the_shelf_is_bounded(bound, value, monkeypatch):
    monkeypatch.setattr(shelf, bound, value)
    for width in 1, 2, 3:
        ortlab.wrap(nn.Linear(WIDTH, width))(rows())
    assert len(shelf._shelf) == 2
