"""What shortens a first step: loops that are not unrolled, and traces that serve again."""

import gc

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base.torch_internals import conversion
from ortlab._capture import shelf
from ortlab._capture.state import state_of
from ortlab._engine.events import LooseOp
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .helpers import events, modules_in_ort, reasons
from .stacks import SHARED, Block, Stack


@pytest.fixture(autouse=True)
def _empty_shelf():
    shelf._shelf.clear()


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


def test_a_break_is_not_handed_to_a_model_without_its_cause():
    ortlab.wrap(Sandwich(torch.compiler.disable(lambda self, h: h.sin())))(rows())
    twins = Twins(Sandwich(lambda self, h: h.sin()))
    twins.step(rows())
    assert len(state_of(twins.wrapped).engine.last.events) == 1


@pytest.mark.parametrize(("bound", "value"), [("MAX_SHELVED", 2), ("MAX_NODES", 12)])
def test_the_shelf_is_bounded(bound, value, monkeypatch):
    monkeypatch.setattr(shelf, bound, value)
    for width in 1, 2, 3:
        ortlab.wrap(nn.Linear(WIDTH, width))(rows())
    assert len(shelf._shelf) == 2
