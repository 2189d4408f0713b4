"""A rehearsal that fails says whether the model or ortlab is at fault."""

import pytest
import torch
from torch import nn

import ortlab
from ortlab._engine.providers.rehearsal import RehearsalProvider
from ortlab._engine.tape import Tape


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def broken(*args, **kwargs):
    raise KeyError("oops")


@pytest.mark.parametrize(("owner", "name"), [(Tape, "add_operation"), (RehearsalProvider, "run_region")])
def test_our_fault_under_a_peak_is_named_as_ours(owner, name, monkeypatch):
    model, x = network(), torch.randn(2, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    monkeypatch.setattr(owner, name, broken)
    monkeypatch.setenv("ORTLAB_DEBUG", "1")
    with pytest.raises(KeyError, match="oops"):
        ortlab.wrap(model, recompute="peak:1GB")(x)
    monkeypatch.delenv("ORTLAB_DEBUG")
    with pytest.warns(ortlab.OrtlabWarning, match=r"\(KeyError: 'oops'\)\. This is a fault in ortlab"):
        torch.testing.assert_close(ortlab.wrap(model, recompute="peak:1GB")(x), model(x))
    assert not optimizer.state


class ReadsItsValues(nn.Linear):
    def forward(self, x):
        return super().forward(x) * float(x.detach().numpy().max())


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
def test_the_models_error_under_a_peak_is_not(monkeypatch):
    monkeypatch.setenv("ORTLAB_DEBUG", "1")
    with pytest.warns(ortlab.OrtlabWarning, match=r"cannot be predicted \(RuntimeError: .*numpy"):
        ortlab.wrap(ReadsItsValues(4, 1), recompute="peak:1GB")(torch.randn(2, 4))


def test_our_fault_at_another_size_is_not_taken_for_a_model_that_refuses_it(monkeypatch):
    add = Tape.add_operation

    def failing_on_larger_batches(tape, operands, *rest):
        return (broken if any(each.shape == (6, 4) for each in operands) else add)(tape, operands, *rest)

    monkeypatch.setattr(Tape, "add_operation", failing_on_larger_batches)
    monkeypatch.setenv("ORTLAB_DEBUG", "1")
    with pytest.raises(KeyError, match="oops"):
        ortlab.estimate(network(), torch.randn(3, 4))
    monkeypatch.delenv("ORTLAB_DEBUG")
    with pytest.raises(ortlab.OrtlabError, match="a fault in ortlab, not in your model"):
        ortlab.estimate(network(), torch.randn(3, 4))
