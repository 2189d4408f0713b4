"""Export replaces only what export wrote, and steps of earlier formats still run."""

import resource
import shutil
import signal
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from torch import nn

import ortlab
from ortlab._base.ort_internals import ort
from ortlab._tools.export import files

from .files import assert_state_close

FORMAT_1 = Path(__file__).with_name("format_1")  # nn.Linear(3, 2) with AdamW at a rate of 0.01, by release 731846a


class Uncallable(nn.Linear):
    def forward(self, x):
        pytest.fail("the work began before the refusal")


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def export(path, model=None, **options):
    return ortlab.export(model or nn.Linear(100, 300), path, torch.randn(3, 100), **options)


def rewritten_by_another_tool(path):
    model = onnx.load(FORMAT_1 / "step.onnx")
    model.producer_name = "onnx.quantize"
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("model.onnx", lambda path: path.write_text("ortlab"), {}),
        ("model.onnx", rewritten_by_another_tool, {}),
        (
            "model.safetensors",
            lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path),
            {"loss": torch.sum},
        ),
        ("model.onnx.data", lambda path: path.write_text("weights"), {}),
    ],
)
def test_a_file_that_export_did_not_write_needs_force(name, write, options, path, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES_INSIDE", 100_000)
    write(path.with_name(name))
    before = contents(path.parent)
    with pytest.raises(ortlab.OrtlabError, match=rf"{name}: it exists.*--force.*force=True"):
        export(path, Uncallable(100, 300), **options)
    assert contents(path.parent) == before
    export(path, force=True, **options)
    assert contents(path.parent)[name] != before[name]


def test_an_export_removes_the_companions_of_an_earlier_one_and_no_others(tmp_path, monkeypatch):
    path = shutil.copytree(FORMAT_1, tmp_path / "old") / "step.onnx"
    monkeypatch.setattr(files, "MOST_BYTES_INSIDE", 100_000)
    export(path)
    assert contents(path.parent).keys() == {"step.onnx", "step.onnx.data"}
    export(path, loss=torch.sum)
    assert contents(path.parent).keys() == {"step.onnx", "step.safetensors"}
    for name in "step.safetensors", "step.onnx.data":
        path.with_name(name).write_text("the user's")
    export(path, nn.Linear(100, 2), force=True)
    assert list(contents(path.parent).values()).count(b"the user's") == 2


def test_a_write_that_finds_no_room_is_one_line_and_leaves_the_old_files(tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "old") / "step.onnx"
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(ortlab.OrtlabError, match=r"^cannot write \S+step.onnx: File too large$"):
            export(path, nn.Linear(100, 30_000), loss=torch.sum)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents(path.parent) == contents(FORMAT_1)


@pytest.mark.parametrize("is_new", [False, True])
def test_the_loop_of_the_first_format_trains_its_steps_and_new_ones(is_new, tmp_path):
    model, folder = nn.Linear(3, 2), FORMAT_1
    model.load_state_dict(safetensors.torch.load_file(folder / "step.safetensors"), strict=False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    batches = [{"input": torch.randn(size, 3), "target": torch.randint(2, (size,))} for size in (4, 9, 1)]
    if is_new:
        folder = tmp_path
        ortlab.export(model, folder / "step.onnx", kwargs=batches[0], loss=F.cross_entropy, optimizer=optimizer)
    session, state = ort.InferenceSession(folder / "step.onnx"), load_file(folder / "step.safetensors")
    keys = [output.name.removeprefix("next.") for output in session.get_outputs()[1:]]
    for batch in batches:
        _, *changed = session.run(None, state | {name: each.numpy() for name, each in batch.items()})
        state.update(zip(keys, changed, strict=True))
        optimizer.zero_grad()
        F.cross_entropy(model(batch["input"]), batch["target"]).backward()
        optimizer.step()
    assert_state_close(state, model, atol=1e-6)
