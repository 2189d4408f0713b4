"""The first step: long loops are not unrolled, and a new wrapper traces afresh."""

import gc

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base.torch_internals import fakes
from ortlab._capture.dynamo import conversion
from ortlab._capture.state import state_of
from ortlab._engine.call_log import EagerOp
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .helpers import events, reasons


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
    assert len(state.tracer._traces) <= 8 and not events(twins.wrapped, EagerOp)


def test_wrapping_again_traces_afresh():
    """So it cures a stale trace, even one that a function which claims to be constant has caused."""
    scales = [1.0]

    @torch.compiler.assume_constant_result
    def scale():
        return scales[0]

    model = Sandwich(lambda self, h: h * scale())
    for scales[0] in 2.0, 3.0:
        twins = Twins(model)
        twins.step(rows())
    scales[0] = 4.0
    assert ortlab.wrap(twins.wrapped) is twins.wrapped
    twins.step(rows())
    assert reasons(twins.wrapped) == ["first call", "the model was wrapped again"]


@pytest.fixture
def thresholds():
    """Nothing is collected unless a trace does it."""
    before = gc.get_threshold()
    gc.set_threshold(10**9)
    yield gc.get_threshold()
    gc.set_threshold(*before)


def test_no_finalizer_of_the_users_runs_within_a_trace(thresholds):
    within_trace = []

    class Garbage:
        def __del__(self):
            within_trace.append(fakes.is_tracing())

    wrapped = ortlab.wrap(Recurrence())
    gc.collect()
    garbage = Garbage()
    garbage.itself = garbage
    del garbage
    wrapped(torch.randn(40, 2, WIDTH))
    assert within_trace == [False] and gc.get_threshold() == thresholds


def test_an_interrupted_collection_leaves_the_thresholds_as_they_were(thresholds, monkeypatch):
    def interrupt(generation):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gc, "collect", lambda generation: generation and interrupt(generation))
        with conversion.collecting_young_objects():
            assert gc.get_threshold() != thresholds
    assert gc.get_threshold() == thresholds
