"""What release 0.1.0 wrote still opens and means the same, and its signatures hold."""

import inspect
import json
from pathlib import Path

import pytest
import torch

import ortlab
from ortlab._capture.state import is_wrapped
from tests.support import count_ort_runs

FOLDER = Path(__file__).parent / "released_0_1_0"
SIGNATURES = json.loads((FOLDER / "signatures.json").read_text())


@pytest.fixture
def saved():
    return torch.load(FOLDER / "wrapped.pt", weights_only=False)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature(name):
    parameters = inspect.signature(getattr(ortlab, name)).parameters.values()
    now, released = [[each.name, each.kind.name, repr(each.default)] for each in parameters], SIGNATURES[name]
    assert [each for each in now if each in released] == released
    assert all(kind == "KEYWORD_ONLY" and "_empty" not in default for _, kind, default in now[len(released) :])


def test_a_pickled_wrapper(saved):
    assert is_wrapped(saved["model"])
    with count_ort_runs() as runs:
        torch.testing.assert_close(saved["model"](saved["input"]), saved["output"])
    assert runs


def test_a_plan_file(saved):
    def stash_under(spec):
        ortlab.set_recompute(saved["model"], spec)
        saved["model"](saved["input"]).sum().backward()
        return ortlab.plans(saved["model"]).summary.stash_bytes

    assert stash_under("off") > stash_under(FOLDER / "plan.json") == stash_under(["Gelu+"])


def test_a_comparison():
    comparison = ortlab.Comparison.load(FOLDER / "comparison.json")
    released = json.loads((FOLDER / "comparison-rows.json").read_text())
    rows = json.loads(json.dumps(comparison.rows))
    assert [{key: row[key] for key in old} for row, old in zip(rows, released, strict=True)] == released
    assert "PyTorch" in repr(comparison) and "<table" in comparison._repr_html_()
