"""The comparison from end to end, on real wrappers."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from tests.support import count_ort_runs

from .models import QUICK, normed, stack


@pytest.fixture(scope="module")
def full():
    model, args = stack(width=64, batch=16, length=64, depth=4, dropout=0.1)
    with count_ort_runs() as runs:
        result = ortlab.compare(
            model, args, settings=["off", "layers"], peers=["checkpoint"], sweep={"batch": [2, 6]}, train=4, rounds=2
        )
    assert runs
    return result


def test_every_contender_is_timed_weighed_and_checked(full):
    assert [row["name"] for row in full.rows] == ["PyTorch", "ortlab", "ortlab recompute=layers", "checkpoint"]
    for row in full.rows:
        assert row["error"] is None
        assert {sample["round"] for sample in row["samples"]} == {0, 1}
        assert min(row["forward_seconds"], row["backward_seconds"], row["first_call_seconds"]) > 0
        assert row["peak_bytes"] > row["weight_bytes"] + row["kept_bytes"] / 2
    assert [row["agreement"] for row in full.rows] == [None, "matches", "matches", "matches"]
    assert full.rows[1]["ort_share"] > 0.95


def test_memory_sees_what_ort_keeps_and_what_recompute_frees(full):
    plain, off, layers, checkpoint = (row["kept_bytes"] for row in full.rows)
    hidden = 4 * 16 * 64 * 256 * 4  # the wide activation of four blocks
    assert min(plain, off) > hidden > max(layers, checkpoint)


def test_time_is_explained_by_folded_module_and_operator(full):
    modules = {row["module"]: row for row in full.rows[1]["modules"]}
    assert "addmm" in modules["blocks.*.mlp.2"]["pytorch"]
    assert {"Gemm", "MatMul", "FusedMatMul"} & modules["blocks.*.mlp.2"]["ortlab"].keys()


def test_training_curves_fall_together(full):
    plain = full.rows[0]["losses"]
    assert len(plain) == 4 and plain[-1] < plain[0]
    for row in full.rows[1:]:
        assert row["losses"] == pytest.approx(plain, rel=1e-4)


def test_sweep_measures_each_size(full):
    for row in full.rows[:2]:
        small, large = row["sweep"]
        assert (small["size"], large["size"]) == (2, 6)
        assert small["samples"] and large["activations"] > 2 * small["activations"]


def test_a_saved_result_loads_and_plots_without_torch(full, tmp_path):
    path = tmp_path / "result.json"
    full.save(path)
    saved = json.loads(path.read_text())
    assert saved["version"] == 1 and saved["environment"]["torch"] == torch.__version__
    assert ortlab.Comparison.load(path).rows == full.rows
    script = "import sys, ortlab; print(*ortlab.Comparison.load(sys.argv[1]).figures, 'torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert shown.stdout.split() == ["time", "memory", "timeline", "recompute", "modules", "sweep", "training", "False"]


def test_a_wrapped_model_lends_its_last_call_and_is_left_alone():
    model, args = stack()
    wrapped = ortlab.wrap(model, recompute="cheap")
    wrapped(*args)
    before = str(ortlab.report(wrapped)), ortlab.transitions(wrapped), str(ortlab.plans(wrapped))
    result = ortlab.compare(wrapped, **QUICK)
    names = ["PyTorch", "ortlab recompute=cheap", "ortlab recompute=cheap fast", "ortlab", "ortlab recompute=layers"]
    assert [(row["name"], row["error"]) for row in result.rows] == [(name, None) for name in names]
    assert (str(ortlab.report(wrapped)), ortlab.transitions(wrapped), str(ortlab.plans(wrapped))) == before


def test_a_contender_that_fails_shows_its_error_and_the_rest_go_on():
    model, x = normed()
    result = ortlab.compare(model, x, settings=["1%", "off"], peers="checkpoint", **QUICK)
    _, bad, good, checkpoint = result.rows
    assert "smallest" in bad["error"] and bad["step_seconds"] is None and bad.keys() == good.keys()
    assert "no repeated blocks" in checkpoint["error"]
    assert good["agreement"] == "matches" and good["buffer_error"] < 1e-5
    assert "no repeated blocks" in str(result) and "no repeated blocks" in result._repr_html_()


def test_torch_compile_is_a_peer_whose_dropout_is_not_held_against_it(monkeypatch):
    def compile_with_other_masks(model, **_):  # the real one needs a C++ compiler and half a minute
        torch.distributions.Distribution.set_default_validate_args(False)  # as the real one does
        return lambda x: (torch.rand(1), model(x))[1]

    monkeypatch.setattr(torch, "compile", compile_with_other_masks)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # PyTorch's test data turns it off
    row = ortlab.compare(*normed(), settings=[], peers=["compile"], **QUICK).rows[1]
    assert (row["name"], row["agreement"]) == ("torch.compile", "not comparable")
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_wrong_numbers_are_found_and_placed():
    model, x = normed()

    def step(contender):
        extra = 0 if contender is model else contender[3].bias[2]
        (contender(x).square().mean() + extra - (0 if contender is model else extra.detach())).backward()

    result = ortlab.compare(model, step=step, settings=["off"], **QUICK)
    assert (result.rows[1]["agreement"], result.rows[1]["gradient_error_at"]) == ("differs", "3.bias.grad[2]")
    assert result.summary[0].startswith("Same as PyTorch? No.")


def test_a_step_that_ignores_its_contender_is_not_reported_as_ortlab():
    model, x = normed()
    result = ortlab.compare(model, step=lambda _: model(x).sum().backward(), settings=["off"], **QUICK)
    assert "never called" in result.rows[1]["error"]


def test_without_gradients_only_forward_is_compared():
    with torch.no_grad():
        result = ortlab.compare(*stack(), settings=["off"], rounds=1)
    assert [row["backward_seconds"] for row in result.rows] == [0, 0]
    assert result.rows[1]["agreement"] == "matches" and result.rows[1]["gradient_error"] is None


class Returning(nn.Linear):
    def __init__(self, pack):
        super().__init__(3, 3)
        self.pack = pack

    def forward(self, x):
        return self.pack(super().forward(x))


@pytest.mark.parametrize(
    ("pack", "loss", "label"),
    [
        (torch.sum, None, "the scalar output"),
        (lambda y: SimpleNamespace(loss=y.sum(), logits=y), None, "the output's loss"),
        (lambda y: {"loss": y.sum()}, None, "the output's loss"),
        (lambda y: y, lambda y: F.mse_loss(y, y.detach() + 1), "the given loss function"),
        (lambda y: (y.softmax(-1), y.argmax(-1)), None, "a synthetic gradient"),
    ],
)
def test_the_source_of_the_gradient_is_named(pack, loss, label):
    model, gradients = Returning(pack), []
    model.weight.register_hook(gradients.append)
    assert label in str(ortlab.compare(model, torch.randn(2, 3), loss=loss, settings=[], **QUICK))
    assert gradients[0].abs().max() > 1e-3


def test_a_size_that_fails_in_a_sweep_is_reported():
    result = ortlab.compare(*normed(), settings=[], sweep={"batch": [1, 3]}, **QUICK)
    assert [point["error"] is None for point in result.rows[0]["sweep"]] == [False, True]
    assert "At batch 1, PyTorch failed" in str(result) and "sweep" in result.figures


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "net"}, TypeError, "needs a torch.nn.Module"),
        ({"model": nn.LazyLinear(2)}, ortlab.OrtlabError, "lazy layers"),
        ({"model": ortlab.wrap(nn.Linear(2, 2)), "args": ()}, ortlab.OrtlabError, "not been called"),
        ({"args": ()}, TypeError, "give its inputs"),
        ({"args": {"input": 1}}, TypeError, "kwargs=batch"),
        ({"args": torch.ones(2, 5)}, RuntimeError, "cannot be multiplied"),
        ({"loss": 3}, TypeError, "loss must be a function"),
        ({"loss": lambda y: y}, ValueError, r"one element, not shape \[2, 2\]"),
        ({"step": print}, ValueError, "leave out args"),
        ({"settings": [{"quick": True}]}, ValueError, "unknown setting 'quick'"),
        ({"peers": ["jax"]}, ValueError, "unknown peer 'jax'"),
        ({"sweep": [1, 2]}, ValueError, "sweep must look like"),
        ({"sweep": {"batch": [0]}}, ValueError, "at least 1"),
        ({"args": torch.ones(2), "sweep": {"length": [4]}}, ValueError, "no input tensor has a dimension 1"),
        ({"rounds": 0}, ValueError, "rounds must be"),
        ({"train": 3}, ValueError, "needs a scalar loss"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ortlab.compare(**{"model": nn.Linear(2, 2), "args": torch.ones(2, 2), **options})
