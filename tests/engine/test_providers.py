"""A provider is plugged in through the table alone."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ortlab
from ortlab._engine import providers
from ortlab._engine.providers.base import Provider
from ortlab._engine.providers.session import Session
from tests.parity.harness import WIDTH, Twins, rows


@pytest.fixture
def seen():
    return SimpleNamespace(operators=set(), runs=0, masks=0, costs=0)


@pytest.fixture
def plain(seen):
    """Has none of the CPU's tuning, refuses Tanh, and writes Relu in a way of its own."""

    def relu_as_max(rewriter, node, inputs):
        return rewriter.g.op("Max", inputs[0], rewriter.g.lift(0, inputs[0].dtype)) if node.op == "Relu" else None

    class PlainSession(Session):
        def before_run(self):
            seen.runs += 1

    class Plain(Provider):
        name = "plain"
        device_type = "cpu"
        passes = (relu_as_max,)
        refused_operators = {"tanh": "it has no Tanh"}

        def open(self, graph, device, threads, profile_prefix=None):
            seen.operators.update(node.op for node in graph.nodes)
            return PlainSession(graph, device, threads, profile_prefix)

        def draw_mask(self, *args):
            seen.masks += 1
            return super().draw_mask(*args)

        def seconds(self, op, work):
            seen.costs += 1
            return work * 1e-9

    return Plain()


def network(*middle):
    return nn.Sequential(nn.Linear(WIDTH, 32), *middle, nn.Linear(32, 3))


def test_a_model_trains_on_a_new_provider(plain, seen, monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", [plain])
    twins = Twins(network(nn.ReLU(), nn.Dropout(0.25), nn.GELU(), nn.LayerNorm(32)), strict=True, recompute="50%")
    for batch in 4, 5, 9:
        twins.step(rows(batch))
    assert seen.runs and seen.costs and seen.masks == 3
    assert "Max" in seen.operators and not [op for op in seen.operators if op == "Relu" or op.endswith("Grad")]


def test_what_the_only_provider_refuses_stays_in_pytorch(plain, monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", [plain])
    twins = Twins(network(nn.Tanh()))
    twins.step(rows())
    assert [(each.op, each.reason) for each in ortlab.report(twins.wrapped).left_out] == [("tanh", "it has no Tanh")]


@pytest.mark.parametrize(("activation", "is_taken"), [(nn.ReLU, True), (nn.Tanh, False)])
def test_a_fragment_goes_to_the_first_provider_that_accepts_it(plain, seen, monkeypatch, activation, is_taken):
    monkeypatch.setattr(providers, "PROVIDERS", [plain, *providers.PROVIDERS])
    Twins(network(activation()), strict=True).step(rows())
    assert bool(seen.runs) == is_taken


def test_an_estimate_builds_the_new_providers_graphs_and_opens_none(plain, seen, monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", [plain])
    assert "layers" in str(ortlab.estimate(network(nn.ReLU()), torch.randn(4, WIDTH)))
    assert seen.costs and not seen.operators
