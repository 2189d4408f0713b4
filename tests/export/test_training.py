"""Twenty steps of changing sizes, against PyTorch: in this process, and in one that has no PyTorch."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers as hub
from torch import nn

import ortlab
from ortlab._base.ort_internals import HAS_TRAINING, ort
from tests.real import models

from .files import File, assert_state_close

SIZES = [(4, 8), (1, 5), (7, 12), (2, 3), (18, 9)] * 4


def mlp():
    model = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Dropout(0.25), nn.Linear(32, 5))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return model, optimizer, lambda n, _: {"input": torch.randn(n, 12), "target": torch.randint(5, (n,))}


def cnn():
    model = nn.Sequential(
        *(nn.Conv2d(2, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(64, 5)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.01)
    return model, optimizer, lambda n, _: {"input": torch.randn(n, 2, 8, 8), "target": torch.randint(5, (n,))}


def distilbert():
    model = models.distilbert()[0]
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0, "lr": 0.002},
    ]
    optimizer = torch.optim.AdamW(groups, 0.001, eps=1e-5)  # a key's bias has a gradient of nothing but rounding
    return model, optimizer, lambda n, length: models.text(n, length) | {"labels": torch.randint(2, (n,))}


def lora_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hub.LlamaConfig(vocab_size=300, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    adapter = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(hub.LlamaForCausalLM(config), adapter)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-6)
    return model, optimizer, lambda n, length: models.text(n, length + 1)


def loss_of(model, batch):
    return F.cross_entropy(model(batch["input"]), batch["target"]) if "target" in batch else model(**batch).loss


def run_without_pytorch(folder):
    """In an interpreter that sees three packages. The runtime is mainline, if that is installed at all."""
    mainline = Path(sys.prefix, "mainline", "onnxruntime")
    runtime = mainline if HAS_TRAINING and mainline.is_dir() else Path(ort.__file__).parent
    numpy = Path(np.__file__).parent
    (packages := folder / "packages").mkdir()
    for package in runtime, numpy, numpy.with_name("numpy.libs"), Path(safetensors.__file__).parent:
        (packages / package.name).symlink_to(package)
    command = [sys.executable, "-S", Path(__file__).with_name("train_alone.py")]
    environment = os.environ | {"PYTHONPATH": str(packages)}
    printed = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return [float(line) for line in printed.split()]


@pytest.mark.parametrize("job", [mlp, cnn, distilbert, lora_llama])
def test_twenty_steps_of_changing_size_are_pytorchs(job, tmp_path):
    model, optimizer, make_batch = job()
    untrained, example = copy.deepcopy(model.train()), make_batch(3, 6)
    loss = F.cross_entropy if "target" in example else None
    exported = ortlab.export(model, tmp_path / "step.onnx", kwargs=example, loss=loss, optimizer=optimizer)

    onnx.checker.check_model(exported.path, full_check=True)
    assert [each.domain for each in onnx.load(exported.path).opset_import] == [""]
    file, batches, expected = File(exported), [make_batch(*size) for size in SIZES], []
    assert file.inputs.keys() == {*example, *file.state}
    assert file.state.keys() > model.state_dict().keys()
    for batch in batches:
        optimizer.zero_grad()
        with file.same_draws():
            loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
        assert file(**batch)["loss"].item() == pytest.approx(loss.item(), rel=1e-4)
    assert_state_close(file.state, model)
    start = untrained.state_dict()
    moved = {f"next.{key}" for key, each in model.state_dict().items() if not torch.equal(each, start[key])}
    assert moved == {name for name in file.outputs if name.removeprefix("next.") in start}

    arrays = {f"{at} {name}": each.numpy() for at, batch in enumerate(batches) for name, each in batch.items()}
    np.savez(tmp_path / "batches.npz", **arrays)
    assert run_without_pytorch(tmp_path) == pytest.approx(expected, rel=1e-4)
    untrained.load_state_dict(safetensors.torch.load_file(tmp_path / "trained.safetensors"), strict=False)
    assert_state_close(untrained.state_dict(), model)
