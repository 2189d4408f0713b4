"""A provider is plugged in through the table alone."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import ortlab
from ortlab._engine import providers
from ortlab._engine.providers.base import Provider
from ortlab._engine.providers.session import Session
from tests.parity.harness import WIDTH, Twins, rows
from tests.support import set_processor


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


def test_an_estimate_says_that_it_does_not_count_the_buffers_of_an_optional_provider(plain, monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", [plain, providers.default()])
    model, x = network(nn.ReLU()), torch.randn(4, WIDTH)
    assert "The buffers of plain are not counted" in str(ortlab.estimate(model, x))
    assert "The buffers of" not in str(ortlab.estimate(ortlab.wrap(model, provider="cpu"), x))


@pytest.mark.parametrize(
    ("chosen", "activation", "expected", "reason"),
    [
        (None, nn.ReLU, "plain", "it is the quickest that is installed"),
        ("cpu", nn.ReLU, "cpu", "it was asked for"),
        ("plain", nn.ReLU, "plain", "it was asked for"),
        ("plain", nn.Tanh, "cpu", "it has no Tanh"),
    ],
)
def test_the_report_names_the_provider_that_ran(plain, seen, monkeypatch, chosen, activation, expected, reason):
    monkeypatch.setattr(providers, "PROVIDERS", [plain, providers.default()])
    twins = Twins(network(activation()), provider=chosen)
    assert ortlab.report(twins.wrapped).provider is None
    twins.step(rows())
    report = ortlab.report(twins.wrapped)
    assert report.provider == expected and bool(seen.runs) == (expected == "plain")
    assert {(each.provider, each.provider_reason) for each in report._step.regions.values()} == {(expected, reason)}


def test_the_choice_survives_copies_and_changes_with_another_wrap(plain, monkeypatch):
    def provider_of(wrapped):
        wrapped(torch.randn(4, WIDTH))
        return ortlab.report(wrapped).provider

    monkeypatch.setattr(providers, "PROVIDERS", [plain, providers.default()])
    wrapped = ortlab.wrap(network(), provider="cpu")
    for each in wrapped, copy.copy(wrapped), copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)):
        assert provider_of(each) == "cpu"
    assert provider_of(ortlab.wrap(wrapped, provider="plain")) == "plain"

    saved = pickle.dumps(wrapped)
    monkeypatch.setattr(providers, "PROVIDERS", [providers.default()])
    with pytest.warns(ortlab.OrtlabWarning, match="saved with provider='plain', which cannot run here"):
        assert provider_of(pickle.loads(saved)) == "cpu"


def test_openvino_is_refused_on_another_makers_processor(monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", [providers.OpenVinoProvider(), providers.default()])
    set_processor(monkeypatch, cpu_name="AMD EPYC")
    with pytest.raises(ortlab.OrtlabError, match="only on Intel's processors"):
        ortlab.wrap(network(), provider="openvino")
    assert providers.names_for(network().parameters()) == ["cpu"]


def test_a_provider_that_is_unknown_or_missing_is_refused(monkeypatch):
    monkeypatch.setattr(providers, "PROVIDERS", [providers.default()])
    for name in "CPU", "", 0, ["cpu"]:
        with pytest.raises(ValueError, match="provider must be 'cpu' or 'cuda' or 'openvino'"):
            ortlab.wrap(network(), provider=name)
    with pytest.raises(ortlab.OrtlabError, match="not installed; run `ortlab runtime openvino`"):
        ortlab.wrap(network(), provider="openvino")
