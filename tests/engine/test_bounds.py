"""The engine's caches and threads stay within their bounds, and the numbers stay right when an entry goes."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base import ort_internals
from ortlab._capture.state import state_of
from ortlab._engine.providers import session
from ortlab._engine.recompute import choices
from ortlab._engine.recompute.past_calls import region_runs
from ortlab._engine.run import region, variant
from tests.support import count_ort_runs

from .comparing import step, wrapped


def network(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.GELU()) for pair in itertools.pairwise(widths)))


def checked_step(model, x):
    """Returns the gradient graph of the first region."""
    with count_ort_runs() as runs:
        torch.testing.assert_close(step(model, [x]), step(ortlab.unwrap(model), [x]), rtol=1e-4, atol=1e-4)
    assert runs
    return next(region_runs(state_of(model).engine.last))[-1].variant


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_the_oldest_gradient_graph_goes(monkeypatch):
    monkeypatch.setattr(region, "MAX_VARIANTS", 2)
    model, built = wrapped(lambda x: (x[0] * x[1]).sin() * x[2], strict=True), []
    for wanted in 0, 1, 2, 0:
        x = [torch.randn(3, requires_grad=at == wanted) for at in range(3)]
        torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x[wanted]) for each in (model, model.function)))
        built.append(weakref.ref(next(region_runs(state_of(model).engine.last))[-1].variant))
    assert "bound of 2 gradient graphs" in str(ortlab.report(model))
    gc.collect()
    assert [each() is not None for each in built] == [False, False, True, True]


def test_the_oldest_sessions_go(monkeypatch):
    monkeypatch.setattr(region, "MAX_RUNNERS", 1)
    model = wrapped(nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)), strict=True)
    for spec in "off", "cheap", "off":
        ortlab.set_recompute(model, spec)
        checked_step(model, torch.randn(8, 4))
        (only,) = state_of(model).engine._regions.values()
        assert [len(each.runners) for each in only._built.values()] == [1]
    assert "bound of 1 sets of sessions" in str(ortlab.report(model))


def test_sizes_and_choices_are_forgotten(monkeypatch):
    monkeypatch.setattr(variant, "MAX_SIZES", 3)
    monkeypatch.setattr(choices, "MAX_CHOICES", 4)
    model = wrapped(network(4, 4, 4), strict=True, recompute="1MB")
    for rows in *range(2, 12), 3:
        assert len(checked_step(model, torch.randn(rows, 4))._sized) <= 3
        assert len(state_of(model).engine.recompute.choices._solved) <= 4


def test_idle_sessions_give_up_their_threads_and_a_loop_reopens_none(monkeypatch, two_threads):
    monkeypatch.setattr(session, "MAX_POOLS", 4)
    monkeypatch.setattr(session, "_sessions", weakref.WeakSet())
    models, x = [wrapped(nn.Linear(64, 64 + extra), strict=True) for extra in range(4)], torch.randn(512, 64)
    for model in models:
        checked_step(model, x)
    assert [sum(each.native is not None for each in session._sessions), len(session._sessions)] == [4, 12]
    for model in models:
        checked_step(model, x)
    monkeypatch.setattr(ort_internals, "open_session", lambda *_: pytest.fail("a session was opened again"))
    for model in models:
        checked_step(model, x)
