"""What a comparison says about real steps that are out of the ordinary."""

import math
import shutil

import pytest
import torch
from torch import nn

import ortlab
from ortlab._tools.comparison import experiment

from .models import QUICK, fingerprint, normed, stack

ONE = {"settings": ["off"], "progress": False, **QUICK}


def test_a_loss_that_is_nan_is_no_success():
    result = ortlab.compare(nn.Linear(4, 1), torch.ones(2, 4), loss=lambda y: y.sum() * math.nan, **ONE)
    assert "not all numbers are finite" in result.summary[0] and "NaN or infinity in loss" in result.summary[0]


def test_the_page_of_a_model_with_nothing_to_recompute():
    result = ortlab.compare(nn.Linear(16, 1), torch.ones(2, 16), **ONE)
    assert "<img" in result._repr_html_() and "recompute" not in result.figures


def test_a_checkpoint_that_changes_state_twice_is_explained():
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(2))
    text = repr(ortlab.compare(nn.Sequential(*blocks), torch.randn(5, 4), peers=["checkpoint"], **ONE))
    assert "checkpoint differs from PyTorch at 0.1." in text and "changed twice" in text


class Caching(nn.Sequential):
    def forward(self, x):
        self.cache.append(super().forward(x))
        return torch.cat(self.cache).sin() * x


def test_a_checkpoint_that_fails_on_a_cache_is_explained():
    model = nn.Sequential(Caching(nn.Linear(4, 4)), Caching(nn.Linear(4, 4)))

    def step(model):
        for block in model:
            block.cache = []
        model(torch.ones(3, 4)).sum().backward()

    result = ortlab.compare(model, step=step, peers=["checkpoint"], **ONE | {"settings": []})
    assert "use_cache=False" in result.rows[1]["error"]


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_torch_compile_as_a_peer():
    model, x = normed()
    before, compiled = fingerprint(model.eval()), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    _, ours, theirs = ortlab.compare(model, x, peers=["compile"], **ONE).rows
    assert [(row["error"], row["agreement"]) for row in (ours, theirs)] == [(None, "matches")] * 2
    assert ours["ort_share"] == 1
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > compiled + 1  # the other one is ortlab's
    assert fingerprint(model) == before


def in_half(dtype):
    model, (x, y) = stack(dropout=0.1)
    return model.to(dtype), {"args": (x.to(dtype), y)}


def under_autocast(dtype):
    model, (x, y) = stack()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model):
        with torch.autocast("cpu", dtype):
            loss = model(x, y)
        loss.backward()
        optimizer.step()

    step(model)
    return model, {"step": step}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("job", [in_half, under_autocast])
def test_half_precision_is_judged_from_a_float64_run(job, dtype):
    model, call = job(dtype)
    before, dtypes = fingerprint(model), [each.dtype for each in model.parameters()]
    result = ortlab.compare(model, **call, **ONE)
    assert f"Yes, as close to float64 as PyTorch's {str(dtype).removeprefix('torch.')}" in result.summary[0]
    assert result.rows[1]["ort_share"] > 0.9 and result.rows[1]["modules"]
    assert 0 < result.rows[1]["gradient_error"] < 20 * torch.finfo(dtype).eps
    assert (fingerprint(model), [each.dtype for each in model.parameters()]) == (before, dtypes)


def test_half_precision_that_is_worse_than_pytorchs_differs(monkeypatch):
    numbers = experiment.numbers_of
    calls = []

    def coarser(bench, engaged):
        found = numbers(bench, engaged)
        found["gradients"]["head.weight.grad"] *= 1.04 if calls else 1
        calls.append(1)
        return found

    monkeypatch.setattr(experiment, "numbers_of", coarser)
    model, call = in_half(torch.bfloat16)
    answer = ortlab.compare(model, **call, **ONE).summary[0]
    assert answer.startswith("Same as PyTorch? No.") and "head.weight.grad" in answer and "float64" in answer
