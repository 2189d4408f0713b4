"""What the releases wrote still opens and means the same, and their signatures hold."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch

import ortlab
from ortlab.__main__ import main
from ortlab._capture.state import is_wrapped
from tests.support import count_ort_runs

RELEASES = [Path(__file__).parent / name for name in ("released_0_1_0", "released_731846a")]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def saved(folder):
    return torch.load(folder / "wrapped.pt", weights_only=False)


def test_the_signatures(folder):
    for name, released in json.loads((folder / "signatures.json").read_text()).items():
        parameters = inspect.signature(getattr(ortlab, name)).parameters.values()
        now = [[each.name, each.kind.name, repr(each.default)] for each in parameters]
        assert [each for each in now if each in released] == released, name
        assert all(kind == "KEYWORD_ONLY" and "_empty" not in default for _, kind, default in now[len(released) :]), (
            name
        )


def test_a_pickled_wrapper(saved):
    assert is_wrapped(saved["model"])
    with count_ort_runs() as runs:
        torch.testing.assert_close(saved["model"](saved["input"]), saved["output"])
    assert runs


def test_a_plan_file(saved, folder, tmp_path):
    def stash_under(spec):
        ortlab.set_recompute(saved["model"], spec)
        saved["model"](saved["input"]).sum().backward()
        return ortlab.plans(saved["model"]).summary.stash_bytes

    assert stash_under("off") > stash_under(folder / "plan.json") == stash_under(["Gelu+"])
    copy = shutil.copyfile(folder / "plan.json", tmp_path / "plan.json")
    assert ortlab.plans(saved["model"]).save(copy).read_text() == (folder / "plan.json").read_text()


def test_a_comparison(folder, tmp_path):
    comparison = ortlab.Comparison.load(folder / "comparison.json")
    released = json.loads((folder / "comparison-rows.json").read_text())
    rows = json.loads(json.dumps(comparison.rows))
    assert [{key: row[key] for key in old} for row, old in zip(rows, released, strict=True)] == released
    assert "PyTorch" in repr(comparison) and "<table" in comparison._repr_html_()
    comparison.save(copy := shutil.copyfile(folder / "comparison.json", tmp_path / "comparison.json"))
    assert repr(ortlab.Comparison.load(copy)) == repr(comparison)


@pytest.mark.parametrize("name", ["lesson.html", "lesson.ipynb"])
def test_a_notebook_publishes_with_its_graph_and_panel(tmp_path, name):
    assert main(["publish", str(RELEASES[1] / "lesson.ipynb"), "-o", str(tmp_path / name)]) == 0
    assert (tmp_path / name).read_text(encoding="utf-8").count("ortlab-output tex2jax_ignore") == 2
