"""Each command replaces its own files and no other's, and what is printed fits any console."""

import contextlib
import io
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import ortlab
from ortlab._tools.sharing.publish import publish
from tests.test_released_files import RELEASES

FORMATS = "html", "svg", "png", "txt", "onnx"
NAMES = [f"graph.{each}" for each in FORMATS] + ["page.html", "lesson.html", "plans.py", "plans.json", "compared.json"]


@pytest.fixture(scope="module")
def wrapped():
    model = ortlab.wrap(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 2)), recompute=["Gelu+"])
    model(torch.randn(4, 8)).sum().backward()
    return model


@pytest.fixture(scope="module")
def commands(wrapped):
    return {
        "graph": ortlab.graph(wrapped).save,
        "page": partial(ortlab.save_page, wrapped, comparison=False),
        "lesson": partial(publish, RELEASES[1] / "lesson.ipynb"),
        "plans": ortlab.plans(wrapped).save,
        "compared": ortlab.Comparison.load(RELEASES[1] / "comparison.json").save,
    }


@pytest.fixture(scope="module")
def files(commands, wrapped, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name in NAMES:
        commands[name.partition(".")[0]](folder / name)
    ortlab.export(ortlab.unwrap(wrapped), folder / "exported.onnx", (torch.randn(4, 8),))
    contents = {path.name: path.read_bytes() for path in folder.iterdir()}
    return contents | {
        "notes": b"my notes",
        "edited code": contents["plans.py"] + b"train(model)\n",
        "typed plans": b'[\n  "Gelu+:1:-1" // the largest\n]\n',
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_command_replaces_only_its_own_file(commands, files, tmp_path, name):
    save, path = commands[name.partition(".")[0]], tmp_path / name
    own = [each for each in files if each == name or each[:6] == name[:6] == "plans."]
    for other in files.keys() - own:
        path.write_bytes(files[other])
        with pytest.raises(ortlab.OrtlabError, match=f"{name}: it exists.*--force"):
            save(path)
        assert path.read_bytes() == files[other]
    save(path, force=True)
    save(path)
    assert path.read_bytes()[:60] == files[name][:60]


def test_results_print_on_a_console_with_cp1252(wrapped):
    estimate = ortlab.estimate(ortlab.unwrap(wrapped), (torch.randn(4, 8),), within="100GB")
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with contextlib.redirect_stdout(console):
        print(ortlab.graph(wrapped), ortlab.plans(wrapped), ortlab.report(wrapped), estimate)
    printed = console.buffer.getvalue().decode("cp1252")
    assert "|- 1 GELU" in printed and "?" not in printed


def test_the_runtime_is_told_to_send_no_telemetry():
    script = """
import onnxruntime
onnxruntime.disable_telemetry_events = lambda: print("disabled")
import ortlab._base.ort_internals
"""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "disabled\n"
