"""Attention in tiles, cross entropy in strips, and long sums."""

import math

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import ortlab
from benchmarks import workloads
from ortlab._engine.providers.cpu import CpuProvider
from ortlab._engine.providers.cpu import attention as flash
from ortlab._tools.inspection import describe
from tests.support import count_ort_runs

from .comparing import assert_same, wrapped
from .stash import held_bytes

attend = F.scaled_dot_product_attention


def operands(queries=300, keys=None, batch=(2,), heads=(4, 4), widths=(8, 8)):
    keys = keys or queries
    shapes = (heads[0], queries, widths[0]), (heads[1], keys, widths[0]), (heads[1], keys, widths[1])
    return tuple(torch.randn(*batch, *shape, requires_grad=True) for shape in shapes)


def operators(model, phase="forward"):
    return [node.op for node in describe(model).nodes if node.phase == phase]


def window(length, width):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (distance >= 0) & (distance < width)


def left_padding():
    real = torch.arange(300) >= torch.tensor([0, 170])[:, None]
    return window(300, 300) & real[:, None, None]


MASKS = {
    "causal": lambda: window(300, 300),
    "causal but for one key": lambda: window(300, 299),
    "everything visible": lambda: torch.ones(2, 1, 1, 300, dtype=torch.bool),
    "sliding window": lambda: window(300, 40),
    "left padding, with rows that see nothing": left_padding,
    "keys only": lambda: (torch.arange(300) < torch.tensor([300, 77])[:, None])[:, None, None],
    "queries only": lambda: torch.rand(2, 1, 300, 1) > 0.3,
    "one for each head": lambda: torch.rand(2, 4, 300, 300) > 0.5,
    "nothing visible": lambda: torch.zeros(300, 300, dtype=torch.bool),
    "a bias for each head": lambda: torch.randn(4, 300, 300).masked_fill(~window(300, 100), -math.inf),
    "additive, with rows of -inf": lambda: torch.zeros(2, 1, 300, 300).masked_fill(~left_padding(), -math.inf),
    "additive, with the lowest float": lambda: (~window(300, 90)) * torch.finfo(torch.float32).min,
}


@pytest.mark.parametrize("mask", MASKS)
def test_tiles_follow_a_mask(mask):
    model = assert_same(attend, (*operands(), MASKS[mask]()), atol=2e-5)
    assert "Scan" in operators(model)


@pytest.mark.parametrize("gradients", [None, "torch"])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({}, {}),
        ({"queries": 523}, {"is_causal": True}),
        ({"queries": 70, "keys": 400, "widths": (8, 5)}, {"is_causal": True, "scale": 0.7}),
        ({"queries": 400, "keys": 260, "batch": ()}, {"is_causal": True}),
        ({"batch": (2, 2), "heads": (6, 2)}, {"is_causal": True, "enable_gqa": True}),
        ({}, {"is_causal": True, "dropout_p": 0.2}),
    ],
)
def test_tiles_with_options(shapes, options, gradients):
    model = assert_same(lambda *qkv: attend(*qkv, **options), operands(**shapes), atol=2e-5, gradients=gradients)
    assert "Scan" in operators(model, "backward")


@pytest.mark.parametrize("mask", [name for name, make in MASKS.items() if make().dtype == torch.bool])
def test_pytorchs_kernel_follows_a_mask(mask, monkeypatch):
    monkeypatch.setattr(flash, "_STRIP", 128)
    with count_ort_runs() as runs:
        model = assert_same(lambda *args: attend(*args) * 2, (*operands(), MASKS[mask]()), in_ort=False, atol=2e-5)
    assert runs
    (entry,) = ortlab.report(model).left_out
    assert entry.op == "attention" and "quicker" in entry.reason


@pytest.mark.parametrize("spec", ["off", "cheap", "layers"])
@pytest.mark.parametrize("gradients", [None, "torch"])
def test_pytorchs_kernel_runs_within_a_region(spec, gradients):
    blocks = torch.nn.Sequential(*(workloads.Block(16, 0.1, workloads.feed_forward) for _ in range(2))).eval()
    calls = [(torch.randn(2, length, 16),) for length in (300, 400, 50, 700)]
    model = assert_same(blocks, *calls, in_ort=False, atol=2e-3, recompute=spec, gradients=gradients)
    step = describe(model, timed=True)
    assert len(step.regions) == 2
    handed_over = [node for node in step.nodes if node.runs_in == "torch"]
    assert len(handed_over) == (6 if spec == "layers" else 4) and all(node.seconds for node in handed_over)
    assert step.stashed_bytes < 40 * calls[-1][0].nbytes
    assert "attention" in str(ortlab.graph(model, depth=9))
    for region in step.regions.values():
        onnx.checker.check_model(region.onnx("forward"))


def test_a_learned_mask_gets_its_gradient():
    assert_same(attend, (*operands(), torch.randn(4, 300, 300, requires_grad=True)), atol=2e-5)


def test_a_hidden_nan_spreads_as_in_pytorch():
    query, key, value = operands()
    value.data[0, 0, -1] = math.nan
    assert_same(attend, (query, key, value, window(300, 300)), in_ort=False, atol=2e-5)


def packed(query, key, value, documents):
    places = torch.arange(query.shape[2])
    mask = (places[:, None] >= places) & (documents[:, None, :, None] == documents[:, None, None, :])
    return attend(query, key, value, mask.expand(query.shape[0], 1, -1, -1))


def test_lengths_cross_the_limit_both_ways_and_build_once():
    def call(length):
        return (*operands(length), (torch.rand(2, length) < 0.02).cumsum(1))

    model = assert_same(packed, *map(call, (20, 30, 300, 451, 40, 257)), atol=2e-5)
    assert [each.needed[0] for each in ortlab.transitions(model)] == ["trace", "trace", "gradient graph"]
    assert "passed the limit" in ortlab.transitions(model)[-1].reason


@pytest.mark.parametrize("grad_enabled", [True, False])
def test_no_tensor_is_quadratic_in_length(grad_enabled):
    model = wrapped(packed, strict=True)
    with torch.set_grad_enabled(grad_enabled):
        for length in 300, 1000:
            model(*operands(length), torch.zeros(2, length, dtype=torch.long))
    shapes = [each.shape for node in describe(model).nodes for each in node.shapes]
    assert max(map(math.prod, shapes)) < 1000 * 1000 / 10


def test_second_derivatives_of_long_attention():
    def curvature(function, qkv):
        (slope,) = torch.autograd.grad(function(*qkv).square().sum(), qkv[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), qkv)

    qkv = operands()
    model = wrapped(lambda *qkv: attend(*qkv, is_causal=True), strict=False)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = curvature(model.function, qkv)
    torch.testing.assert_close(curvature(model, qkv), expected, rtol=1e-3, atol=1e-3)
    assert describe(model).regions


def test_a_tensor_past_the_kernels_index_stays_in_pytorch(monkeypatch):
    monkeypatch.setattr(CpuProvider, "most_elements", 5000)
    model = assert_same(
        lambda x: (x[:, None] * x).sum(1), (torch.randn(100, requires_grad=True),), in_ort=False, atol=1e-4
    )
    assert "more than ORT's kernels can index" in ortlab.report(model).left_out[0].reason


def logits_and_labels(*rows, classes=5003):
    labels = torch.randint(classes, rows).masked_fill(torch.rand(rows) < 0.3, -100)
    return (torch.randn(*rows, classes) * 3).requires_grad_(), labels


WEIGHT = torch.rand(5003)


@pytest.mark.parametrize("gradients", [None, "torch"])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "weight": WEIGHT}, {"label_smoothing": 0.1, "weight": WEIGHT}, {"label_smoothing": 0.2}],
)
def test_cross_entropy_in_strips(options, gradients):
    calls = [logits_and_labels(rows) for rows in (240, 251, 9)]  # a prime, and few enough for one strip
    assert_same(lambda *args: F.cross_entropy(*args, **options), *calls, gradients=gradients)


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].contiguous().view(-1, logits.shape[-1]), labels[:, 1:].reshape(-1))


@pytest.mark.parametrize(
    "loss", [shifted, lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten())]
)
def test_a_large_loss_keeps_only_its_logits(loss):
    logits, labels = logits_and_labels(3, 90)
    model = assert_same(loss, logits_and_labels(2, 120), (logits, labels))
    assert held_bytes(model, (logits, labels)) < 1.01 * logits.nbytes
    nodes = describe(model).nodes
    large = [node.op for node in nodes if node.shapes[0].nbytes > logits.nbytes / 2 and node.op != "Reshape"]
    assert large == ["Scan"]  # the gradient


@pytest.mark.parametrize("rows", [60_000, 200_003, 4_000_000])
def test_a_sum_stays_precise_as_its_axis_grows(rows):
    layer = torch.nn.Linear(4, 4)
    calls = [(torch.full((count, 4), 0.1),) for count in (100, 200, rows)]
    assert_same(lambda x: x.mean(0), *calls, atol=0)
    model = ortlab.wrap(layer)
    for (x,) in calls:
        layer.zero_grad()
        model(x).mean().backward()
    assert ortlab.report(model).flops_share == 1
    torch.testing.assert_close(layer.bias.grad, torch.full((4,), 0.25), rtol=1e-4, atol=0)


def test_a_plan_for_short_attention_is_still_a_valid_spec():
    model = ortlab.wrap(workloads.Block(16, 0.1, workloads.feed_forward))
    model(torch.randn(2, 100, 16))
    names = [plan.name for plan in ortlab.plans(model) if "Softmax" in plan.name or "Gelu" in plan.name]
    model(torch.randn(2, 300, 16))
    assert len(names) > 1 and any(plan.enabled for plan in ortlab.set_recompute(model, names))


def test_logits_that_a_shift_cuts_off_may_hold_anything():
    def loss(logits, labels):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    logits, labels = torch.randn(3, 6, 300), torch.randint(300, (3, 6))
    spoilt = logits.clone()
    spoilt[:, -1] = torch.tensor([[-torch.inf], [torch.inf], [torch.nan]])
    assert_same(loss, (logits.requires_grad_(), labels), (spoilt.requires_grad_(), labels))


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
@pytest.mark.parametrize(
    "mask", [lambda: causal_lower_right(5, 9), lambda: Tagged(torch.ones(5, 9).tril()).as_subclass(torch.Tensor)]
)
def test_a_mask_that_forward_makes_as_a_tensor_subclass(mask):
    def attend(query, key):
        return F.scaled_dot_product_attention(query * 2, key * 2, key * 3, mask())

    args = tuple(torch.randn(2, 2, length, 8, requires_grad=True) for length in (5, 9))
    with count_ort_runs() as runs:
        assert_same(attend, args, args, in_ort=False, atol=1e-4)
    assert runs
