"""The parts that turn readings into figures."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import ortlab
from ortlab._tools.comparison.findings import Memory, Moment, Sample, Speedup
from ortlab._tools.comparison.measure import memory as memory_module
from ortlab._tools.comparison.measure.agreement import largest_difference
from ortlab._tools.comparison.measure.bench import Bench, Task, copy_inputs, resize
from ortlab._tools.comparison.measure.memory import gradient_bytes
from ortlab._tools.comparison.measure.profiles import by_module, profile
from ortlab._tools.snapshot import Snapshot

from .models import QUICK, stack


def profiled(model, step, contender=None):
    bench = Bench(model, Task(((), {}), step=step), Snapshot(model))
    return profile(bench, lambda: nullcontext(contender or model), times_ort=True)


def turns(*seconds):
    return [Sample(index, each, 0, 0) for index, each in enumerate(seconds)]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ([0.5] * 6, "2.00× faster"),
        ([1.25] * 6, "1.25× slower"),
        ([0.5] * 5, "too few rounds to tell"),
        ([0.9] * 5 + [1.1], "no measurable difference"),
        ([0.8] * 8 + [3.0], "1.25× faster"),  # nine rounds can outvote one stall
        ([0.8] * 7 + [3.0] * 2, "no measurable difference"),
        ([0.99] * 15, "no measurable difference"),
    ],
)
def test_a_speedup_is_claimed_only_when_the_rounds_agree(seconds, words):
    assert str(Speedup(turns(*[1] * len(seconds)), turns(*seconds))) == words


def test_drift_in_the_machine_cancels():
    assert str(Speedup(turns(1, 2, 4, 8, 16, 32), turns(0.8, 1.6, 3.2, 6.4, 12.8, 25.6))) == "1.25× faster"


def test_the_largest_error_is_placed():
    expected = {"a": torch.full((2, 3), 100.0), "b": torch.ones(2, 3)}
    found = {"a": expected["a"] + 1, "b": torch.tensor([[1, 1, 1], [1, 1, 1.5]])}
    difference = largest_difference(expected, found)
    assert (difference.where, difference.absolute, difference.relative) == ("b[1, 2]", 0.5, 0.5)


@pytest.mark.parametrize(
    ("expected", "found", "relative"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0], 0),
        ([1.0, 2.0], [math.nan, 2.0], math.inf),
        ([math.inf, 2.0], [math.inf, 3.0], 0.5),
        ([0.0], [1e-9], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([10**6], [10**6 + 1], 1),
        ([True], [False], 1),
        ([], [], 0),
    ],
)
def test_odd_values_are_compared_strictly(expected, found, relative):
    assert largest_difference({"t": torch.tensor(expected)}, {"t": torch.tensor(found)}).relative == relative


def test_a_missing_gradient_is_an_error():
    assert largest_difference({"w.grad": torch.ones(1)}, {}).where == "w.grad (missing)"


def test_a_gradient_counts_from_its_allocation():
    used = np.array([0, 50, 40, 140, 145, 105, 100.0])
    assert gradient_bytes(used, [(6, 100)], forward_end=1).tolist() == [0, 0, 0, 100, 100, 100, 100]


def test_the_activation_figure_is_the_growth_of_the_peak():
    timeline = Moment(0, 10, 0), Moment(1, 60, 0), Moment(2, 50, 45), Moment(3, 0, 100)
    memory = Memory(weights=100, kept=10, timeline=timeline, forward_seconds=0)
    assert (memory.peak, memory.most_activations, memory.activations) == (200, 60, 50)


def test_kept_memory_is_what_autograd_saved():
    model, args = stack(width=64, batch=32, length=64)
    row = ortlab.compare(model, args, settings=[], rounds=1).rows[0]
    saved = profiled(model, lambda model: model(*args)).stashed_bytes - args[0].nbytes
    assert row["kept_bytes"] == pytest.approx(saved, rel=0.03)
    assert row["weight_bytes"] == row["gradient_bytes"] == sum(each.nbytes for each in model.parameters())


def test_without_glibc_the_result_says_what_it_could_measure(monkeypatch):
    monkeypatch.setattr(memory_module, "_malloc_gauge", lambda: None)
    result = ortlab.compare(*stack(), settings=[], rounds=1)
    assert "only a lower bound" in str(result)
    assert result.rows[0]["peak_bytes"] >= result.rows[0]["weight_bytes"]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Doubling(nn.Module):
    def forward(self, x):
        return Double.apply(x)


def test_a_plain_step_has_both_passes_by_module():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(0.0), Doubling(), nn.Linear(8, 2))
    step = profiled(model, lambda model: model(torch.ones(3, 4)).sum().backward())
    forward = [node for node in step.nodes if node.phase == "forward"]
    assert [(node.module, node.op, node.stashed_bytes) for node in forward] == [
        ("0", "addmm", 48),
        ("1", "relu_", 96),
        ("3", "Double", 0),
        ("4", "addmm", 96),
    ]
    backward = {node.op: node for node in step.nodes if node.phase == "backward"}
    assert backward["Double"].module == "3"
    assert backward["relu_"].counterpart == forward[1].id
    assert backward["relu_"].inputs == (backward["Double"].id,)
    assert all(node.seconds > 0 for node in step.nodes)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_plain_step_lists_only_the_operators_within_the_model(mode):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh())
    with mode():
        step = profiled(model, lambda model: model(torch.ones(2, 3, 4)).sin())
    forward = [node for node in step.nodes if node.phase == "forward"]
    assert [node.op for node in forward] == ["addmm", "native_layer_norm", "tanh"]
    assert forward[0].flops == 2 * 6 * 4 * 8 and forward[1].inputs == (forward[0].id,)


class Sorting(nn.Module):
    def forward(self, x):
        return Double.apply(x.sort().values)


def test_work_left_in_pytorch_is_timed_in_the_wrapped_step():
    model = nn.Sequential(nn.Linear(4, 8), Sorting())
    plain = profiled(model, lambda model: model(torch.ones(3, 4)).sum().backward())
    wrapped = profiled(model, lambda model: model(torch.ones(3, 4)).sum().backward(), ortlab.wrap(model))
    rows = {row.module: row for row in by_module([plain], [wrapped])}
    assert rows.keys() == {"0", "1"} and "Gemm" in rows["0"].ortlab
    assert rows["1"].pytorch.keys() == {"sort", "Double"}
    assert rows["1"].ortlab.keys() == {"sort (in PyTorch)", "Double (in PyTorch)"}
    assert all(seconds > 0 for seconds in rows["1"].ortlab.values())


def test_a_layer_that_the_step_calls_by_itself_counts_on_both_sides():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def step(contender):
        contender[0](contender(torch.ones(3, 4))).sum().backward()

    rows = ortlab.compare(model, step=step, settings=["off"], **QUICK).rows[1]["modules"]
    (first,) = (row for row in rows if row["module"] == "0")
    assert {"Gemm", "addmm (in PyTorch)"} <= first["ortlab"].keys() and first["pytorch"].keys() == {"addmm"}


def test_copies_keep_aliases_and_resizing_follows_the_first_tensor():
    x = torch.arange(6.0).view(2, 3).requires_grad_()
    (a, [b]), _ = copy_inputs(((x * 1, [x]), {}))
    assert a.is_leaf and a.requires_grad and b is not x
    (a, b), kwargs = resize(((x, x), {"table": torch.ones(7), "label": torch.tensor([4, 5])}), "batch", 3)
    assert a is b and a.tolist() == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]
    assert kwargs["table"].shape == (7,) and kwargs["label"].tolist() == [4, 5, 4]
