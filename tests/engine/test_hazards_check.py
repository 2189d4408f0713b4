"""The check of each new region against PyTorch."""

import copy

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base import errors
from ortlab._base.errors import OrtlabWarning, StrictError
from ortlab._engine.lower.table import RULES
from ortlab._engine.providers.session import Session
from ortlab._engine.run.check import RegionCheck

from .comparing import assert_same, step, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
WRONG_RULES = {
    "result": lambda g, x: x.apply("Tanh") * 1.1,
    "gradient": lambda g, x: x.apply("Tanh").with_gradient((x, lambda dy: dy)),
    "missing gradient": lambda g, x: x.apply("Tanh").detach(),
    "NaN": lambda g, x: x.apply("Tanh") + x.apply("Log") * 0,
    "no such kernel": lambda g, x: x.apply("Nonsense"),
    "error in the run": lambda g, x: g.op("Reshape", x, g.sizes([7]), shape=x.shape),
}


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize("fault", WRONG_RULES)
def test_a_wrong_rule_is_caught_and_reported(safety_net, monkeypatch, capfd, fault):
    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, WRONG_RULES[fault])
    monkeypatch.delenv("ORTLAB_DEBUG")
    monkeypatch.setattr(errors, "_reported_faults", set())
    plain, x = network(), torch.randn(6, 4)
    model = ortlab.wrap(copy.deepcopy(plain))
    with pytest.warns(OrtlabWarning, match=r"left a region in PyTorch|failed while building a graph"):
        actual = step(model, [x]), torch.get_rng_state()
    torch.testing.assert_close(actual, (step(plain, [x]), torch.get_rng_state()))
    torch.testing.assert_close(step(model, [x]), step(plain, [x]))
    assert all(each.grad is None for each in model.parameters())
    assert "tanh" in {entry.op for entry in ortlab.report(model).left_out}
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore:.*left a region")
def test_strict_raises_for_a_wrong_rule_and_changes_no_statistic(safety_net, monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, WRONG_RULES["gradient"])
    model = network()
    with pytest.raises(StrictError, match="disagreed"):
        ortlab.wrap(model, strict=True)(torch.randn(6, 4))
    assert not model[1].running_mean.any()


def test_a_check_that_passes_touches_no_state():
    model, x, seen = ortlab.wrap(network(), strict=True), torch.randn(6, 4), []
    plain = copy.deepcopy(ortlab.unwrap(model))
    model[0].weight.register_hook(seen.append)
    actual = step(model, [x]), torch.get_rng_state()
    torch.testing.assert_close(actual, (step(plain, [x]), torch.get_rng_state()), rtol=1e-4, atol=1e-5)
    assert len(seen) == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_false_alarm_on_a_deep_network_of_relus_and_batch_norms(seed):
    """Rounding puts some activations on the other side of a kink, and a bias before a norm has a gradient of noise."""
    torch.manual_seed(seed)
    layers = [each for _ in range(16) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())]
    model = ortlab.wrap(nn.Sequential(*layers), strict=True)
    model(torch.randn(8, 8, 16, 16)).sum().backward()
    assert ortlab.report(model).operators_share == 1


@pytest.mark.parametrize("scale", [0, 1e-20, 1e15])
def test_no_false_alarm_on_inputs_of_an_odd_scale(scale):
    layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 4, bias=False))
    assert_same(layers, (torch.randn(3, 4) * scale,), atol=1e-6 * scale)


def test_a_wrong_gradient_behind_a_layer_of_zeros_is_found_at_the_next_step(safety_net, monkeypatch):
    def wrong(g, x):
        return x.apply("Sin").with_gradient((x, lambda dy: dy))

    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, wrong)
    down, up, x = torch.randn(8, 8, requires_grad=True), torch.zeros(8, 8, requires_grad=True), torch.randn(4, 8)
    model = wrapped(lambda down, up: (x @ down).sin() @ up)
    model(down, up).sum().backward()
    up.data.normal_()
    with pytest.warns(ortlab.OrtlabWarning, match="disagreed"):
        actual = step(model, (down, up))
    torch.testing.assert_close(actual, step(ortlab.unwrap(model), (down, up)))


def test_checks_come_again_as_sizes_grow_but_not_at_every_step(monkeypatch):
    checked, expected = [], RegionCheck.expected
    monkeypatch.setattr(RegionCheck, "expected", lambda self: checked.append(len(self.inputs[0])) or expected(self))
    model = wrapped(lambda x: x.sin().floor())  # whose gradient is always zero
    for rows in 2, *[3] * 40:
        model(torch.randn(rows, 8, requires_grad=True))
    assert checked == [2, 3, 3, 3, 3]
    checked.clear()
    with torch.no_grad():
        for rows in 4, 5, 20, 31, 32, 100, 300, 4:
            model(torch.randn(rows, 8))
    assert checked == [4, 32, 300]


def test_an_equal_model_is_checked_again_only_if_its_graph_differs(safety_net, monkeypatch):
    checked, expected = [], RegionCheck.expected
    monkeypatch.setattr(RegionCheck, "expected", lambda self: checked.append(self) or expected(self))
    x = torch.randn(3, 11, requires_grad=True)
    for _ in range(2):
        wrapped(lambda x: x.tanh() * 1.75)(x)
    assert len(checked) == 1
    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, WRONG_RULES["gradient"])
    with pytest.warns(OrtlabWarning, match="disagreed"):
        wrapped(lambda x: x.tanh() * 1.75)(x)


def test_an_error_in_a_rule_is_reported_as_ortlabs(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.sin.default, lambda g, x: x.aply("Sin"))
    x = torch.randn(4, 8, requires_grad=True)
    monkeypatch.setenv("ORTLAB_DEBUG", "1")
    with pytest.raises(AttributeError, match="aply"):
        wrapped(lambda x: (x @ x.T).sin())(x)
    monkeypatch.delenv("ORTLAB_DEBUG")
    with pytest.warns(ortlab.OrtlabWarning, match="fault in ortlab"):
        model = assert_same(lambda x: (x @ x.T).sin(), (x,), in_ort=False, atol=1e-5)
    (entry,) = ortlab.report(model).left_out
    assert entry.op == "sin" and "a fault in ortlab" in entry.reason


def test_running_out_of_memory_in_a_first_call_is_not_held_against_the_region(monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError("out of memory")

    model, x = wrapped(lambda x: x @ x.T, strict=True), torch.randn(4, 8, requires_grad=True)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(Session, "run", exhausted)
        model(x)
    torch.testing.assert_close(model(x), x @ x.T)
    assert ortlab.report(model).flops_share == 1
