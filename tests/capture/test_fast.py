"""With fast=True, whole calls go to plain PyTorch where the user's loop shows that to be quicker."""

from types import SimpleNamespace

import pytest
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from ortlab._engine.run import tuning
from tests.parity.harness import WIDTH, Sandwich, Twins, rows
from tests.support import count_ort_runs

SETTLED = sum(tuning.FOR_SHORT_STEPS) + 3


@pytest.fixture
def loop(monkeypatch):
    """Runs steps on a clock where one with ORT takes `cost` times as long, and returns which of them used ORT."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(tuning, "time", clock)
    monkeypatch.setattr(tuning, "_seconds", lambda run: 1e-4)

    def run(model, steps, cost=2, pause=0, batch=4, seconds=1e-4, every_other=0):
        clock.now += pause
        used_ort = []
        for step in range(steps):
            with count_ort_runs() as runs:
                model(rows(batch)).sum().backward()
            clock.now += seconds * (cost if runs else 1) + (every_other if step % 2 else 0)
            used_ort.append(bool(runs))
        return used_ort

    return run


@pytest.mark.parametrize("cost", [2, 0.5])
def test_the_quicker_way_is_kept(loop, cost):
    wrapped = ortlab.wrap(Sandwich(), fast=True)
    assert not all(loop(wrapped, SETTLED, cost))
    assert loop(wrapped, 3, cost) == [cost < 1] * 3
    assert ("100 µs a step that way, against 200 µs" in str(ortlab.report(wrapped))) == (cost > 1)
    assert ("whole call ran in PyTorch" in ortlab.graph(wrapped).svg()) == (cost > 1)


@pytest.mark.parametrize("cost", [1.2, 0.8])
@pytest.mark.parametrize("earlier", [0, 1])
def test_long_steps_settle_soon_and_an_update_every_other_step_favours_neither(loop, cost, earlier):
    wrapped = ortlab.wrap(Sandwich(), fast=True)
    loop(wrapped, earlier, cost, seconds=1)
    used_ort = loop(wrapped, sum(tuning.FOR_LONG_STEPS) + 5, cost, seconds=1, every_other=1)
    assert used_ort[-3:] == [cost < 1] * 3


def test_a_pause_brings_one_call_back_and_a_change_all(loop):
    twins = Twins(Sandwich(), fast=True)
    loop(twins.wrapped, SETTLED)
    twins.step(rows(), in_ort=False)
    assert loop(twins.wrapped, 2, pause=1) == [True, False]
    twins.model.top = nn.Linear(WIDTH, 5)
    assert all(loop(twins.wrapped, 3, pause=1))
    loop(twins.wrapped, SETTLED)
    assert all(loop(twins.wrapped, 3, batch=9))


@pytest.mark.parametrize("options", [{}, {"fast": True, "strict": True}, {"fast": True, "recompute": "layers"}])
def test_other_options_stay_in_ort(loop, options):
    assert all(loop(ortlab.wrap(Sandwich(), **options), SETTLED))


def test_dropout_and_checkpoints_stay_in_ort(loop):
    assert all(loop(ortlab.wrap(nn.Sequential(Sandwich(), nn.Dropout()), fast=True), SETTLED))
    wrapped = ortlab.wrap(Sandwich(), fast=True)
    assert all(loop(lambda x: checkpoint(wrapped, x, use_reentrant=False), SETTLED))


@pytest.mark.parametrize("cost", [2, 0.5])
def test_the_user_is_told_once_if_ort_loses(loop, cost, recwarn):
    wrapped = ortlab.wrap(Sandwich(), fast=True)
    loop(wrapped, SETTLED, cost)
    loop(wrapped, SETTLED, cost, batch=9)
    told = [str(each.message) for each in recwarn if each.category is ortlab.OrtlabWarning]
    assert len(told) == (cost > 1)
    assert all("against 200 µs with ORT" in each and "Try a larger batch" in each for each in told)
