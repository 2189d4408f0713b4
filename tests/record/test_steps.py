"""A wrapper's step is every call that shares a backward pass."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ortlab
from ortlab._tools.inspection import describe
from tests.parity.harness import Sandwich, Twins, rows
from tests.support import count_ort_runs

from .models import mlp, saved_bytes, slope_of


def test_a_contrastive_step_of_two_calls():
    twins, queries, documents = Twins(mlp(6, 16, 8)), rows(4), rows(32)

    def loss_of(model):
        return nn.functional.cross_entropy(model(queries) @ model(documents).T, torch.arange(4))

    for _ in range(2):
        twins.agree(lambda model: loss_of(model).backward())
    step = describe(twins.wrapped)
    assert step.calls == 2 and "2 calls" in repr(ortlab.report(twins.wrapped))
    assert {node.shapes[0].shape for node in step.nodes if node.op == "Tanh"} == {(4, 16), (32, 16)}
    held, _ = saved_bytes(lambda: (twins.wrapped(queries), twins.wrapped(documents)), twins.model)
    assert step.stashed_bytes == ortlab.plans(twins.wrapped).summary.stash_bytes == held


def test_which_calls_belong_to_it():
    model = ortlab.wrap(mlp(6, 8, 2))
    model(rows())
    first, second = model(rows()), model(rows())
    assert describe(model).calls == 2  # the result of the call before them was dropped
    with torch.no_grad():
        model(rows())
    assert (describe(model).calls, describe(model).grad_enabled) == (1, False)
    second.sum().backward()
    assert (describe(model).calls, describe(model).grad_enabled) == (1, True)
    (first.sum() + model(rows()).sum() + model(rows()).sum()).backward()
    assert describe(model).calls == 3
    for _ in range(3):  # accumulated gradients are steps of their own
        model(rows()).sum().backward()
    assert describe(model).calls == 1


@pytest.mark.parametrize("sizes", [[(256,) * 3] * 3, [(256, 128, 64), (200, 256, 100), (256, 256, 90), (90, 250, 99)]])
def test_a_budget_holds_for_the_sum(sizes):
    budget, twins = 700_000, Twins(mlp(6, *[128] * 5, 2, activation=nn.GELU), recompute="700000B")
    for number, counts in enumerate(sizes):
        batches, held = list(map(rows, counts)), []

        def step(model, batches=batches, held=held):
            size, outputs = saved_bytes(lambda: [model(each) for each in batches], model)
            held.append(size)
            sum(each.square().mean() for each in outputs).backward()

        twins.agree(step)
        assert held[0] > 2 * budget and (number == 0 or held[1] <= budget)
    assert describe(twins.wrapped).stashed_bytes == held[1] > budget / 5  # not merely the smallest stash


def test_a_budget_is_judged_on_the_whole_step():
    model = ortlab.wrap(mlp(64, 64, 2))
    sum(model(torch.randn(100, 64)).sum() for _ in range(3)).backward()
    with pytest.raises(ValueError, match=r"smallest stash is 76\.8 kB"):
        ortlab.set_recompute(model, "30000B")


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
@pytest.mark.parametrize(
    ("filling", "dtype"),
    [
        (lambda self, h: h.sort().values.exp().cumprod(1), torch.float32),
        (lambda self, h: self.gru(h.tanh())[0], torch.float32),
        (lambda self, h: h[h[:, 0] < 99].sin(), torch.float32),
        (lambda self, h: self.norm(h).relu().softmax(1), torch.float64),
    ],
)
def test_what_pytorch_saves_is_part_of_the_total(filling, dtype):
    model = ortlab.wrap(Sandwich(filling, gru=nn.GRU(6, 6), norm=nn.BatchNorm1d(6)).to(dtype))
    x = rows(50).to(dtype)
    held, _ = saved_bytes(lambda: model(x), model)
    for _ in range(2):
        model(x).sum().backward()
        step = describe(model)
        assert step.stashed_bytes == held
        assert any(node.stashed_bytes and node.runs_in == "torch" for node in step.nodes)
        assert all(node.shapes for node in step.nodes if node.phase == "forward")


def penalty_step(model, x):
    (model(x).square().mean() + slope_of(model, x).square().mean()).backward()


def test_a_second_derivative_is_counted_and_then_runs_as_plain_pytorch():
    twins, x = Twins(mlp(6, 64, 64, 1)), rows(64)
    shares = []
    for _ in range(4):
        twins.agree(lambda model: penalty_step(model, x))
        report, step = ortlab.report(twins.wrapped), describe(twins.wrapped)
        assert step.calls == 2 and any("create_graph" in entry.reason for entry in report.left_out)
        assert {(1, "ort"), (1, "torch"), (2, "torch")} <= {(node.derivative, node.runs_in) for node in step.nodes}
        shares.append(report.flops_share)
    with FlopCounterMode(display=False) as counter:
        inner = x.clone().requires_grad_() + 0  # the counter cannot take a gradient at a leaf
        torch.autograd.grad(twins.plain(inner).sum(), inner, create_graph=True)[0].square().mean().backward()
    in_pytorch = sum(node.flops for node in step.nodes if node.runs_in == "torch")
    assert in_pytorch == counter.get_total_flops() + 2 * 64 * 64  # ours also counts what each tanh writes
    assert max(shares) < 0.5 and shares[1] == shares[3]


def test_a_line_that_no_longer_needs_second_derivatives_returns_to_ort():
    model, x, in_ort = ortlab.wrap(mlp(6, 8, 1)), rows().requires_grad_(), []
    for number in range(8):
        with count_ort_runs() as runs, ortlab.record():
            torch.autograd.grad(model(x).sum(), x, create_graph=number < 2)
        in_ort.append(bool(runs))
    assert in_ort[:3] == [True, False, False] and in_ort[-1]


def test_a_method_that_takes_second_derivatives():
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(6, 8, 1)

        def residual(self, x):
            return slope_of(self.net, x).square().mean()

    twins, x = Twins(Field()), rows()
    for number in range(4):
        twins.agree(lambda model: model.residual(x).backward(), in_ort=number == 0)
        assert any("create_graph" in entry.reason for entry in ortlab.report(twins.wrapped).left_out)


def test_strict_sees_backward():
    model = ortlab.wrap(mlp(6, 8, 1), strict=True)
    with pytest.raises(ortlab.StrictError, match="create_graph=True"):
        slope_of(model, rows())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("around", [False, True])
def test_the_second_run_of_a_checkpoint_is_drawn(reentrant, around):
    def inner(self, h):
        return self.middle(h.cumprod(1)).tanh()

    filling = inner if around else lambda self, h: checkpoint(inner, self, h, use_reentrant=reentrant)
    twins, x = Twins(Sandwich(filling, middle=nn.Linear(6, 6))), rows().requires_grad_()
    for _ in range(2):
        twins.agree(lambda m: (checkpoint(m, x, use_reentrant=reentrant) if around else m(x)).sum().backward())
    step = describe(twins.wrapped)
    by_id, again = {node.id: node for node in step.nodes}, [node for node in step.nodes if node.recomputed]
    assert step.calls == 1 and {("cumprod", "torch"), ("Tanh", "ort")} <= {(node.op, node.runs_in) for node in again}
    assert all(by_id[node.counterpart].phase == "forward" for node in again)
    assert any(node.derivative == 1 and node.module == "middle" for node in step.nodes)
    if not (around and reentrant):  # there, the second run's stash is what plans can change
        assert step.stashed_bytes == (1 if around else 3) * x.nbytes  # the inputs of bottom, the checkpoint and top
    assert any("checkpoint runs it again" in entry.reason for entry in ortlab.report(twins.wrapped).left_out)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_the_body_of_a_method(reentrant):
    class Learner(Sandwich):
        def training_step(self, x):
            return self.top(checkpoint(self.middle, self.bottom(x), use_reentrant=reentrant)).square().sum()

    twins, x = Twins(Learner(middle=mlp(6, 8, 8, 6, activation=nn.GELU).append(nn.Dropout()))), rows()
    for _ in range(2):
        twins.agree(lambda model: model.training_step(x).backward())
    again = [node for node in describe(twins.wrapped).nodes if node.recomputed]
    assert again and {(node.runs_in, node.module[:6]) for node in again} == {("ort", "middle")}


@pytest.mark.parametrize(
    ("filling", "operator"),
    [(lambda self, h: h.tanh() @ h, "mm"), (lambda self, h: self.table(h.tanh().argmax(1) + 9), "embedding")],
)
def test_a_call_that_raises_is_drawn_up_to_its_line(filling, operator):
    model = ortlab.wrap(Sandwich(filling, table=nn.Embedding(3, 6)))
    with pytest.raises((RuntimeError, IndexError)) as caught:
        model(rows())
    step = describe(model)
    forward = [node for node in step.nodes if node.phase == "forward"]
    assert forward[0].module == "bottom" and "top" not in {node.module for node in forward}
    assert (forward[-1].op, forward[-1].reason) == (operator, f"it raised {caught.type.__name__}")
    assert forward[-1].source.endswith(f":{filling.__code__.co_firstlineno}")
    assert step.error.startswith(caught.type.__name__) and "The step raised" in repr(ortlab.report(model))
    assert operator in str(ortlab.graph(model, depth=9))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_names_the_users_operator_and_line():
    model = ortlab.wrap(Sandwich(lambda self, h: (h * 0).sqrt()))
    model(rows())
    with (
        pytest.warns(UserWarning, match=r"\(h \* 0\).sqrt\(\)"),
        pytest.raises(RuntimeError, match="'MulBackward0' returned nan"),
        torch.autograd.detect_anomaly(),
    ):
        model(rows()).sum().backward()
    assert "anomaly detection is on" in repr(ortlab.report(model))


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_around_backward_alone():
    model = ortlab.wrap(Sandwich(lambda self, h: (h * 0).sqrt()))
    loss = checkpoint(model, rows(), use_reentrant=False).sum()
    with pytest.raises(RuntimeError, match="'MulBackward0' returned nan"), torch.autograd.detect_anomaly():
        loss.backward()
