"""Providers side by side: in the report, the graph, a comparison and the panel."""

import pytest
import torch
from torch import nn

import ortlab
from ortlab._capture.state import state_of
from ortlab._engine import providers
from tests.engine.test_providers import plain, seen  # noqa: F401
from tests.graph.scripted import Outline

from .models import QUICK


@pytest.fixture
def wrapped(plain, monkeypatch):  # noqa: F811
    """Its last block has a Tanh, which the provider "plain" refuses."""
    monkeypatch.setattr(providers, "PROVIDERS", [plain, providers.default()])
    model = ortlab.wrap(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), act()) for act in (nn.ReLU, nn.ReLU, nn.Tanh))))
    model(torch.randn(4, 8, requires_grad=True)).sum().backward()
    return model


def test_the_report_and_the_graph_say_where_each_part_ran_and_why(wrapped):
    (row,) = (line for line in str(ortlab.report(wrapped)).splitlines() if "it has no Tanh" in line)
    assert row.split()[0] == "cpu"
    graph = ortlab.graph(wrapped, depth=1)
    heading, *rows = str(graph).splitlines()
    assert "mostly on plain" in heading and ["on cpu" in row for row in rows] == [False, False, True]
    tanh = next(node for node in graph.nodes if node.op == "Tanh")
    assert "cpu, because it has no Tanh" in Outline(graph.step).details(tanh)


def test_compare_measures_each_provider(wrapped):
    result = ortlab.compare(wrapped, settings=[{"provider": "plain"}, {"provider": "cpu"}], **QUICK)
    assert [(row["provider"], row["agreement"]) for row in result.rows[1:]] == [
        ("plain", "matches"),
        ("cpu", "matches"),
    ]


def test_the_table_names_a_provider_that_was_not_asked_for(wrapped):
    result = ortlab.compare(wrapped, settings=[{}, {"provider": "cpu"}], **QUICK)
    assert ["  plain  " in line for line in str(result).splitlines() if line.startswith("ortlab")] == [True, False]


def test_the_panel_tries_another_provider_and_leaves_the_models_own(wrapped, seen):  # noqa: F811
    panel = ortlab.panel(wrapped)
    assert panel.facts["providers"] == ["plain", "cpu"]
    seen.runs = 0
    panel._answers["mode"](panel.facts["mode"] | {"provider": "cpu"})
    assert not seen.runs and [point.label for point in panel._points[1:]] == ["ORT · train", "ORT on cpu · train"]
    assert panel.facts["code"] == "model = ortlab.wrap(model, provider='cpu')"
    panel._answers["choose"]("layers")
    options = state_of(wrapped).engine.options
    assert (options.provider, options.recompute, panel.facts["error"]) == (None, "layers", "")
    panel.close()
